"""The route of a layer whose logits are made a tile at a time, from the rows that count.

A full-width tile gives its statistics and its gradient at once, which takes three matrix products.
Where those tiles do not fit, or the upstream gradients arrive later, it takes four: one loop over
the tiles gathers the statistics, and a second recomputes the logits. That one has classes as its
outer loop, so each block of the weight's gradient is finished, and any float32 sum of it is
rounded, before the next begins.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from crossent.formulas.layers import LAYER, Layer, as_logits
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    FIRST_CLASS,
    Array,
    Gradient,
    Kind,
    Operand,
    Values,
)
from crossent.formulas.program import Program
from crossent.kernels import portable
from crossent.kernels.linear.device import as_type
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.rows import placeholder_logits
from crossent.kernels.linear.saved import Saved
from crossent.kernels.linear.tile_inputs import Tiles
from crossent.kernels.linear.tile_products import Products
from crossent.kernels.linear.tiling import TileCosts, Tiling, even_piece_size, plan_tiles
from crossent.kernels.sizes import ceil_div, slices
from crossent.kernels.stages import Results, compute_missing, reduce_with, run_in_stages


class TiledRoute:
    """One pass of one call."""

    tiles: Tiles
    program: Program
    statistics: Results
    """The statistics of the counted rows, filled in as the tiles give them."""

    def __init__(self, plan: LinearPlan, inputs: Values, saved: Saved) -> None:
        self.plan, self.device, self.inputs, self.saved = plan, plan.device, inputs, saved
        self.classes = inputs[LAYER.weight].shape[0]

    def run(self) -> tuple[Results, Saved]:
        """Run the pass.

        `_run_rows` gets each program of its schedule, with placeholders for logits.
        """
        given = placeholder_logits(self.plan, self.inputs)
        given |= {o: value for o, value in self.inputs.items() if o.kind is not Kind.LAYER}
        reduce = reduce_with(self.device.run)
        return run_in_stages(self._run_rows, reduce, as_logits(self.plan.wanted), given), self.saved

    def _run_rows(self, program: Program, known: Values) -> Results:
        """A `RunRows`. In place of the logits' gradient it gives those of the layers' parts."""
        device, plan = self.device, self.plan
        if not program.visits_classes:
            return compute_missing(device.run, program.per_row, known)
        self.program = program
        self.tiles = self.cut(known)
        count = self.tiles.rows.count
        found = Results()
        self.saved = self.saved._replace(row_count=count)
        self.statistics = {
            statistic: device.empty((count,), device.arrays.result_type(statistic, known))
            for statistic in program.statistics
        }
        # A layer's only results with a value for each class are gradients.
        wants_gradients = bool(program.per_class)
        # In a full-width tile, one product serves all the sweeps and the gradient.
        uses_of_logits = len(program.sweeps) + (1 if wants_gradients else 0)
        is_full_width = uses_of_logits > 1 and plan.has_full_width_tiles(count)
        full_width = self._full_width_tiling() if is_full_width else None
        sweeps_with_gradients = is_full_width and wants_gradients
        if program.sweeps and not sweeps_with_gradients:
            self.gather_statistics(full_width or self.tiling(plan.forward_costs))
        if wants_gradients:
            found |= self.gradients(full_width or self.tiling(plan.costs))
        if self.tiles.picked:
            found |= self.tiles.picked.results(plan.peers)
        return found | self._per_row_results()

    def cut(self, known: Values) -> Tiles:
        return Tiles(self.plan, self.inputs, known, self.saved)

    def tiling(self, costs: TileCosts) -> Tiling:
        """The tiles to use where they need not have all the classes."""
        plan = self.plan
        return self.aligned(plan_tiles(self.tiles.rows.count, plan.classes, costs, plan.workspace))

    def _full_width_tiling(self) -> Tiling:
        """Tiles with all the classes. They are made taller if that spares a float32 sum."""
        plan, count = self.plan, self.tiles.rows.count
        height = even_piece_size(count, plan.rows.full_width)
        few = plan.max_tiles_without_sum
        could_be_few = few * height < count <= few * plan.rows.full_width_without_sum
        if could_be_few and not plan.settings.returns_float32_sums:
            height = ceil_div(count, few)
        block = plan.costs.block(plan.classes, plan.workspace)
        return self.aligned(Tiling(height, plan.classes, block))

    def aligned(self, tiling: Tiling) -> Tiling:
        return tiling.aligned_down(self.device.alignment)

    def _per_row_results(self) -> Results:
        """The per-row results follow from the statistics, with no more logits."""
        rows, float16_scale = self.tiles.rows, self.tiles.float16_scale
        known = self.tiles.known | {s: rows.restore(one) for s, one in self.statistics.items()}
        known = compute_missing(self.device.run, self.program.per_row, known)
        return {
            result: known[result] / float16_scale
            if float16_scale is not None and isinstance(result, Gradient)
            else known[result]
            for result in self.program.per_row
        }

    # Statistics

    def gather_statistics(self, tiling: Tiling) -> None:
        """Loop over all the tiles for their statistics alone."""
        products = Products(self.plan, tiling, self.tiles.parts)
        blocks = slices(self.classes, tiling.classes)
        for rows in slices(self.tiles.rows.count, tiling.rows):
            # If one tile has all the classes, it is still in memory for a second sweep.
            of_block = partial(self.tiles.inputs_of, products, self.tiles.hidden(rows), rows)
            tile = lru_cache(1)(lambda k: of_block(blocks[k]))  # noqa: B023
            self._gather(rows, partial(map, tile, range(len(blocks))))
        self.tiles.per_row |= self.statistics

    def _gather(self, rows: slice, tiles: Callable[[], Iterable[Values]]) -> Results:
        """Gather and store the statistics of some rows.

        Each call of `tiles` gives all their tiles.
        """
        gathered = Results()
        peers = self.plan.peers
        for sweep in self.program.sweeps:
            found: Results = {}
            for tile in tiles():
                so_far = {statistic.so_far: found[statistic] for statistic in sweep if found}
                found = self.device.run(sweep, {**tile, **gathered, **so_far})
            if peers is not None:
                parts = peers.gather({statistic: found[statistic] for statistic in sweep})
                found = portable.merge_parts(self.device.arrays, tile, parts)
            gathered |= {statistic: found[statistic] for statistic in sweep}
        self.store(rows, gathered)
        return gathered

    def store(self, rows: slice, found: Values) -> None:
        """Put the statistics of some rows into those of all."""
        for statistic, values in self.statistics.items():
            if len(found[statistic]) == len(values):
                self.statistics[statistic] = found[statistic]
            else:
                values[rows] = found[statistic]

    # Gradients

    def gradients(self, tiling: Tiling) -> Results:
        """The gradients of the layers' parts and of any class weights, in their inputs' shapes."""
        plan, device, float16_scale = self.plan, self.device, self.tiles.float16_scale
        result_types = {
            part: plan.sum_type if plan.settings.returns_float32_sums else self.inputs[part].dtype
            for part in plan.wrt
        }
        sums = self._sum_over_tiles(tiling, result_types)
        weights = {layer.weight for layer in plan.layers}
        if float16_scale is not None:
            for part in sums.keys() - weights:
                sums[part] /= float16_scale
        for part in (*(layer.hidden for layer in plan.layers), CLASS_WEIGHTS):
            if part in sums and plan.peers is not None:
                plan.peers.add_up(sums[part])
        found = {
            p: as_type(device, sums.pop(p), result_types.get(p, plan.sum_type)) for p in list(sums)
        }
        return {part.gradient: self.tiles.like_input(part, one) for part, one in found.items()}

    def _sum_over_tiles(self, tiling: Tiling, result_types: dict[Operand, Any]) -> Results:
        """Add up each gradient over all the tiles.

        A weight's gradient is finished one range of classes at a time: it is divided by any float16
        scale, and rounded to its result type. Only that of full-width tiles is left unrounded.
        """
        plan, device, float16_scale = self.plan, self.device, self.tiles.float16_scale
        count = self.tiles.rows.count
        products = Products(plan, tiling, self.tiles.parts)
        weights = [layer.weight for layer in plan.layers if layer.weight in plan.wrt]
        needs_no_sum = count <= tiling.rows * plan.max_tiles_without_sum
        # Products add to a weight's gradient in one type, and the whole of it is kept in another.
        adding_types = {
            w: result_types[w]
            if needs_no_sum and result_types[w] == plan.factor_type
            else plan.sum_type
            for w in weights
        }
        stored_types = (
            adding_types
            if tiling.classes >= self.classes
            else {w: result_types[w] for w in weights}
        )
        sums: Results = {}
        for part in plan.wrt:
            # The first tile overwrites a weight's gradient, so that needs no zeros.
            allocate = device.empty if part in weights and count else device.zeros
            sums[part] = allocate(
                self.tiles.parts[part].shape, stored_types.get(part, plan.sum_type)
            )
        if CLASS_WEIGHTS.gradient in self.program.per_class:
            sums[CLASS_WEIGHTS] = device.zeros((plan.settings.shard.all_classes,), plan.sum_type)
        for classes in slices(self.classes, tiling.classes):
            blocks = {w: as_type(device, sums[w][classes], adding_types[w]) for w in weights}
            for rows in slices(count, tiling.rows):
                self._add_tile(products, rows, classes, sums | blocks)
            for weight in weights:
                if float16_scale is not None:
                    blocks[weight] /= float16_scale
                if sums[weight].dtype != adding_types[weight]:
                    device.convert(blocks.pop(weight), sums[weight][classes])
        return sums

    def _add_tile(self, products: Products, rows: slice, classes: slice, sums: Results) -> None:
        """Make one tile of logits, and add its share of each gradient to `sums`."""
        hidden = self.tiles.hidden(rows)
        tile = self.tiles.inputs_of(products, hidden, rows, classes)
        missing: tuple[Operand, ...] = tuple(s for s in self.statistics if s not in tile)
        # The gradient's kernel can gather them too, unless they are exchanged or needed twice.
        if missing and (self.plan.peers is not None or len(self.program.per_class) > 1):
            tile = {**tile, **self._gather(rows, lambda: [tile])}
            missing = ()
        # A gradient may overwrite the logits, so it comes last.
        for result in sorted(self.program.per_class, key=lambda one: one.kind is Kind.FULL):
            is_logits = result.kind is Kind.FULL
            room = products.room_for_gradient(rows, classes) if is_logits else None
            found = self.device.run((*missing, result), tile, room)
            if missing:
                self.store(rows, found)
            if not is_logits:
                sums[CLASS_WEIGHTS][self.tiles.in_vocabulary(classes)] += found[result].sum(0)
            elif self.tiles.picked:
                self.tiles.picked.add_gradient(room, rows, tile[FIRST_CLASS])
            for layer in self.plan.layers:
                if result is layer.side.logits.gradient:
                    self._add_layer(products, layer, room, hidden, rows, classes, sums)

    def _add_layer(
        self,
        products: Products,
        layer: Layer,
        gradient: Array,
        hidden: Values,
        rows: slice,
        classes: slice,
        sums: Results,
    ) -> None:
        """Turn the gradient of a tile's logits into its share of those of the layer's parts."""
        if layer.bias in sums:
            sums[layer.bias][classes] += self.device.column_sums(gradient)
        if layer.hidden in sums:
            index = self.tiles.index(rows)
            products.add_hidden_gradient(layer, gradient, classes, sums[layer.hidden], index)
        if layer.weight in sums:
            states = hidden[layer.hidden]
            products.weight_gradient(gradient, states, sums[layer.weight], add=rows.start > 0)
