"""What the linear functions ask of a device, and what their tiles cost on it."""

from typing import Any, Protocol

from crossent.core.tile import Array, Named, Namespace, Task
from crossent.core.tiling import Costs, LinearSettings, Plan, plan_tiles, plan_whole_rows

LAYER_INPUTS = ("hidden", "weight", "bias", "q_hidden", "q_weight", "q_bias")
_ROW_OVERHEAD = 256  # Bytes of statistics and their temporaries.


class Device(Protocol):
    xp: Namespace
    default_workspace: int
    fewest_rows: int
    """With fewer whole rows in a tile, three matrix products take longer than four."""
    accumulates: bool
    """Whether `multiply` can add to its result without scratch memory."""
    alignment: int
    """Matrix products are fastest on a multiple of so many classes."""
    temporaries: int
    """How many arrays of a tile's size `run` may hold, for each of its inputs."""

    def run(self, inputs: Named, task: Task, out: Array = None) -> Named: ...

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        """The type of the factors of matrix products, and that of their results."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def is_operand(self, array: Array, dtype: Any) -> bool:
        """Whether `multiply` can take the array as it is."""

    def convert(self, source: Array, out: Array) -> Array:
        """Copy `source` to `out`, and return that."""

    def multiply(self, left: Array, right: Array, out: Array, scratch: Array, *, add: bool) -> None:
        """Store `left @ right` in `out`, or add it."""


class Peers(Protocol):
    """The processes that hold the other classes."""

    def gather(self, statistics: Named) -> list[Named]:
        """Every process's statistics, in the order of their classes."""

    def add_up(self, gradient: Array) -> None:
        """Replace `gradient` with its sum over the processes."""


class Budget:
    """The types of one call, and the tiles that fit its workspace."""

    def __init__(
        self, device: Device, inputs: Named, gradients: tuple[str, ...], settings: LinearSettings
    ) -> None:
        self.device = device
        self.classes = -(-settings.shard.largest // device.alignment) * device.alignment
        self.workspace = settings.workspace or device.default_workspace
        self.sides = ("", "q_") if "q_hidden" in inputs else ("",)
        factors = [inputs[side + name] for side in self.sides for name in ("hidden", "weight")]
        self.factor_type, self.sum_type = device.types(factors, settings.product_type)
        factor_size, sum_size = self.factor_type.itemsize, self.sum_type.itemsize

        weights = [inputs[side + "weight"] for side in self.sides]
        self.widest = max(weight.shape[1] for weight in weights)
        # A gradient overwrites its logits, unless it has another type or they are needed again.
        self.separate_gradient = bool(gradients) and (factor_size != sum_size or len(weights) > 1)
        roomy = factor_size == sum_size or allows_accumulator(
            settings, sum(weight.shape[1] for weight in weights)
        )
        # Under autocast, one narrow copy of a weight spares converting it for every product.
        self.narrows_weights = roomy and factor_size < min(w.itemsize for w in weights)
        self.converts = not self.narrows_weights and not all(
            device.is_operand(weight, self.factor_type) for weight in weights
        )
        self.scratches = bool(gradients) and not device.accumulates
        rounded = [inputs[name] for name in gradients if name.endswith("weight")]
        self.costs = Costs(
            logit=len(weights) * sum_size * (1 + device.temporaries)
            + factor_size * self.separate_gradient,
            row=len(weights) * self.widest * sum_size * (4 if gradients else 2) + _ROW_OVERHEAD,
            block_class=self.widest * (factor_size * self.converts + sum_size * self.scratches),
            tile_class=sum(w.shape[1] * sum_size for w in rounded if w.dtype != self.sum_type),
        )
        self._sums_whole_weights = roomy or not self.costs.tile_class

    def whole_rows(self, rows: int) -> Plan | None:
        fewest = self.device.fewest_rows
        plan = plan_whole_rows(rows, self.classes, self.costs, self.workspace, fewest)
        return self._aligned(plan) if plan and self._sums_whole_weights else None

    def tiles(self, rows: int) -> Plan:
        return self._aligned(plan_tiles(rows, self.classes, self.costs, self.workspace))

    def aligned(self, classes: int) -> int:
        """Rounded down to the device's alignment, unless nothing would be left."""
        return classes - classes % self.device.alignment or classes

    def _aligned(self, plan: Plan) -> Plan:
        return Plan(plan.rows, self.aligned(plan.classes), self.aligned(plan.block))


def allows_accumulator(settings: LinearSettings, hidden_size: int) -> bool:
    """Whether a weight may have a full-size float32 twin. A small workspace asks for none."""
    size = 4 * settings.shard.largest * hidden_size
    return settings.workspace is None or size <= settings.workspace
