"""Measures of a linear layer's logits, and their gradients, a tile at a time.

Where the workspace holds enough whole rows, a tile gives its statistics and its gradient at once:
three matrix products. Otherwise, or when the upstream gradients arrive later, a first sweep
gathers statistics and a second recomputes the logits: four. That sweep has classes as its outer
loop, so each block of the weight gradient is summed in float32 and rounded once.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from crossent.core.measures import Measures, statistics_for, statistics_for_gradient
from crossent.core.statistics import merge, spoil
from crossent.core.tile import Array, Named, Task
from crossent.core.tiling import LinearSettings, Plan, spans
from crossent.kernels.linear.device import LAYER_INPUTS, Budget, Device, Peers
from crossent.kernels.linear.products import Products
from crossent.kernels.linear.scaling import float16_factor


def run(
    device: Device,
    inputs: Named,
    measures: tuple[str, ...],
    gradients: tuple[str, ...],
    settings: LinearSettings,
    peers: Peers | None = None,
    *,
    unrounded: bool = False,
) -> Named:
    """See `Framework.run_linear`. `unrounded` leaves gradients in the type of their sums."""
    budget = Budget(device, inputs, gradients, settings)
    job = _Job(budget, inputs, measures, settings, peers)
    types = {name: budget.sum_type if unrounded else inputs[name].dtype for name in gradients}
    with np.errstate(all="ignore"):
        plan = budget.whole_rows(job.count) if gradients and "peak" not in inputs else None
        if plan is None:
            plan = budget.tiles(job.count)
            if "peak" not in inputs:
                job.forward(plan)
        sums = job.backward(plan, types) if gradients else {}
    return job.results | {
        f"{name}_gradient": job.as_type(sums.pop(name), types[name]) for name in gradients
    }


class _Tile(NamedTuple):
    inputs: Named
    """For a kernel: the tile's logits, and labels counted from its first class."""
    first_class: int


class _Job:
    """One call. Rows that are not counted are dropped first; `rows` slices the others."""

    def __init__(
        self,
        budget: Budget,
        inputs: Named,
        measures: tuple[str, ...],
        settings: LinearSettings,
        peers: Peers | None,
    ) -> None:
        self.budget, self.device, self.shard, self.peers = (
            budget,
            budget.device,
            settings.shard,
            peers,
        )
        self.layer = {name: inputs[name] for name in LAYER_INPUTS if name in inputs}
        for name in self.layer.keys() & {"bias", "q_bias"}:
            self.layer[name] = self.as_type(inputs[name], budget.sum_type)
        for name in self.layer.keys() & {"weight", "q_weight"} if budget.narrows_weights else ():
            self.layer[name] = self.as_type(inputs[name], budget.factor_type)
        self.numbers = {name: value for name, value in inputs.items() if isinstance(value, float)}
        self.class_weights = inputs.get("class_weights")
        self.classes = len(inputs["weight"])

        xp, shape = self.device.xp, tuple(inputs["hidden"].shape[:-1])
        counted = inputs["counted"] if "counted" in inputs else ~self.device.zeros(shape, xp.bool)
        # A leading axis lets one row without axes be indexed like the rest.
        self.positions = xp.nonzero(counted[None])
        self.count = len(self.positions[0])
        others = {*self.layer, *self.numbers, "class_weights", "counted"}
        self.per_row = {
            name: inputs[name][None][self.positions] for name in inputs if name not in others
        }

        differentiated = [name[2:] for name in inputs if name[:2] == "d_"]
        self.kept_statistics = statistics_for_gradient(differentiated)
        self.statistics = statistics_for((*measures, *self.kept_statistics))
        self.results = {
            name: self.device.zeros(shape, xp.int64 if name == "argmax" else budget.sum_type)
            for name in measures
        }

    def forward(self, plan: Plan) -> None:
        products = Products(self.budget, plan, self.layer)
        kept = {
            name: self.device.empty((self.count,), self.budget.sum_type)
            for name in self.kept_statistics
        }
        for rows in spans(self.count, plan.rows):
            hidden = self._hidden(rows)
            tiles = (
                self._tile(products, hidden, rows, classes)
                for classes in spans(self.classes, plan.classes)
            )
            for name, values in self._measure(rows, tiles).items():
                kept[name][rows] = values
        self.per_row |= kept

    def backward(self, plan: Plan, types: dict[str, Any]) -> Named:
        """The gradients by the inputs in `types`. Measures rows that have no statistics yet."""
        products, sum_type = Products(self.budget, plan, self.layer), self.budget.sum_type
        weights = [name for name in types if name.endswith("weight")]
        whole = plan.classes >= self.classes
        factor = self._scale_upstream()
        # With whole rows a weight's sum is full-size, and is rounded after the tiles are freed.
        sums = {
            name: (self.device.empty if name in weights and self.count else self.device.zeros)(
                self.layer[name].shape, types[name] if name in weights and not whole else sum_type
            )
            for name in types
        }
        for classes in spans(self.classes, plan.classes):
            parts = {name: self.as_type(sums[name][classes], sum_type) for name in weights}
            for rows in spans(self.count, plan.rows):
                self._add_gradients(products, rows, classes, sums | parts)
            for name in weights:
                if factor is not None:
                    parts[name] /= factor
                if sums[name].dtype != sum_type:
                    self.device.convert(parts.pop(name), sums[name][classes])
        for name in types:
            if factor is not None and name not in weights:
                sums[name] /= factor
            if name.endswith("hidden") and self.peers is not None:
                self.peers.add_up(sums[name])
        return sums

    def as_type(self, array: Array, dtype: Any) -> Array:
        if array.dtype == dtype:
            return array
        return self.device.convert(array, self.device.empty(array.shape, dtype))

    def _scale_upstream(self) -> Array:
        """Where gradients pass through float16, fit them to it. Returns the factor, or None."""
        xp = self.device.xp
        if self.budget.factor_type != xp.float16 or not self.count:
            return None
        zeros = self.device.zeros((self.count,), self.budget.sum_type)
        given = self.numbers | self.per_row
        upstream = {name: zeros + value for name, value in given.items() if name[:2] == "d_"}
        factor = float16_factor(xp, upstream, given, self.class_weights)
        self.per_row |= {name: values * factor for name, values in upstream.items()}
        return xp.astype(factor, self.budget.sum_type)

    def _add_gradients(self, products: Products, rows: slice, classes: slice, sums: Named) -> None:
        hidden = self._hidden(rows)
        tile = self._tile(products, hidden, rows, classes)
        if "peak" not in tile.inputs:
            tile.inputs.update(self._measure(rows, [tile]))
        for side in self.budget.sides:
            if not any(side + name in sums for name in ("hidden", "weight", "bias")):
                continue
            gradient = products.room_for_gradient(tile.inputs["logits"])
            self.device.run(tile.inputs, Task(fill=f"{side}logits_gradient", part=True), gradient)
            if side + "hidden" in sums:
                part = products.hidden_gradient(side, gradient, classes)
                sums[side + "hidden"][None][self._where(rows)] += part
            if side + "weight" in sums:
                products.weight_gradient(
                    gradient, hidden[side], sums[side + "weight"], add=rows.start > 0
                )
            if side + "bias" in sums:
                sums[side + "bias"][classes] += self.device.xp.sum(
                    gradient, axis=0, dtype=self.budget.sum_type
                )

    def _where(self, rows: slice) -> tuple[Array, ...]:
        return tuple(index[rows] for index in self.positions)

    def _hidden(self, rows: slice) -> Named:
        return {
            side: self.as_type(
                self.layer[side + "hidden"][None][self._where(rows)], self.budget.factor_type
            )
            for side in self.budget.sides
        }

    def _tile(self, products: Products, hidden: Named, rows: slice, classes: slice) -> _Tile:
        first = self.shard.first_class + classes.start
        inputs = self.numbers | {name: values[rows] for name, values in self.per_row.items()}
        for side in self.budget.sides:
            inputs[side + "logits"] = products.logits(side, hidden[side], classes)
        if "labels" in inputs:
            inputs["labels"] = inputs["labels"] - first
        if self.class_weights is not None:
            inputs["class_weights"] = self.class_weights[
                first : first + classes.stop - classes.start
            ]
        return _Tile(inputs, first)

    def _measure(self, rows: slice, tiles: Iterable[_Tile]) -> Named:
        """Store the measures of some rows, given all their tiles. Returns what gradients need."""
        xp = self.device.xp
        join = partial(merge, xp, self.numbers)
        statistics = reduce(join, map(self._statistics, tiles))
        if self.peers is not None:
            statistics = reduce(join, self.peers.gather(statistics))
        if "labels" in self.per_row:
            labels = self.per_row["labels"][rows]
            statistics = spoil(xp, statistics, (labels < 0) | (labels >= self.shard.all_classes))
        measures = Measures(xp, self.numbers, statistics)
        for name, result in self.results.items():
            result[None][self._where(rows)] = measures[name]
        return {name: statistics[name] for name in self.kept_statistics}

    def _statistics(self, tile: _Tile) -> Named:
        inputs = {name: value for name, value in tile.inputs.items() if name[:2] != "d_"}
        statistics = self.device.run(inputs, Task(self.statistics, part=True))
        if "peak_index" in statistics:
            statistics["peak_index"] += tile.first_class
        return statistics
