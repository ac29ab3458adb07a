"""The routes of a layer whose kernels make the logits themselves, as they do on Hopper.

Such a kernel packs its logits in 16 bits for their gradient. That comes from the same tile or, if
the forward pass keeps them, in the backward pass.
"""

import math
from typing import Any

from crossent.formulas.layers import BLOCK, BLOCK_PEAKS, ENOUGH_ROWS, LAYER, MIN_ROWS, PACKED
from crossent.formulas.operands import Array, Gradient, Operand, Values, total
from crossent.formulas.rows import COUNTED
from crossent.kernels.linear.device import copy_as
from crossent.kernels.linear.one_tile import OneTileRoute
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.planning import TMA_ELEMENTS
from crossent.kernels.linear.rows import MIN_SHARE_TO_SKIP_GATHER, CountedRows
from crossent.kernels.linear.saved import NOTHING, Saved
from crossent.kernels.linear.tile_inputs import Tiles
from crossent.kernels.linear.tile_products import Products
from crossent.kernels.linear.tiled import TiledRoute
from crossent.kernels.linear.tiling import TileCosts, Tiling, plan_full_height_tiles, plan_tiles
from crossent.kernels.sizes import round_up
from crossent.kernels.stages import Results

_MIN_COLUMNS = 2048
_SHARE_BESIDE_KEPT = 8
"""Saved logits may fill the workspace, so a tile of their gradient gets an eighth more."""


def packed_shapes(inputs: Values) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of the packed logits and of their peaks.

    Rows that do not count leave room unused.
    """
    rows = math.prod(inputs[LAYER.hidden].shape[:-1])
    width = round_up(inputs[LAYER.weight].shape[0], BLOCK)
    return (rows, width), (rows, width // BLOCK)


def _for_tma(plan: LinearPlan, hidden: Array, weight: Array) -> Results:
    """The factors, each copied unless it is dense and aligned."""
    device = plan.device
    found = {LAYER.hidden: hidden, LAYER.weight: weight}
    for part, factor in found.items():
        is_dense = factor.dtype == plan.factor_type and factor.stride() == (factor.shape[1], 1)
        if not is_dense or factor.data_ptr() % (2 * TMA_ELEMENTS):
            found[part] = copy_as(device, factor, plan.factor_type)
    return found


class FusedOneTileRoute(OneTileRoute):
    """One tile, whose kernel is given the layer in place of logits."""

    def __init__(self, plan: LinearPlan) -> None:
        super().__init__(plan)
        self.has_gradients = any(isinstance(result, Gradient) for result in plan.wanted)
        if plan.saves_logits:
            self.asked += (PACKED, BLOCK_PEAKS)

    def all_rows(self, inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        plan = self.plan
        shape = inputs[LAYER.hidden].shape[:-1]
        rows = CountedRows(self.device, shape, None, math.prod(shape))
        flat = {operand: rows.of(operand, value) for operand, value in inputs.items()}
        factors = _for_tma(plan, flat[LAYER.hidden], flat[LAYER.weight])
        given = flat | factors
        out = None
        if plan.is_given_logits:
            given |= {PACKED: saved.logits, BLOCK_PEAKS: saved.block_peaks}
            if plan.settings.may_overwrite:
                given[PACKED] = saved.logits[:, : factors[LAYER.weight].shape[0]]
                out = given[PACKED].view(plan.factor_type)
        found = given | self.run_kernel(given, out)
        for layer in self.differentiated:
            self.add_gradients(layer, flat, factors, found)
        results = {result: rows.restored(result, found[result]) for result in plan.wanted}
        if plan.saves_logits:
            return results, Saved(found[PACKED], block_peaks=found[BLOCK_PEAKS])
        return results, NOTHING

    def counted_rows(self, inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        """Run as one tile if nearly all rows count, and otherwise gather them and run in tiles."""
        device, count, queued = self.device, saved.row_count, None
        fewest = MIN_SHARE_TO_SKIP_GATHER * math.prod(inputs[LAYER.hidden].shape[:-1])
        if count is None:
            flags = device.run((total(COUNTED), ENOUGH_ROWS), {**inputs, MIN_ROWS: fewest})
            read = device.read_later(flags[total(COUNTED)])
            if not self.has_gradients:  # Queued before the wait, so that the GPU is never idle.
                queued = self.all_rows({**inputs, ENOUGH_ROWS: flags[ENOUGH_ROWS]}, saved)
            count = int(read())
        if count < fewest:
            queued = None  # Its kernel did nothing, and its memory is needed.
            return FusedTiledRoute(self.plan, inputs, saved._replace(row_count=count)).run()
        results, saved = queued or self.all_rows(inputs, saved)
        return results, saved._replace(row_count=count)


class _FusedTiles(Tiles):
    """Tiles whose kernel is given a slice of the layer in place of logits."""

    def factors(self) -> Results:
        """These tiles are narrow, and so their rows are gathered once for all of them."""
        hidden = self.rows.kept(self.inputs[LAYER.hidden])
        return _for_tma(self.plan, hidden, self.parts[LAYER.weight])

    def index(self, rows: slice) -> Any:
        return rows

    def like_input(self, part: Operand, gradient: Array) -> Array:
        return self.rows.restored(part, gradient)

    def inputs_of(self, products: Products, hidden: Values, rows: slice, classes: slice) -> Results:
        return self.layer(rows, classes)

    def layer(self, rows: slice, classes: slice) -> Results:
        tile = {LAYER.hidden: self.parts[LAYER.hidden][rows]}
        tile |= {p: self.parts[p][classes] for p in (LAYER.weight, LAYER.bias) if p in self.parts}
        if self.plan.is_given_logits:
            tile[PACKED] = self.saved.logits[rows, classes]
            tile[BLOCK_PEAKS] = self.saved.block_peaks[rows, classes.start // BLOCK :]
        return tile | self.options(rows, classes)


class FusedTiledRoute(TiledRoute):
    """Several tiles, each of all the counted rows if that leaves it enough classes."""

    tiles: _FusedTiles

    def cut(self, known: Values) -> Tiles:
        return _FusedTiles(self.plan, self.inputs, known, self.saved)

    def tiling(self, costs: TileCosts) -> Tiling:
        plan = self.plan
        workspace = plan.workspace // (_SHARE_BESIDE_KEPT if plan.is_given_logits else 1)
        sizes = self.tiles.rows.count, plan.classes, costs, workspace
        return self.aligned(plan_full_height_tiles(*sizes, _MIN_COLUMNS) or plan_tiles(*sizes))

    def aligned(self, tiling: Tiling) -> Tiling:
        width = round_up(tiling.classes, BLOCK)
        return Tiling(tiling.rows, width, width)

    def gather_statistics(self, tiling: Tiling) -> None:
        """Logits that are to be saved are made as one tile."""
        if not self.plan.saves_logits:
            return super().gather_statistics(tiling)
        device = self.device
        rows = slice(0, self.tiles.rows.count)
        shapes = packed_shapes(self.inputs)
        packed = device.empty(shapes[0], device.arrays.xp.float16)
        peaks = device.empty(shapes[1], self.plan.sum_type)
        if rows.stop:
            tile = self.tiles.layer(rows, slice(0, self.classes))
            found = device.run((*self.statistics, PACKED, BLOCK_PEAKS), tile, packed[rows])
            self.store(rows, found)
            peaks[rows] = found[BLOCK_PEAKS]
        self.saved = self.saved._replace(logits=packed, block_peaks=peaks)
