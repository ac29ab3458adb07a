"""The types of one call of a linear function, and the tiles that fit its workspace."""

import math

from crossent.formulas.layers import LAYER, layers_in
from crossent.formulas.operands import Kind, Operand, Values
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.tiling import (
    Costs,
    LinearSettings,
    Tiling,
    plan_tiles,
    plan_whole_rows,
)

_ROW_OVERHEAD = 256  # Bytes of statistics and their temporaries.


class Budget:
    def __init__(
        self, device: Device, inputs: Values, by: tuple[Operand, ...], settings: LinearSettings
    ) -> None:
        """`by` are the parts of the layers whose gradients are wanted."""
        self.device, self.layers = device, layers_in(inputs)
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
        self.converts = not self.narrows_weights and not all(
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

    def whole_rows(self, rows: int) -> Tiling | None:
        fewest = self.device.fewest_rows
        tiling = plan_whole_rows(rows, self.classes, self.costs, self.workspace, fewest)
        return self._aligned(tiling) if tiling and self._sums_whole_weights else None

    def tiles(self, rows: int) -> Tiling:
        return self._aligned(plan_tiles(rows, self.classes, self.costs, self.workspace))

    def aligned(self, classes: int) -> int:
        """Rounded down to the device's alignment, unless nothing would be left."""
        return classes - classes % self.device.alignment or classes

    def _aligned(self, tiling: Tiling) -> Tiling:
        return Tiling(tiling.rows, self.aligned(tiling.classes), self.aligned(tiling.block))


def is_small(device: Device, inputs: Values, settings: LinearSettings) -> bool:
    """Whether to multiply a layer whole, as it is."""
    parts = [value for operand, value in inputs.items() if operand.kind is Kind.LAYER]
    hidden, dtype = inputs[LAYER.hidden], parts[0].dtype
    logits = math.prod(hidden.shape[:-1]) * settings.shard.all_classes
    return (
        0 < logits * hidden.shape[-1] <= device.small_work
        and 4 * logits * dtype.itemsize <= (settings.workspace or device.default_workspace)
        and all(part.dtype == dtype for part in parts)
        and device.types(parts, settings.product_type) == (dtype, dtype)
    )


def allows_accumulator(settings: LinearSettings, hidden_size: int) -> bool:
    """Whether a weight may have a full-size float32 twin. A small workspace asks for none."""
    size = 4 * settings.shard.largest * hidden_size
    return settings.workspace is None or size <= settings.workspace
