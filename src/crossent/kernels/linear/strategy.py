"""How a differentiable call comes by its gradients in three matrix products, where it can."""

import sys
from typing import NamedTuple

from crossent.formulas.layers import BLOCK
from crossent.formulas.operands import Kind, Operand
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

    def __init__(self, plan: LinearPlan, tracked: tuple[Operand, ...]) -> None:
        """`plan` is for the results, and the gradients by the layers, all at once."""
        self.plan, settings, is_host = plan, plan.settings, plan.device.is_host
        self.is_scalar = plan.wanted[0].kind is Kind.SCALAR
        self.may_be_early = self.is_scalar and plan.by == tracked
        self.recompute = Strategy(settings)
        self.keep = Strategy(
            settings._replace(keeps="packed" if plan.fuses else "logits"),
            is_optional=not self.is_scalar,
        )
        self.early = Strategy(settings, gradients_in_forward=True)
        self.early_sums = Strategy(settings._replace(unrounded=True), gradients_in_forward=True)

        self.row_bytes = len(plan.layers) * plan.classes * plan.logit_type.itemsize
        self.kept_rows = plan.one_tile_rows
        if plan.fuses:
            self.kept_rows = plan.workspace // (2 * round_up(plan.classes, BLOCK))
        # On a CPU, one kernel call is quicker than two. A GPU keeps only a scalar's logits.
        may_keep = settings.may_overwrite and not self.may_be_early if is_host else self.is_scalar
        if not (plan.by and may_keep):
            self.kept_rows = 0
        self.rounded_rows = plan.one_tile_rows if is_host else 0
        """Up to so many, early gradients come from their products in the types of the inputs."""
        if is_host and plan.logit_type != plan.sum_type and plan.has_whole_row_tiles(sys.maxsize):
            self.rounded_rows = plan.unsummed_tiles * plan.tile_rows

    def for_rows(self, rows: int) -> Strategy:
        plan = self.plan
        if 0 < rows <= self.kept_rows:
            # A loop over slices of a batch must not come to hold all of their logits.
            if self.is_scalar or bytes_held() + rows * self.row_bytes <= plan.workspace:
                return self.keep
        elif self.may_be_early:
            if rows <= self.rounded_rows:
                return self.early
            if plan.has_whole_row_tiles(rows):
                return self.early_sums
        return self.recompute
