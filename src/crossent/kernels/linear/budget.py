"""The types of one call of a linear function, and the tiles that fit its workspace."""

from crossent.formulas.layers import BLOCK, PACKED, layers_in
from crossent.formulas.operands import Operand, Values
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.tiling import (
    Costs,
    LinearSettings,
    Tiling,
    aligned_down,
    allows_accumulator,
    plan_tiles,
    plan_whole_columns,
    plan_whole_rows,
)

_ROW_OVERHEAD = 256  # Bytes of statistics and their temporaries.
_FEWEST_COLUMNS = 2048
_SHARE_BESIDE_KEPT = 8
"""Logits that were kept may fill the workspace. A tile of their gradient gets an eighth more."""


class Budget:
    def __init__(
        self,
        device: Device,
        inputs: Values,
        by: tuple[Operand, ...],
        settings: LinearSettings,
        *,
        fuses: bool = False,
    ) -> None:
        """`by` are the parts of the layers whose gradients are wanted."""
        self.device, self.layers, self.fuses = device, layers_in(inputs), fuses
        self.classes = -(-settings.shard.largest // device.alignment) * device.alignment
        self.workspace = settings.workspace or device.default_workspace
        weights = [inputs[layer.weight] for layer in self.layers]
        factors = [*weights, *(inputs[layer.hidden] for layer in self.layers)]
        self.factor_type, self.sum_type = device.types(factors, settings.product_type)
        factor_size, sum_size = self.factor_type.itemsize, self.sum_type.itemsize

        self.rounds_products = device.rounds and factor_size < sum_size
        self.widest = max(weight.shape[1] for weight in weights)
        # A gradient overwrites its logits, unless it has another type or they are needed again.
        self.separate_gradient = bool(by) and (factor_size != sum_size or len(weights) > 1)
        roomy = factor_size == sum_size or allows_accumulator(
            settings, sum(weight.shape[1] for weight in weights)
        )
        # Under autocast, one narrow copy of a weight spares converting it for every product.
        self.narrows_weights = roomy and factor_size < min(w.itemsize for w in weights)
        self.converts = not (self.narrows_weights or fuses) and not all(
            device.is_operand(weight, self.factor_type) for weight in weights
        )
        rounded = [inputs[layer.weight] for layer in self.layers if layer.weight in by]
        # Hidden states as they are gathered and as they are converted; then their gradient.
        states = [inputs[layer.hidden].itemsize for layer in self.layers]
        row_size = sum(size + factor_size * (size != factor_size) for size in states)
        row_size += bool(by) * sum_size * (1 + self.rounds_products)
        self.costs = Costs(
            logit=len(weights) * sum_size * (1 + device.temporaries)
            + factor_size * self.separate_gradient,
            row=self.widest * row_size + _ROW_OVERHEAD,
            block_class=self.widest * factor_size * self.converts,
            tile_class=sum(w.shape[1] * sum_size for w in rounded if w.dtype != self.sum_type),
        )
        self._sums_whole_weights = roomy or not self.costs.tile_class
        if fuses:  # A tile is its gradient, or else only the statistics of its blocks.
            self.costs = self.costs._replace(logit=factor_size if by else 1, row=_ROW_OVERHEAD)
            self.workspace //= _SHARE_BESIDE_KEPT if PACKED in inputs else 1

    def whole_rows(self, rows: int) -> Tiling | None:
        fewest, costs = self.device.fewest_rows, self.costs
        if self.fuses:  # Up to eight float32 statistics a block.
            costs = costs._replace(row=costs.row + 32 * self.classes // BLOCK)
        tiling = plan_whole_rows(rows, self.classes, costs, self.workspace, fewest)
        return self._aligned(tiling) if tiling and self._sums_whole_weights else None

    def tiles(self, rows: int) -> Tiling:
        sizes = rows, self.classes, self.costs, self.workspace
        columns = plan_whole_columns(*sizes, _FEWEST_COLUMNS) if self.fuses else None
        return self._aligned(columns or plan_tiles(*sizes))

    def _aligned(self, tiling: Tiling) -> Tiling:
        if self.fuses:
            width = tiling.classes + -tiling.classes % BLOCK
            return Tiling(tiling.rows, width, width)
        rows, *widths = tiling
        return Tiling(rows, *(aligned_down(width, self.device.alignment) for width in widths))
