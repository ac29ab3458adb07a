"""Runs what a kernel would on logits, on the linear layers that would make them.

Where the workspace holds enough whole rows, a tile gives its statistics and its gradient at once:
three matrix products. Otherwise, or when the upstream gradients arrive later, a first sweep
gathers statistics and a second recomputes the logits: four. That sweep has classes as its outer
loop, so each block of the weight gradient is summed in float32 and rounded once.

On a device that fuses, a tile is a layer, whose kernels make its logits. They pack them for their
gradient, which comes from the same tile or, if the forward pass keeps them, in the backward pass.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial

import numpy as np

from crossent.formulas.layers import BLOCK_PEAKS, LAYER, PACKED, ROW_COUNT, Layer, as_logits
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    FIRST_CLASS,
    LABELS,
    Array,
    Gradient,
    Kind,
    Operand,
    Values,
)
from crossent.formulas.program import Program
from crossent.kernels import portable
from crossent.kernels.linear.budget import Budget
from crossent.kernels.linear.device import Device, Peers, as_type
from crossent.kernels.linear.packing import kept_shape
from crossent.kernels.linear.products import Products
from crossent.kernels.linear.tiles import Tiles
from crossent.kernels.linear.tiling import LinearSettings, Tiling, spans
from crossent.kernels.stages import Results, complete, reduce_with, run_in_stages


def run(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    peers: Peers | None,
    *,
    fuses: bool,
) -> Results:
    by = tuple(one.by for one in wanted if isinstance(one, Gradient) and one.kind is Kind.LAYER)
    budget = Budget(device, inputs, by, settings, fuses=fuses)
    shape = (*inputs[LAYER.hidden].shape[:-1], settings.shard.all_classes)
    given = {layer.side.logits: device.stand_in(shape, budget.sum_type) for layer in budget.layers}
    given |= {o: v for o, v in inputs.items() if o.kind not in (Kind.LAYER, Kind.KEPT)}

    def run_rows(program: Program, known: Values) -> Results:
        if not program.visits_classes:
            return complete(device.run, program.per_row, known)
        first, has_gradients = settings.shard.first_class, bool(by and program.per_class)
        tiles = Tiles(budget, inputs, known, wanted, first_class=first, has_gradients=has_gradients)
        return _Job(tiles, program, settings, peers).run(by, keeps=fuses and PACKED in wanted)

    with np.errstate(all="ignore"):
        return run_in_stages(run_rows, reduce_with(device.run), as_logits(wanted), given)


class _Job:
    """One pass over the logits of the rows that count."""

    def __init__(
        self, tiles: Tiles, program: Program, settings: LinearSettings, peers: Peers | None
    ) -> None:
        self.tiles, self.program, self.settings, self.peers = tiles, program, settings, peers
        self.budget, self.device, self.inputs = tiles.budget, tiles.device, tiles.inputs
        self.rows, self.classes = tiles.rows, len(tiles.inputs[LAYER.weight])
        types = {s: self.device.arrays.result_type(s, tiles.known) for s in program.statistics}
        self.statistics: Results = {
            s: self.device.empty((self.rows.count,), dtype) for s, dtype in types.items()
        }

    def run(self, by: tuple[Operand, ...], *, keeps: bool) -> Results:
        """The per-row results, any picks, and the gradients that per-class results stand for."""
        program, count, factor = self.program, self.rows.count, self.tiles.factor
        # With whole rows, one product serves all the sweeps and the gradient.
        revisits = len(program.sweeps) + bool(program.per_class) > 1
        tiling = self.budget.whole_rows(count) if revisits else None
        found: Results = {ROW_COUNT: count}
        if keeps:
            found |= self._keep()
        elif program.sweeps and not (tiling and program.per_class):
            self._forward(tiling)
        if program.per_class:
            found |= self._backward(tiling or self.budget.tiles(count), by, factor)
        found |= self.tiles.picked.results(self.peers) if self.tiles.picked else {}
        return found | self._finish(factor)

    def _finish(self, factor: Array) -> Results:
        known = self.tiles.known | {
            s: self.rows.restore(values) for s, values in self.statistics.items()
        }
        known = complete(self.device.run, self.program.per_row, known)
        return {
            result: known[result] / factor
            if factor is not None and isinstance(result, Gradient)
            else known[result]
            for result in self.program.per_row
        }

    def _forward(self, whole_rows: Tiling | None) -> None:
        budget = self.budget
        if self.program.per_class:
            budget = Budget(self.device, self.inputs, (), self.settings, fuses=budget.fuses)
        tiling = whole_rows or budget.tiles(self.rows.count)
        products = Products(budget, tiling, self.tiles.parts)
        blocks = spans(self.classes, tiling.classes)
        for rows in spans(self.rows.count, tiling.rows):
            # The last tile is still in memory, for a next sweep.
            of_block = partial(self.tiles.inputs_of, products, self.tiles.hidden(rows), rows)
            tile = lru_cache(1)(lambda k: of_block(blocks[k]))  # noqa: B023
            self._gather(rows, partial(map, tile, range(len(blocks))))
        self.tiles.per_row |= self.statistics

    def _keep(self) -> Results:
        """The forward pass as one tile, whose packed logits are results."""
        device, rows, classes = self.device, slice(0, self.rows.count), slice(0, self.classes)
        packed = device.empty(kept_shape(PACKED, self.inputs), device.arrays.xp.float16)
        peaks = device.empty(kept_shape(BLOCK_PEAKS, self.inputs), self.budget.sum_type)
        if rows.stop:
            tile = self.tiles.fused(rows, classes)
            found = device.run((*self.statistics, PACKED, BLOCK_PEAKS), tile, packed[rows])
            self._store(rows, found)
            peaks[rows] = found[BLOCK_PEAKS]
        return {PACKED: packed, BLOCK_PEAKS: peaks}

    def _gather(self, rows: slice, tiles: Callable[[], Iterable[Values]]) -> Results:
        """The statistics of some rows, from all their tiles. They are also stored."""
        gathered: Results = {}
        for sweep in self.program.sweeps:
            found: Results = {}
            for tile in tiles():
                so_far = {statistic.so_far: found[statistic] for statistic in sweep if found}
                found = self.device.run(sweep, {**tile, **gathered, **so_far})
            if self.peers is not None:
                parts = self.peers.gather({statistic: found[statistic] for statistic in sweep})
                found = portable.merge_parts(self.device.arrays, tile, parts)
            gathered |= {statistic: found[statistic] for statistic in sweep}
        self._store(rows, gathered)
        return gathered

    def _store(self, rows: slice, found: Values) -> None:
        for statistic, values in self.statistics.items():
            if len(found[statistic]) == len(values):
                self.statistics[statistic] = found[statistic]
            else:
                values[rows] = found[statistic]

    def _backward(self, tiling: Tiling, by: tuple[Operand, ...], factor: Array) -> Results:
        device, sum_type = self.device, self.budget.sum_type
        products = Products(self.budget, tiling, self.tiles.parts)
        types = {p: sum_type if self.settings.unrounded else self.inputs[p].dtype for p in by}
        weights = [layer.weight for layer in self.budget.layers if layer.weight in by]
        is_whole = tiling.classes >= self.classes
        # Where one product gives a block of a weight's gradient, that product rounds it.
        at_once = tiling.rows >= self.rows.count and factor is None and not device.rounds
        added = {
            w: types[w] if at_once and types[w] == self.budget.factor_type else sum_type
            for w in weights
        }
        # With whole rows a weight's sum is full-size, and is rounded after the tiles are freed.
        stored = added if is_whole else {weight: types[weight] for weight in weights}
        sums = {
            part: (device.empty if part in weights and self.rows.count else device.zeros)(
                self.tiles.parts[part].shape, stored.get(part, sum_type)
            )
            for part in by
        }
        if CLASS_WEIGHTS.gradient in self.program.per_class:
            sums[CLASS_WEIGHTS] = device.zeros((self.settings.shard.all_classes,), sum_type)
        for classes in spans(self.classes, tiling.classes):
            blocks = {w: as_type(device, sums[w][classes], added[w]) for w in weights}
            for rows in spans(self.rows.count, tiling.rows):
                self._add_gradients(products, rows, classes, sums | blocks)
            for weight in weights:
                if factor is not None:
                    blocks[weight] /= factor
                if sums[weight].dtype != added[weight]:
                    device.convert(blocks.pop(weight), sums[weight][classes])
        del products
        for part in sums.keys() - weights if factor is not None else ():
            sums[part] /= factor
        for part in (*(layer.hidden for layer in self.budget.layers), CLASS_WEIGHTS):
            if part in sums and self.peers is not None:
                self.peers.add_up(sums[part])
        found = {p: as_type(device, sums.pop(p), types.get(p, sum_type)) for p in list(sums)}
        if self.budget.fuses and LAYER.hidden in found:
            found[LAYER.hidden] = self.rows.restore(found[LAYER.hidden])
        return {part.gradient: one.reshape(self.inputs[part].shape) for part, one in found.items()}

    def _add_gradients(
        self, products: Products, rows: slice, classes: slice, sums: Results
    ) -> None:
        hidden = self.tiles.hidden(rows)
        tile = self.tiles.inputs_of(products, hidden, rows, classes)
        missing: tuple[Operand, ...] = tuple(s for s in self.statistics if s not in tile)
        if missing and (self.peers is not None or len(self.program.per_class) > 1):
            tile, missing = {**tile, **self._gather(rows, lambda: [tile])}, ()
        for result in self.program.per_class:
            is_logits = result.kind is Kind.FULL
            room = products.room_for_gradient(rows, classes) if is_logits else None
            found = self.device.run((*missing, result), tile, room)
            if missing:
                self._store(rows, found)
            if not is_logits:
                sums[CLASS_WEIGHTS][self.tiles.among_all(classes)] += found[result].sum(0)
            elif self.tiles.picked:
                self.tiles.picked.add_gradient(room, rows, tile[FIRST_CLASS])
            for layer in self.budget.layers:
                if result is layer.side.logits.gradient:
                    self._pull(products, layer, room, hidden[layer.hidden], rows, classes, sums)

    def _pull(
        self,
        products: Products,
        layer: Layer,
        gradient: Array,
        hidden: Array,
        rows: slice,
        classes: slice,
        sums: Results,
    ) -> None:
        """Add what a tile's gradient makes of its layer's."""
        xp, index = self.device.arrays.xp, self.tiles.index(rows)
        if layer.bias in sums:
            sums[layer.bias][classes] += xp.sum(gradient, axis=0, dtype=self.budget.sum_type)
        if self.budget.rounds_products and LABELS in self.tiles.per_row:
            labels = self.tiles.per_row[LABELS][rows] - self.tiles.among_all(classes).start
            at_labels = products.split_off(gradient, labels)
        else:
            at_labels = None
        if layer.hidden in sums:
            products.hidden_gradient(layer, gradient, at_labels, classes, sums[layer.hidden], index)
        if layer.weight in sums:
            products.weight_gradient(
                gradient, at_labels, hidden, sums[layer.weight], add=rows.start > 0
            )
