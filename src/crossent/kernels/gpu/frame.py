"""What a kernel is compiled for, and where in its arrays one of its programs works."""

from typing import NamedTuple

from crossent.core.tile import FULL_INPUTS, Task
from crossent.kernels.gpu import functions as xp
from crossent.kernels.gpu.blocks import Shape
from crossent.kernels.gpu.source import BOOL, FLOAT32, INT32, INT64, Operand, Source, Value

NUMBER = "number"
RESULT, PARTS = "result_", "parts_"
"""Prefixes: of the array for a measure, and of a statistic that has a value for each part."""
PER_CLASS = (*FULL_INPUTS, "class_weights", "out")
INDICES = ("labels", "argmax", "peak_index")


class Argument(NamedTuple):
    name: str
    stored: str
    """The name of its type in PyTorch, or `NUMBER` for a Python float."""
    adjacent_rows: bool = False
    adjacent_classes: bool = False
    aligned: bool = False
    """Whether its vectors start at the same classes as those of the logits."""


class Variant(NamedTuple):
    """Everything that a kernel is compiled for. Sizes and strides are not part of it."""

    task: Task
    shape: Shape
    axes: int
    """The number of row axes. A block's rows lie along the last."""
    arguments: tuple[Argument, ...]

    def parameters(self) -> list[str]:
        """The integers that follow the arguments. An array's last step is along its classes."""
        steps = [
            f"{argument.name}_step{axis}"
            for argument in self.arguments
            if argument.stored != NUMBER
            for axis in range(self.axes + 1)
        ]
        return ["classes", "part_classes", *(f"size{axis}" for axis in range(self.axes)), *steps]


class Frame:
    """One program's rows, and its part of their classes. All offsets have 64 bits."""

    def __init__(self, variant: Variant) -> None:
        self.source = source = Source()
        self.shape = shape = variant.shape
        self.arguments = {argument.name: argument for argument in variant.arguments}
        self.height = shape.rows * shape.strips
        self.slot = source.value(f"tl.arange(0, {self.height})[:, None]", INT32)
        self.strip = self.slot % shape.strips

        self.classes = self.integer("classes")
        self.part = source.value("tl.program_id(1)", INT32).astype(INT64)
        self.first_class = self.part * self.integer("part_classes")
        self.length = xp.minimum(self.classes - self.first_class, self.integer("part_classes"))

        *outer, rows = (self.integer(f"size{axis}") for axis in range(variant.axes))
        place = source.value("tl.program_id(0)", INT32)
        self._indices: list[Value] = []
        for size in [(rows + (shape.rows - 1)) // shape.rows, *reversed(outer)][:-1]:
            self._indices.insert(0, (place % size.astype(INT32)).astype(INT64))
            place = place // size.astype(INT32)
        self._indices.insert(0, place.astype(INT64))
        if shape.rows > 1:
            own = self.slot if shape.strips == 1 else self.slot // shape.strips
            self._indices[-1] = self._indices[-1] * shape.rows + own
        self.exists: Value = self._indices[-1] < rows

    def integer(self, name: str) -> Value:
        return self.source.value(f"tl.full((), {name}, tl.int64)", INT64)

    def number(self, name: str) -> Value:
        return self.source.value(f"tl.full((), {name}, tl.float32)", FLOAT32)

    def offset(self, name: str) -> Value:
        """Of each row's start in an array, in elements."""
        *outer, row = self._indices
        last = len(outer)
        offset: Value = row
        if not self.arguments[name].adjacent_rows:
            offset = row * self.integer(f"{name}_step{last}")
        for axis, index in enumerate(outer):
            offset = offset + index * self.integer(f"{name}_step{axis}")
        return offset

    def along(self, name: str, classes: Value) -> Value:
        """The distance in an array that a number of classes makes."""
        if self.arguments[name].adjacent_classes:
            return classes
        distance: Value = classes * self.integer(f"{name}_step{len(self._indices)}")
        return distance

    def address(self, name: str, start: Value, position: Value | None = None) -> Value:
        row = self.source.value(f"{name} + {{}}", INT64, start)
        if position is None:
            return row
        return self.source.value("{} + {}", INT64, row, self.along(name, position))

    def load(
        self, name: str, address: Value, mask: Value, other: float = 0, eviction: str = ""
    ) -> Value:
        """An array's values, in the type in which kernels compute with them."""
        indices = name.removeprefix(PARTS) in INDICES
        dtype = BOOL if name == "counted" else INT64 if indices else FLOAT32
        filler = f'float("{other}")' if other else "0"
        text = f'tl.load({{}}, {{}}, {filler}, eviction_policy="{eviction}").to(tl.{dtype})'
        return self.source.value(text, dtype, address, mask)

    def store(
        self, name: str, address: Value, value: Value, mask: Value, eviction: str = ""
    ) -> None:
        converted = f"{{}}.to(tl.{self.arguments[name].stored})"
        text = f'tl.store({{}}, {converted}, {{}}, eviction_policy="{eviction}")'
        self.source.do(text, address, value, mask)

    def column(self, value: Operand, dtype: str) -> Value:
        """`value` for each strip, as loops need what they carry to keep its shape."""
        value = value if isinstance(value, Value) else self.source.constant(value, dtype)
        text = f"tl.broadcast_to({{}}, ({self.height}, 1))"
        return self.source.value(text, dtype, value.astype(dtype), per_class=False)
