"""The three matrix products of a linear layer, on one tile, in memory that is reused."""

from crossent.core.tile import Array, Named
from crossent.core.tiling import Plan, spans
from crossent.kernels.linear.device import Budget


class Products:
    def __init__(self, budget: Budget, plan: Plan, layer: Named) -> None:
        self.budget, self.device, self.plan, self.layer = budget, budget.device, plan, layer

        def flat(size: int, needed: bool, dtype: object) -> Array:
            return self.device.empty((size if needed else 0,), dtype)

        tile, widest = plan.rows * plan.classes, budget.widest
        self._logits = {side: flat(tile, True, budget.sum_type) for side in budget.sides}
        self._gradient = flat(tile, budget.separate_gradient, budget.factor_type)
        self._weights = flat(plan.block * widest, budget.converts, budget.factor_type)
        self._scratch = flat(max(plan.block, plan.rows) * widest, budget.scratches, budget.sum_type)

    def logits(self, side: str, hidden: Array, classes: slice) -> Array:
        logits = self._tile(self._logits[side], len(hidden), classes.stop - classes.start)
        for block in self._blocks(logits):
            weights = self._weight_block(side, classes, block)
            self.device.multiply(hidden, weights.T, logits[:, block], None, add=False)
            if side + "bias" in self.layer:
                logits[:, block] += self.layer[side + "bias"][classes][block]
        return logits

    def room_for_gradient(self, logits: Array) -> Array:
        separate = self.budget.separate_gradient
        return self._tile(self._gradient, *logits.shape) if separate else logits

    def hidden_gradient(self, side: str, gradient: Array, classes: slice) -> Array:
        shape = (len(gradient), self.layer[side + "weight"].shape[1])
        total = self.device.empty(shape, self.budget.sum_type)
        for block in self._blocks(gradient):
            weights = self._weight_block(side, classes, block)
            self.device.multiply(
                gradient[:, block], weights, total, self._scratch, add=block.start > 0
            )
        return total

    def weight_gradient(self, gradient: Array, hidden: Array, total: Array, *, add: bool) -> None:
        for block in self._blocks(gradient):
            self.device.multiply(gradient[:, block].T, hidden, total[block], self._scratch, add=add)

    def _tile(self, flat: Array, rows: int, classes: int) -> Array:
        """Rows are padded, so that each starts at an aligned address."""
        padded = min(classes + -classes % self.device.alignment, self.plan.classes)
        return _matrix(flat, rows, padded)[:, :classes]

    def _blocks(self, tile: Array) -> list[slice]:
        """Blocks bound the buffers of a product, those inside the BLAS too.

        Classes past the last aligned one, such as 17 of 50,257, get a product of their own.
        """
        classes = tile.shape[1]
        aligned = self.budget.aligned(classes)
        rest = [slice(aligned, classes)] if aligned < classes else []
        return spans(aligned, self.plan.block) + rest

    def _weight_block(self, side: str, classes: slice, block: slice) -> Array:
        weight = self.layer[side + "weight"]
        weights = weight[classes][block]
        if self.device.is_operand(weight, self.budget.factor_type):
            return weights
        return self.device.convert(weights, _matrix(self._weights, *weights.shape))


def _matrix(flat: Array, rows: int, columns: int) -> Array:
    return flat[: rows * columns].reshape(rows, columns)
