"""The three matrix products of a linear layer, on one tile, in memory that is reused."""

from typing import Any

from crossent.formulas.layers import LAYER, Layer
from crossent.formulas.operands import Array, Values
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.tiling import Tiling, aligned_slices
from crossent.kernels.sizes import round_up


class Products:
    """The products of one loop over tiles. `parts` are as in `Tiles`."""

    def __init__(self, plan: LinearPlan, tiling: Tiling, parts: Values) -> None:
        self.plan, self.device, self.tiling, self.parts = plan, plan.device, tiling, parts
        self._buffers: dict[Any, Array] = {}

    def logits(self, layer: Layer, hidden: Array, classes: slice) -> Array:
        """The first product: a tile of logits. The next tile will overwrite it."""
        logits = self._tile(layer, self.plan.logit_type, len(hidden), classes)
        for block in self._blocks(logits):
            weights = self._weight_block(layer, classes, block)
            if has_bias := layer.bias in self.parts:
                logits[:, block] = self.parts[layer.bias][classes][block]
            self.device.multiply(hidden, weights.T, logits[:, block], add=has_bias)
        return logits

    def room_for_gradient(self, rows: slice, classes: slice) -> Array:
        """Where the gradient of a tile's logits goes, which may be over those logits."""
        owner = LAYER if self.plan.overwrites_tiles else "gradient"
        return self._tile(owner, self.plan.factor_type, rows.stop - rows.start, classes)

    def add_hidden_gradient(
        self, layer: Layer, gradient: Array, classes: slice, sums: Array, rows: Any
    ) -> None:
        """The second product: add `gradient @ weight` to some rows of `sums`."""
        total = sums[rows]
        for block in self._blocks(gradient):
            weights = self._weight_block(layer, classes, block)
            self.device.multiply(gradient[:, block], weights, total, add=True)
        if not isinstance(rows, slice):
            sums[rows] = total

    def weight_gradient(self, gradient: Array, hidden: Array, total: Array, *, add: bool) -> None:
        """The third product: store `gradient.T @ hidden` in `total`, or add it."""
        for block in self._blocks(gradient):
            self.device.multiply(gradient[:, block].T, hidden, total[block], add=add)

    def _tile(self, owner: Any, dtype: Any, rows: int, classes: slice) -> Array:
        """A tile in the buffer of `owner`. Its rows are padded, so that each starts aligned."""
        tiling = self.tiling
        width = classes.stop - classes.start
        padded = min(round_up(width, self.device.alignment), tiling.classes)
        return self._matrix(owner, tiling.rows * tiling.classes, dtype, rows, padded)[:, :width]

    def _blocks(self, tile: Array) -> list[slice]:
        """A tile's classes in blocks, which bound the weights that are converted at a time."""
        return aligned_slices(tile.shape[1], self.tiling.block, self.device.alignment)

    def _weight_block(self, layer: Layer, classes: slice, block: slice) -> Array:
        weight, dtype = self.parts[layer.weight], self.plan.factor_type
        weights = weight[classes][block]
        if self.device.can_multiply(weight, dtype):
            return weights
        size = self.tiling.block * self.plan.hidden_size
        return self.device.convert(weights, self._matrix("weights", size, dtype, *weights.shape))

    def _matrix(self, owner: Any, size: int, dtype: Any, rows: int, columns: int) -> Array:
        """The start of a buffer of `size` elements, which is allocated at its first use."""
        if owner not in self._buffers:
            self._buffers[owner] = self.device.empty((size,), dtype)
        return self._buffers[owner][: rows * columns].reshape(rows, columns)
