"""What a kernel is compiled for, and where in its arrays one of its programs works."""

from enum import Enum
from typing import NamedTuple

from crossent.formulas.operands import Holds, Kind, Operand
from crossent.formulas.program import Program
from crossent.formulas.scopes import BY_CLASS
from crossent.kernels.gpu import functions as xp
from crossent.kernels.gpu.blocks import Shape
from crossent.kernels.gpu.source import BOOL, FLOAT32, FLOAT64, INT32, INT64, Source, Value

NUMBER = "number"
TYPES = {Holds.REAL: FLOAT32, Holds.WIDE: FLOAT64, Holds.INDEX: INT64, Holds.FLAG: BOOL}


class Role(Enum):
    INPUT = "given"
    RESULT = "result"
    PARTS = "parts"
    """A statistic's value for each part of a row, or a total's for each row."""


class Slot(NamedTuple):
    operand: Operand
    role: Role = Role.INPUT

    @property
    def name(self) -> str:
        return f"{self.role.value}_{self.operand.name}"

    @property
    def is_full(self) -> bool:
        """Whether it has a value for each class of each row."""
        return self.operand.kind in (BY_CLASS if self.role is Role.RESULT else (Kind.FULL,))

    @property
    def has_rows(self) -> bool:
        return self.is_full or self.role is Role.PARTS or self.operand.kind is Kind.PER_ROW


class Argument(NamedTuple):
    slot: Slot
    stored: str
    """The name of its type in PyTorch, or `NUMBER` for a Python number."""
    adjacent_rows: bool = False
    adjacent_classes: bool = False
    aligned: bool = False
    """Whether its vectors start at the same classes as those of the lead."""


class Totals(NamedTuple):
    """The job of adding up totals, and giving the scalars that follow."""

    given: frozenset[Operand]


class Variant(NamedTuple):
    """Everything that a kernel is compiled for. Sizes and strides are not part of it."""

    job: Program | Totals
    shape: Shape
    axes: int
    """The number of row axes. A block's rows lie along the last."""
    arguments: tuple[Argument, ...]
    lead: Slot | None
    """The full array whose layout the kernel follows, or the hidden states that it multiplies."""

    @property
    def multiplies(self) -> bool:
        return self.lead is not None and not self.lead.is_full

    def parameters(self) -> list[str]:
        """The integers that follow the arguments. An array's last step is along its classes."""
        steps = [
            f"{argument.slot.name}_step{axis}"
            for argument in self.arguments
            if argument.stored != NUMBER
            for axis in range(self.axes + 1)
        ]
        return ["classes", "part_classes", *(f"size{axis}" for axis in range(self.axes)), *steps]


class Frame:
    """One program's rows, and its part of their classes. All offsets have 64 bits."""

    def __init__(self, source: Source, variant: Variant, program: Value, part: Value) -> None:
        self.source, self.given = source, variant.job.given
        self.shape = shape = variant.shape
        self.arguments = {argument.slot: argument for argument in variant.arguments}
        self.lead = variant.lead
        self.height = shape.rows * shape.strips
        self.place = source.value(f"tl.arange(0, {self.height})[:, None]", INT32)
        self.strip = self.place % shape.strips

        self.classes = self.integer("classes")
        self.part = part.astype(INT64)
        self.first_class = self.part * self.integer("part_classes")
        self.length = xp.minimum(self.classes - self.first_class, self.integer("part_classes"))

        *outer, rows = (self.integer(f"size{axis}") for axis in range(variant.axes))
        self._indices: list[Value] = []
        for size in [(rows + (shape.rows - 1)) // shape.rows, *reversed(outer)][:-1]:
            self._indices.insert(0, (program % size.astype(INT32)).astype(INT64))
            program = program // size.astype(INT32)
        self._indices.insert(0, program.astype(INT64))
        self.first_row: Value = self._indices[-1] * shape.rows
        if shape.rows > 1:
            own = self.place if shape.strips == 1 else self.place // shape.strips
            self._indices[-1] = self.first_row + own
        self.exists: Value = self._indices[-1] < rows

    def integer(self, name: str) -> Value:
        return self.source.value(f"tl.full((), {name}, tl.int64)", INT64)

    def number(self, slot: Slot) -> Value:
        dtype = TYPES[slot.operand.holds]
        return self.source.value(f"tl.full((), {slot.name}, tl.{dtype})", dtype)

    def offset(self, slot: Slot) -> Value:
        """Of each row's start in an array, in elements."""
        *outer, row = self._indices
        last = len(outer)
        offset: Value = row
        if not self.arguments[slot].adjacent_rows:
            offset = row * self.integer(f"{slot.name}_step{last}")
        for axis, index in enumerate(outer):
            offset = offset + index * self.integer(f"{slot.name}_step{axis}")
        return offset

    def along(self, slot: Slot, classes: Value) -> Value:
        """The distance in an array that a number of classes makes."""
        if self.arguments[slot].adjacent_classes:
            return classes
        distance: Value = classes * self.integer(f"{slot.name}_step{len(self._indices)}")
        return distance

    def address(self, slot: Slot, start: Value, position: Value | None = None) -> Value:
        row = self.source.value(f"{slot.name} + {{}}", INT64, start)
        if position is None:
            return row
        return self.source.value("{} + {}", INT64, row, self.along(slot, position))

    def load(self, slot: Slot, address: Value, mask: Value, eviction: str = "") -> Value:
        """An array's values in the type in which formulas see them, and `masked` outside `mask`."""
        dtype, other = TYPES[slot.operand.holds], slot.operand.masked
        filler = f'float("{other}")' if other else "0"
        text = f'tl.load({{}}, {{}}, {filler}, eviction_policy="{eviction}").to(tl.{dtype})'
        return self.source.value(text, dtype, address, mask)

    def load_scalar(self, slot: Slot) -> Value:
        dtype = TYPES[slot.operand.holds]
        return self.source.value(f"tl.load({slot.name}).to(tl.{dtype})", dtype)

    def store(
        self, slot: Slot, address: Value, value: Value, mask: Value, eviction: str = ""
    ) -> None:
        stored = self.arguments[slot].stored
        converted = f"{{}}.to(tl.{BOOL if stored == 'bool' else stored})"
        text = f'tl.store({{}}, {converted}, {{}}, eviction_policy="{eviction}")'
        self.source.do(text, address, value, mask)

    def column(self, value: Value | float, dtype: str) -> Value:
        """`value` for each strip, as loops need what they carry to keep its shape."""
        value = value if isinstance(value, Value) else self.source.constant(value, dtype)
        text = f"tl.broadcast_to({{}}, ({self.height}, 1))"
        return self.source.value(text, dtype, value.astype(dtype), per_class=False)
