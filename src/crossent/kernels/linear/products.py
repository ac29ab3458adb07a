"""The three matrix products of a linear layer, on one tile, in memory that is reused."""

from typing import Any

from crossent.formulas.layers import LAYER, Layer
from crossent.formulas.operands import Array, Values
from crossent.kernels import picks
from crossent.kernels.linear.budget import Budget
from crossent.kernels.linear.tiling import Tiling, aligned_spans

Sparse = tuple[Array, Array]
"""One class for each row, and a column of the gradient there."""


class Products:
    def __init__(self, budget: Budget, tiling: Tiling, parts: Values) -> None:
        self.budget, self.device, self.tiling, self.parts = budget, budget.device, tiling, parts

        def flat(size: int, needed: bool, dtype: object) -> Array:
            return self.device.empty((size,), dtype) if needed else None

        tile, widest = tiling.rows * tiling.classes, budget.widest
        made = [] if budget.fuses else budget.layers
        self._logits = {layer: flat(tile, True, budget.sum_type) for layer in made}
        self._gradient = flat(tile, budget.separate_gradient, budget.factor_type)
        self._weights = flat(tiling.block * widest, budget.converts, budget.factor_type)

    def logits(self, layer: Layer, hidden: Array, classes: slice) -> Array:
        logits = self._tile(self._logits[layer], len(hidden), classes.stop - classes.start)
        for block in self._blocks(logits):
            weights = self._weight_block(layer, classes, block)
            if has_bias := layer.bias in self.parts:
                logits[:, block] = self.parts[layer.bias][classes][block]
            self.device.multiply(hidden, weights.T, logits[:, block], add=has_bias)
        return logits

    def room_for_gradient(self, rows: slice, classes: slice) -> Array:
        flat = self._gradient if self.budget.separate_gradient else self._logits[LAYER]
        return self._tile(flat, rows.stop - rows.start, classes.stop - classes.start)

    def split_off(self, gradient: Array, labels: Array) -> Sparse:
        """Take the labels' entries out. As the largest, their terms must not be rounded."""
        arrays = self.device.arrays
        inside, ids = picks.among(arrays, gradient, arrays.labels(labels)[:, None])
        values = arrays.xp.where(inside, arrays.pick(gradient, ids), 0.0)
        arrays.add_at(gradient, ids, -values, in_place=True)
        return ids[:, 0], arrays.xp.astype(values, self.budget.sum_type)

    def hidden_gradient(
        self,
        layer: Layer,
        gradient: Array,
        sparse: Sparse | None,
        classes: slice,
        sums: Array,
        rows: Any,
    ) -> None:
        """Add to some rows of `sums`."""
        total = sums[rows]
        for block in self._blocks(gradient):
            weights = self._weight_block(layer, classes, block)
            self.device.multiply(gradient[:, block], weights, total, add=True)
        if sparse is not None:
            total += sparse[1] * self.parts[layer.weight][classes][sparse[0]]
        if not isinstance(rows, slice):
            sums[rows] = total

    def weight_gradient(
        self, gradient: Array, sparse: Sparse | None, hidden: Array, total: Array, *, add: bool
    ) -> None:
        for block in self._blocks(gradient):
            self.device.multiply(gradient[:, block].T, hidden, total[block], add=add)
        if sparse is not None:  # Only PyTorch's products round.
            total.index_add_(0, sparse[0], sparse[1] * hidden)

    def _tile(self, flat: Array, rows: int, classes: int) -> Array:
        """Rows are padded, so that each starts at an aligned address."""
        padded = min(classes + -classes % self.device.alignment, self.tiling.classes)
        return _matrix(flat, rows, padded)[:, :classes]

    def _blocks(self, tile: Array) -> list[slice]:
        """Blocks bound the weights that are converted at a time."""
        return aligned_spans(tile.shape[1], self.tiling.block, self.device.alignment)

    def _weight_block(self, layer: Layer, classes: slice, block: slice) -> Array:
        weight = self.parts[layer.weight]
        weights = weight[classes][block]
        if self.device.is_operand(weight, self.budget.factor_type):
            return weights
        return self.device.convert(weights, _matrix(self._weights, *weights.shape))


def _matrix(flat: Array, rows: int, columns: int) -> Array:
    return flat[: rows * columns].reshape(rows, columns)
