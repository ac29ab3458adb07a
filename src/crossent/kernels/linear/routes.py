"""Sends a pass over a layer down the route that its plan gives for its number of rows."""

import math

from crossent.formulas.layers import LAYER
from crossent.formulas.operands import Values
from crossent.kernels.linear.fused import FusedOneTileRoute, FusedTiledRoute
from crossent.kernels.linear.one_tile import OneTileRoute
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.saved import LinearKernel, Saved
from crossent.kernels.linear.tiled import TiledRoute
from crossent.kernels.stages import Results


def kernel_for(plan: LinearPlan) -> LinearKernel:
    """The kernel of a pass. It gives the class weights' gradient already summed over the rows."""
    # The one-tile route keeps its kernel between calls. The tiled one is made anew for each.
    one_tile = FusedOneTileRoute(plan) if plan.is_fused else OneTileRoute(plan)
    tiled = FusedTiledRoute if plan.is_fused else TiledRoute

    def run(inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        rows = math.prod(inputs[LAYER.hidden].shape[:-1])
        if not 0 < rows <= plan.rows.one_tile:
            return tiled(plan, inputs, saved).run()
        if rows <= plan.rows.unfiltered:
            return one_tile.all_rows(inputs, saved)
        return one_tile.counted_rows(inputs, saved)

    return run
