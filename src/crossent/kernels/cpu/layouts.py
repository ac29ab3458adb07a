"""The layouts: ways to lay rows and classes over a vector's lanes, one for each kind of shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crossent.formulas.operands import Kind, Operand
from crossent.formulas.tile import Point, Summary
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.tile import (
    GROUP,
    ClassRange,
    Sweep,
    TileFrame,
    UnrolledRange,
    VectorTile,
)
from crossent.kernels.cpu.variant import MAX_MEDIUM_CLASSES, MAX_NARROW_CLASSES
from crossent.kernels.cpu.vectors import (
    CACHE_LINE,
    Value,
    for_range,
    load,
    prefetch,
    reduce_over,
    stack_space,
    store,
)

_PAGE = 4096
_BLOCK_CLASSES = 2048


class WideTile(VectorTile):
    """One row of adjacent classes; a vector holds a run of them.

    A block fits the first-level cache, so its maximum and its sums cost one read of memory.
    """

    rows_in_lanes = False
    block_classes: int | None = _BLOCK_CLASSES

    def address(self, operand: Operand, position: Value) -> Value:
        matrix = self.matrices[operand]
        address: Value = matrix.address + position * matrix.storage.itemsize
        return address

    def read(self, operand: Operand, position: Value, remaining: Value | None) -> Value:
        return self.matrices[operand].storage.read(self.address(operand, position), remaining)

    def write(
        self, result: Operand, value: Value, position: Value, remaining: Value | None
    ) -> None:
        self.matrices[result].storage.write(self.address(result, position), value, remaining)

    def prefetch_ahead(self, operand: Operand, position: Value) -> None:
        # Over a block ahead, so that the next block has arrived when its maximum is taken.
        ahead = self.address(operand, position + _BLOCK_CLASSES * 3 // 2)
        prefetch(ahead, GROUP * self.step * self.matrices[operand].storage.itemsize)


class MediumTile(WideTile):
    """A row that is a single block."""

    block_classes = None
    max_classes = MAX_MEDIUM_CLASSES


class LongTile(WideTile):
    """A long row as a single block, whose exponentials are kept in its thread's own memory.

    That pays where an exponential takes longer than a trip to the second-level cache.
    """

    block_classes = None

    def prefetch_ahead(self, operand: Operand, position: Value) -> None:
        """While exponentials are taken, memory delivers the next row and this one's results."""
        if operand not in self.full_inputs or self.is_writing:
            return super().prefetch_ahead(operand, position)
        ahead = {operand: self.matrices[operand].row_stride} | dict.fromkeys(self.frame.outputs, 0)
        for array, offset in ahead.items():
            size = GROUP * self.step * self.matrices[array].storage.itemsize
            prefetch(self.address(array, position) + offset, size, level=2)


class RowPart(NamedTuple):
    """One part of a row that threads share, in one round of their work."""

    part: Value
    parts: Value
    round: int
    """Round n makes sweep n. The last has all the statistics, and writes the results."""
    partials: Value
    """The address of the statistics of the row's first part. Those of the other parts follow."""
    partial_types: list[dict[Any, Value]]
    """The statistics that each sweep stores, for their types.

    It grows as the rounds are recorded.
    """


PARTIAL_BYTES = 192
"""The room for the statistics of one part."""


class SharedTile(WideTile):
    """A part of a long row. Each sweep's parts are merged in order, by every thread alike."""

    def __init__(self, frame: TileFrame, row_part: RowPart) -> None:
        super().__init__(frame)
        self.row_part, self.sweep, self.partial_bytes_used = row_part, 0, 0
        grain = GROUP * frame.lanes
        length = frame.classes // (row_part.parts * grain) * grain
        start = row_part.part * length
        stop = xp.where(row_part.part + 1 == row_part.parts, frame.classes, start + length)
        self.whole = ClassRange(self, start, stop)

    def fold(self, summarise: Callable[[Any], Summary], merge: Callable[..., Summary]) -> Summary:
        """Gather this round's sweep and store it; or merge what an earlier round has stored."""
        row_part, sweep = self.row_part, self.sweep
        self.sweep += 1
        if sweep == row_part.round:
            found = super().fold(summarise, merge)
            row_part.partial_types.append(found)
        offsets = {statistic: self._next_partial() for statistic in row_part.partial_types[sweep]}
        if sweep == row_part.round:
            for statistic, offset in offsets.items():
                store(self._partial_address(row_part.part, offset), found[statistic])
            return found

        def partial_of(part: Value) -> Summary:
            types = row_part.partial_types[sweep]
            return {
                s: load(self._partial_address(part, at), types[s].dtype)
                for s, at in offsets.items()
            }

        return reduce_over(row_part.parts.constant(0), row_part.parts, 1, partial_of, merge)

    def pick(self, operand: Operand, index: Value) -> Value:
        if operand.kind is not Kind.FULL:
            return super().pick(operand, index)
        # It is read in the first round, as by the last another thread may have written over it.
        address = self._partial_address(self.row_part.part, self._next_partial())
        if self.row_part.round == 0:
            store(address, super().pick(operand, index))
        return load(address, self.dtype)

    def _next_partial(self) -> int:
        self.partial_bytes_used += 8
        assert self.partial_bytes_used <= PARTIAL_BYTES
        return self.partial_bytes_used - 8

    def _partial_address(self, part: Value, offset: int) -> Value:
        address: Value = self.row_part.partials + part * PARTIAL_BYTES + offset
        return address


class ColumnTile(VectorTile):
    """Adjacent rows, as in a channels-first image; a vector holds one class of several."""

    block_classes = 64

    def read(self, operand: Operand, position: Value, remaining: Value | None) -> Value:
        storage = self.matrices[operand].storage
        return storage.read(self.locate(operand, position, 0), self.frame.rows)

    def write(
        self, result: Operand, value: Value, position: Value, remaining: Value | None
    ) -> None:
        storage = self.matrices[result].storage
        storage.write(self.locate(result, position, 0), value, self.frame.rows)

    def prefetch_ahead(self, operand: Operand, position: Value) -> None:
        for k in range(GROUP):
            prefetch(self.locate(operand, position + k, 0) + 2 * CACHE_LINE, CACHE_LINE)


class _TransposedTile(VectorTile):
    """Short rows, transposed in squares so that a vector holds one class of several.

    Nothing is reduced across lanes, and each row's logarithm is one lane of a vector's.
    """

    def read_square(self, operand: Operand, position: Value) -> list[Value]:
        """Read `lanes` classes of `lanes` rows, and give a vector for each class."""
        storage = self.matrices[operand].storage
        remaining = self.classes - position
        addresses = [self.locate(operand, position, lane) for lane in range(self.frame.lanes)]
        return xp.transpose([storage.read(at, remaining).astype(self.dtype) for at in addresses])

    def write_square(self, result: Operand, position: Value, columns: list[Value]) -> None:
        storage = self.matrices[result].storage
        remaining = self.classes - position
        # Backwards, so that the last row's own lane is written after those that repeat it.
        for lane, row in reversed([*enumerate(xp.transpose(columns))]):
            storage.write(self.locate(result, position, lane), row, remaining)

    def fetch_classes(self, operand: Operand, position: Value, count: int) -> None:
        """Fetch as much of a later tile as `count` classes are of this one."""
        matrix = self.matrices[operand]
        class_bytes = self.frame.lanes * matrix.storage.itemsize
        later = matrix.address + xp.maximum(matrix.row_stride * self.frame.lanes, _PAGE)
        prefetch(later + position * class_bytes, count * class_bytes)


class NarrowTile(_TransposedTile):
    """Rows of up to 256 classes, which are transposed onto the stack first and back at the end."""

    max_classes = MAX_NARROW_CLASSES

    def __init__(self, frame: TileFrame) -> None:
        super().__init__(frame)
        self.plain = next(iter(self.matrices.values())).storage._replace(stored=frame.dtype.name)
        self.vector_bytes = frame.lanes * frame.dtype.itemsize
        self.staged = {
            operand: stack_space(frame.classes.builder, MAX_NARROW_CLASSES * self.vector_bytes)
            for operand in (*self.full_inputs, *frame.outputs)
        }

        def stage(position: Value) -> None:
            for operand in self.full_inputs:
                for k, column in enumerate(self.read_square(operand, position)):
                    self.write(operand, column, position + k)

        for_range(self.whole.start, frame.classes, frame.lanes, stage)

    def read(self, operand: Operand, position: Value, remaining: Value | None = None) -> Value:
        return self.plain.read(self.staged[operand] + position * self.vector_bytes)

    def write(
        self, result: Operand, value: Value, position: Value, remaining: Value | None = None
    ) -> None:
        self.plain.write(self.staged[result] + position * self.vector_bytes, value)

    def write_per_class(
        self, formula: Callable[[Point], Summary], sweep: Sweep | None = None
    ) -> None:
        def unstage(position: Value) -> None:
            for result in self.frame.outputs:
                columns = [self.read(result, position + k) for k in range(self.frame.lanes)]
                self.write_square(result, position, columns)

        super().write_per_class(formula, sweep)
        for_range(self.whole.start, self.classes, self.frame.lanes, unstage)

    def prefetch_ahead(self, operand: Operand, position: Value) -> None:
        self.fetch_classes(operand, position, GROUP)


class FewTile(_TransposedTile):
    """The class count is compiled in: there are no loops, and the classes stay in registers."""

    whole: UnrolledRange

    def __init__(self, frame: TileFrame) -> None:
        super().__init__(frame)
        self.count = frame.classes.literal
        self.whole = UnrolledRange(self, self.whole.start, self.whole.stop)
        self.squares = [frame.classes.constant(k) for k in range(0, self.count, frame.lanes)]
        self.columns = {
            operand: [
                column for start in self.squares for column in self.read_square(operand, start)
            ]
            for operand in self.full_inputs
        }

    def read(self, operand: Operand, position: Value, remaining: Value | None) -> Value:
        return self.columns[operand][position.literal]

    def write(
        self, result: Operand, value: Value, position: Value, remaining: Value | None
    ) -> None:
        column = value.astype(self.dtype).broadcast(self.frame.lanes)
        self.columns.setdefault(result, []).append(column)

    def pick(self, operand: Operand, index: Value) -> Value:
        found = self.ones().constant(operand.masked)
        index = self.class_index(index)
        for position in range(self.count):
            found = xp.where(index == position, self.whole.point(position)[operand], found)
        return found

    def write_per_class(
        self, formula: Callable[[Point], Summary], sweep: Sweep | None = None
    ) -> None:
        super().write_per_class(formula, sweep)
        for result in self.frame.outputs:
            padded = self.columns[result] + self.columns[result][-1:] * self.frame.lanes
            for start in self.squares:
                self.write_square(result, start, padded[start.literal :][: self.frame.lanes])

    def prefetch_ahead(self, operand: Operand, position: Value) -> None:
        self.fetch_classes(operand, position, self.count)


LAYOUTS: dict[str, type[VectorTile]] = {
    "rows": VectorTile,
    "few": FewTile,
    "narrow": NarrowTile,
    "medium": MediumTile,
    "wide": WideTile,
    "long": LongTile,
    "shared": SharedTile,
    "column": ColumnTile,
}
