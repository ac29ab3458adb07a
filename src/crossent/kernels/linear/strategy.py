"""How a differentiable call gets its gradients in three matrix products, where it can.

A plain layer takes one product for its logits and two for its gradients, and stores the logits in
between. `frameworks/torch/autograd.py` asks here what to do instead, at each call:

- `save_logits`: store them after all, if they fit the workspace. A GPU does so for a scalar result.
  A CPU does so where the next two cannot be used, while all such logits fit one workspace together.
- `in_forward`: form the gradients in the forward pass, while each tile of logits is there. That
  works for a scalar result, whose upstream gradient is one number that can multiply them later.
  Those of a 16-bit layer stay float32 until then, which spares them one rounding.
- `in_forward_bfloat16`: the same, but the gradients come straight from bfloat16 products, and take
  no float32 copy. That needs a device that rounds such products, and few enough rows.
- `recompute`: make the logits again in the backward pass, which takes a fourth product.
"""

from typing import NamedTuple

from crossent.formulas.layers import BLOCK
from crossent.formulas.operands import Kind, Operand, Values
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.saved import bytes_held
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.sizes import round_up


class Strategy(NamedTuple):
    """What autograd's forward and backward passes do for one call."""

    settings: LinearSettings | None
    """For both passes; its field `saves` says whether logits are saved. None without a layer."""
    gradients_in_forward: bool = False
    is_optional: bool = False
    """Whether the logits are saved only while memory allows, so that a repeated call may not."""


class Strategies:
    """The strategies for one signature. `for_rows` picks one for each call."""

    def __init__(self, plan: LinearPlan, inputs: Values, tracked: tuple[Operand, ...]) -> None:
        """`tracked` are the inputs that require a gradient.

        `plan` is that of a single pass that would give the results and the layers' gradients.
        """
        self.plan, settings = plan, plan.settings
        self.is_scalar = plan.wanted[0].kind is Kind.SCALAR
        # The gradient of anything else, such as a temperature, needs a backward pass.
        self.may_form_in_forward = self.is_scalar and plan.wrt == tracked
        self.logit_bytes_per_row = len(plan.layers) * plan.classes * plan.logit_type.itemsize
        self.max_saved_rows = self._max_saved_rows()
        self.max_rows_without_sum = self._max_rows_without_sum(inputs)

        saving = settings._replace(saves="packed" if plan.is_fused else "logits")
        self.save_logits = Strategy(saving, is_optional=not self.is_scalar)
        self.in_forward_bfloat16 = Strategy(settings, gradients_in_forward=True)
        with_sums = settings._replace(returns_float32_sums=True)
        self.in_forward = Strategy(with_sums, gradients_in_forward=True)
        self.recompute = Strategy(settings)

    def for_rows(self, rows: int) -> Strategy:
        """The strategy for a call with this many rows."""
        plan = self.plan
        if 0 < rows <= self.max_saved_rows:
            # A loop over slices of a batch must not come to hold all of their logits.
            if self.is_scalar or bytes_held() + rows * self.logit_bytes_per_row <= plan.workspace:
                return self.save_logits
            return self.recompute
        if not self.may_form_in_forward:
            return self.recompute
        if rows <= self.max_rows_without_sum:
            return self.in_forward_bfloat16
        # A tile can give its gradient at once only if it has all the classes.
        if rows <= plan.rows.one_tile or plan.has_full_width_tiles(rows):
            return self.in_forward
        return self.recompute

    def _max_saved_rows(self) -> int:
        """The most rows whose logits the forward pass saves; 0 if it never does."""
        plan = self.plan
        if plan.device.is_host:
            # Gradients in the forward pass are better here: they take one kernel, and not two.
            may_save = plan.settings.may_overwrite and not self.may_form_in_forward
        else:
            may_save = self.is_scalar
        if not (plan.wrt and may_save):
            return 0
        if plan.is_fused:  # Packed logits take 2 bytes each.
            return plan.workspace // (2 * round_up(plan.classes, BLOCK))
        return plan.rows.one_tile

    def _max_rows_without_sum(self, inputs: Values) -> int:
        """The most rows whose gradients come straight from rounded products, with no float32 sum.

        It is 0 in float32 and float64, whose products are not rounded to 16 bits. It is 0 in
        float16 too, where they would underflow before a loss scale could multiply them.
        """
        plan, float16 = self.plan, self.plan.device.arrays.xp.float16
        if not plan.has_rounded_products or any(inputs[part].dtype == float16 for part in plan.wrt):
            return 0
        if plan.rows.full_width < plan.device.min_rows:  # Such short tiles are not used.
            return plan.rows.one_tile
        return max(
            plan.rows.one_tile, plan.max_tiles_without_sum * plan.rows.full_width_without_sum
        )
