"""Sends a pass over a layer down the route that its plan gives for its number of rows."""

import math

from crossent.formulas.layers import LAYER
from crossent.formulas.operands import Values
from crossent.kernels.linear.fused import FusedTiled, FusedWhole
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.saved import LinearKernel, Saved
from crossent.kernels.linear.tiled import Tiled
from crossent.kernels.linear.whole import Whole
from crossent.kernels.stages import Results


def kernel_for(plan: LinearPlan) -> LinearKernel:
    """A gradient by the class weights comes back summed over the rows."""
    whole, tiled = (FusedWhole(plan), FusedTiled) if plan.fuses else (Whole(plan), Tiled)

    def run(inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        rows = math.prod(inputs[LAYER.hidden].shape[:-1])
        if not 0 < rows <= plan.one_tile_rows:
            return tiled(plan, inputs, saved).run()
        if rows <= plan.small_rows:
            return whole.all_rows(inputs, saved)
        return whole.counted_rows(inputs, saved)

    return run
