"""Sends a pass over a layer down the route that its plan gives for its number of rows."""

import math

from crossent.formulas.layers import LAYER
from crossent.formulas.operands import Values
from crossent.kernels.linear.fused import FusedTiledRoute, FusedWholeRoute
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.saved import LinearKernel, Saved
from crossent.kernels.linear.tiled import TiledRoute
from crossent.kernels.linear.whole import WholeRoute
from crossent.kernels.stages import Results


def kernel_for(plan: LinearPlan) -> LinearKernel:
    """The kernel of a pass. It gives the class weights' gradient already summed over the rows."""
    # The whole route keeps its kernel between calls. The tiled one is made anew for each.
    whole = FusedWholeRoute(plan) if plan.is_fused else WholeRoute(plan)
    tiled = FusedTiledRoute if plan.is_fused else TiledRoute

    def run(inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        rows = math.prod(inputs[LAYER.hidden].shape[:-1])
        if not 0 < rows <= plan.rows.one_tile:
            return tiled(plan, inputs, saved).run()
        if rows <= plan.rows.uncounted:
            return whole.all_rows(inputs, saved)
        return whole.counted_rows(inputs, saved)

    return run
