"""Where in a kernel's arrays one of its programs works, and the loads and stores there."""

from crossent.kernels.gpu import functions as xp
from crossent.kernels.gpu.source import BOOL, INT32, INT64, Expression, Source
from crossent.kernels.gpu.variant import TYPES, GpuVariant, Slot


class Frame:
    """One program's rows, and its part of their classes. All offsets have 64 bits."""

    def __init__(
        self, source: Source, variant: GpuVariant, program: Expression, part: Expression
    ) -> None:
        self.source, self.given = source, variant.job.given
        self.shape = shape = variant.shape
        self.arguments = {argument.slot: argument for argument in variant.arguments}
        self.primary = variant.primary
        self.height = shape.rows * shape.strips
        self.place = source.value(f"tl.arange(0, {self.height})[:, None]", INT32)
        """Which strip of the program's block each line of a tensor is: a column of 0, 1, ..."""
        self.strip = self.place % shape.strips

        self.classes = self.integer("classes")
        self.part = part.astype(INT64)
        self.first_class = self.part * self.integer("part_classes")
        self.length = xp.minimum(self.classes - self.first_class, self.integer("part_classes"))

        *outer, rows = (self.integer(f"size{axis}") for axis in range(variant.axes))
        self._indices: list[Expression] = []
        for size in [(rows + (shape.rows - 1)) // shape.rows, *reversed(outer)][:-1]:
            self._indices.insert(0, (program % size.astype(INT32)).astype(INT64))
            program = program // size.astype(INT32)
        self._indices.insert(0, program.astype(INT64))
        self.first_row: Expression = self._indices[-1] * shape.rows
        if shape.rows > 1:
            own = self.place if shape.strips == 1 else self.place // shape.strips
            self._indices[-1] = self.first_row + own
        self.exists: Expression = self._indices[-1] < rows
        """False for the rows of the last block that lie past the end."""

    def integer(self, name: str) -> Expression:
        return self.source.value(f"tl.full((), {name}, tl.int64)", INT64)

    def number(self, slot: Slot) -> Expression:
        dtype = TYPES[slot.operand.value_type]
        return self.source.value(f"tl.full((), {slot.name}, tl.{dtype})", dtype)

    def offset(self, slot: Slot) -> Expression:
        """The offset of each row's start in an array, in elements."""
        *outer, row = self._indices
        last = len(outer)
        offset: Expression = row
        if not self.arguments[slot].adjacent_rows:
            offset = row * self.integer(f"{slot.name}_stride{last}")
        for axis, index in enumerate(outer):
            offset = offset + index * self.integer(f"{slot.name}_stride{axis}")
        return offset

    def along(self, slot: Slot, classes: Expression) -> Expression:
        """The distance in an array that a number of classes makes."""
        if self.arguments[slot].adjacent_classes:
            return classes
        distance: Expression = classes * self.integer(f"{slot.name}_stride{len(self._indices)}")
        return distance

    def address(
        self, slot: Slot, start: Expression, position: Expression | None = None
    ) -> Expression:
        row = self.source.value(f"{slot.name} + {{}}", INT64, start)
        if position is None:
            return row
        return self.source.value("{} + {}", INT64, row, self.along(slot, position))

    def load(
        self, slot: Slot, address: Expression, mask: Expression, eviction: str = ""
    ) -> Expression:
        """Load values in the type in which formulas see them, with `masked` outside `mask`."""
        dtype, other = TYPES[slot.operand.value_type], slot.operand.masked
        filler = f'float("{other}")' if other else "0"
        text = f'tl.load({{}}, {{}}, {filler}, eviction_policy="{eviction}").to(tl.{dtype})'
        return self.source.value(text, dtype, address, mask)

    def load_scalar(self, slot: Slot) -> Expression:
        dtype = TYPES[slot.operand.value_type]
        return self.source.value(f"tl.load({slot.name}).to(tl.{dtype})", dtype)

    def store(
        self,
        slot: Slot,
        address: Expression,
        value: Expression,
        mask: Expression,
        eviction: str = "",
    ) -> None:
        stored = self.arguments[slot].stored
        converted = f"{{}}.to(tl.{BOOL if stored == 'bool' else stored})"
        text = f'tl.store({{}}, {converted}, {{}}, eviction_policy="{eviction}")'
        self.source.do(text, address, value, mask)

    def column(self, value: Expression | float, dtype: str) -> Expression:
        """Broadcast `value` to each strip, as what a loop carries must keep its shape."""
        value = value if isinstance(value, Expression) else self.source.constant(value, dtype)
        text = f"tl.broadcast_to({{}}, ({self.height}, 1))"
        return self.source.value(text, dtype, value.astype(dtype), per_class=False)
