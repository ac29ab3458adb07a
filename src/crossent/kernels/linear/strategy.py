"""How a differentiable call comes by its gradients in three matrix products, where it can."""

from typing import NamedTuple

from crossent.formulas.layers import BLOCK
from crossent.formulas.operands import Kind, Operand, Values
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.saved import bytes_held
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.linear.tiling import round_up


class Strategy(NamedTuple):
    settings: LinearSettings | None
    """For both passes. Unless they keep the logits, the backward pass makes those again."""
    gradients_in_forward: bool = False
    """A scalar's gradients are known up to a factor, so its forward pass can form them."""
    is_optional: bool = False
    """Whether the logits are kept only as memory allows, so that the same call may not again."""


class Strategies:
    """Chooses one by the number of rows."""

    def __init__(self, plan: LinearPlan, inputs: Values, tracked: tuple[Operand, ...]) -> None:
        """`plan` is for the results, and the gradients by the layers, all at once."""
        self.plan, settings = plan, plan.settings
        self.is_scalar = plan.wanted[0].kind is Kind.SCALAR
        self.may_be_early = self.is_scalar and plan.by == tracked
        self.row_bytes = len(plan.layers) * plan.classes * plan.logit_type.itemsize
        self.kept_rows, self.rounded_rows = self._kept_rows(), self._rounded_rows(inputs)

        keeping = settings._replace(keeps="packed" if plan.fuses else "logits")
        self.keep = Strategy(keeping, is_optional=not self.is_scalar)
        self.early = Strategy(settings, gradients_in_forward=True)
        self.early_sums = Strategy(settings._replace(unrounded=True), gradients_in_forward=True)
        self.recompute = Strategy(settings)

    def _kept_rows(self) -> int:
        """The most rows whose logits the forward pass keeps."""
        plan = self.plan
        if plan.device.is_host:  # Early gradients take one kernel call in place of two.
            may_keep = plan.settings.may_overwrite and not self.may_be_early
        else:
            may_keep = self.is_scalar
        if not (plan.by and may_keep):
            return 0
        packed_row = 2 * round_up(plan.classes, BLOCK)
        return plan.workspace // packed_row if plan.fuses else plan.one_tile_rows

    def _rounded_rows(self, inputs: Values) -> int:
        """The most rows whose early gradients are left as rounded products give them.

        float16 ones would underflow before a loss scale could reach them.
        """
        plan, float16 = self.plan, self.plan.device.arrays.xp.float16
        if plan.logit_type == plan.sum_type or any(inputs[p].dtype == float16 for p in plan.by):
            return 0
        has_tiles = plan.tile_rows >= plan.device.fewest_rows
        return max(plan.one_tile_rows, plan.unsummed_tiles * plan.tall_rows * has_tiles)

    def for_rows(self, rows: int) -> Strategy:
        plan = self.plan
        if 0 < rows <= self.kept_rows:
            # A loop over slices of a batch must not come to hold all of their logits.
            if self.is_scalar or bytes_held() + rows * self.row_bytes <= plan.workspace:
                return self.keep
        elif self.may_be_early:
            if rows <= self.rounded_rows:
                return self.early
            if rows <= plan.one_tile_rows or plan.has_whole_row_tiles(rows):
                return self.early_sums
        return self.recompute
