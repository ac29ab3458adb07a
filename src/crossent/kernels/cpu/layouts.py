"""Ways to lay rows over vector lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crossent.formulas.operands import Kind, Operand
from crossent.formulas.tile import Point, Summary
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.tile import GROUP, Frame, Span, Sweep, UnrolledSpan, VectorTile
from crossent.kernels.cpu.variant import MOST_MEDIUM_CLASSES, MOST_NARROW_CLASSES
from crossent.kernels.cpu.vectors import (
    CACHE_LINE,
    Value,
    each,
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

    def read(self, operand: Operand, position: Value, left: Value | None) -> Value:
        return self.matrices[operand].storage.read(self.address(operand, position), left)

    def write(self, result: Operand, value: Value, position: Value, left: Value | None) -> None:
        self.matrices[result].storage.write(self.address(result, position), value, left)

    def fetch_ahead(self, operand: Operand, position: Value) -> None:
        # Over a block ahead, so that the next block has arrived when its maximum is taken.
        ahead = self.address(operand, position + _BLOCK_CLASSES * 3 // 2)
        prefetch(ahead, GROUP * self.step * self.matrices[operand].storage.itemsize)


class MediumTile(WideTile):
    """A row that is a single block."""

    block_classes = None
    most_classes = MOST_MEDIUM_CLASSES


class LongTile(WideTile):
    """A long row as a single block, whose exponentials are kept in its thread's own memory.

    That pays where an exponential takes longer than a trip to the second-level cache.
    """

    block_classes = None

    def fetch_ahead(self, operand: Operand, position: Value) -> None:
        """While exponentials are taken, memory delivers the next row and this one's results."""
        if operand not in self.full_inputs or self.is_filling:
            return super().fetch_ahead(operand, position)
        ahead = {operand: self.matrices[operand].row_stride} | dict.fromkeys(self.frame.outputs, 0)
        for array, offset in ahead.items():
            size = GROUP * self.step * self.matrices[array].storage.itemsize
            prefetch(self.address(array, position) + offset, size, level=2)


class Share(NamedTuple):
    """One part of a row that threads share, in one round of their work."""

    part: Value
    parts: Value
    round: int
    """Round n makes sweep n. The last has all the statistics, and writes the results."""
    notes: Value
    """The address of what the row's first part has found. The other parts' notes follow."""
    layouts: list[dict[Any, Value]]
    """What each sweep has noted, to be filled in as the rounds are recorded."""


NOTE_BYTES = 192


class SharedTile(WideTile):
    """A part of a long row. Each sweep's parts are merged in order, by every thread alike."""

    def __init__(self, frame: Frame, share: Share) -> None:
        super().__init__(frame)
        self.share, self.sweep, self.notes_used = share, 0, 0
        grain = GROUP * frame.lanes
        length = frame.classes // (share.parts * grain) * grain
        start = share.part * length
        stop = xp.where(share.part + 1 == share.parts, frame.classes, start + length)
        self.whole = Span(self, start, stop)

    def fold(self, summarise: Callable[[Any], Summary], merge: Callable[..., Summary]) -> Summary:
        share, sweep = self.share, self.sweep
        self.sweep += 1
        if sweep == share.round:
            found = super().fold(summarise, merge)
            share.layouts.append(found)
        offsets = {statistic: self._next_note() for statistic in share.layouts[sweep]}
        if sweep == share.round:
            for statistic, offset in offsets.items():
                store(self._note(share.part, offset), found[statistic])
            return found

        def noted(part: Value) -> Summary:
            types = share.layouts[sweep]
            return {s: load(self._note(part, at), types[s].dtype) for s, at in offsets.items()}

        return reduce_over(share.parts.constant(0), share.parts, 1, noted, merge)

    def pick(self, operand: Operand, index: Value) -> Value:
        if operand.kind is not Kind.FULL:
            return super().pick(operand, index)
        # By the last round, another thread may have overwritten it.
        address = self._note(self.share.part, self._next_note())
        if self.share.round == 0:
            store(address, super().pick(operand, index))
        return load(address, self.dtype)

    def _next_note(self) -> int:
        self.notes_used += 8
        assert self.notes_used <= NOTE_BYTES
        return self.notes_used - 8

    def _note(self, part: Value, offset: int) -> Value:
        address: Value = self.share.notes + part * NOTE_BYTES + offset
        return address


class ColumnTile(VectorTile):
    """Adjacent rows, as in a channels-first image; a vector holds one class of several."""

    block_classes = 64

    def read(self, operand: Operand, position: Value, left: Value | None) -> Value:
        storage = self.matrices[operand].storage
        return storage.read(self.locate(operand, position, 0), self.frame.rows)

    def write(self, result: Operand, value: Value, position: Value, left: Value | None) -> None:
        storage = self.matrices[result].storage
        storage.write(self.locate(result, position, 0), value, self.frame.rows)

    def fetch_ahead(self, operand: Operand, position: Value) -> None:
        for k in range(GROUP):
            prefetch(self.locate(operand, position + k, 0) + 2 * CACHE_LINE, CACHE_LINE)


class _TransposedTile(VectorTile):
    """Short rows, transposed in squares so that a vector holds one class of several.

    Nothing is reduced across lanes, and each row's logarithm is one lane of a vector's.
    """

    def read_square(self, operand: Operand, position: Value) -> list[Value]:
        storage, left = self.matrices[operand].storage, self.classes - position
        addresses = [self.locate(operand, position, lane) for lane in range(self.frame.lanes)]
        return xp.transpose([storage.read(at, left).astype(self.dtype) for at in addresses])

    def write_square(self, result: Operand, position: Value, columns: list[Value]) -> None:
        storage, left = self.matrices[result].storage, self.classes - position
        # Backwards, so that the last row's own lane is written after those that repeat it.
        for lane, row in reversed([*enumerate(xp.transpose(columns))]):
            storage.write(self.locate(result, position, lane), row, left)

    def fetch_classes(self, operand: Operand, position: Value, count: int) -> None:
        """Fetch as much of a later tile as `count` classes are of this one."""
        matrix = self.matrices[operand]
        class_bytes = self.frame.lanes * matrix.storage.itemsize
        later = matrix.address + xp.maximum(matrix.row_stride * self.frame.lanes, _PAGE)
        prefetch(later + position * class_bytes, count * class_bytes)


class NarrowTile(_TransposedTile):
    """The transposed classes lie on the stack."""

    most_classes = MOST_NARROW_CLASSES

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.plain = next(iter(self.matrices.values())).storage._replace(stored=frame.dtype.name)
        self.vector_bytes = frame.lanes * frame.dtype.itemsize
        self.staged = {
            operand: stack_space(frame.classes.builder, MOST_NARROW_CLASSES * self.vector_bytes)
            for operand in (*self.full_inputs, *frame.outputs)
        }

        def stage(position: Value) -> None:
            for operand in self.full_inputs:
                for k, column in enumerate(self.read_square(operand, position)):
                    self.write(operand, column, position + k)

        each(self.whole.start, frame.classes, frame.lanes, stage)

    def read(self, operand: Operand, position: Value, left: Value | None = None) -> Value:
        return self.plain.read(self.staged[operand] + position * self.vector_bytes)

    def write(
        self, result: Operand, value: Value, position: Value, left: Value | None = None
    ) -> None:
        self.plain.write(self.staged[result] + position * self.vector_bytes, value)

    def fill(self, formula: Callable[[Point], Summary], sweep: Sweep | None = None) -> None:
        def unstage(position: Value) -> None:
            for result in self.frame.outputs:
                columns = [self.read(result, position + k) for k in range(self.frame.lanes)]
                self.write_square(result, position, columns)

        super().fill(formula, sweep)
        each(self.whole.start, self.classes, self.frame.lanes, unstage)

    def fetch_ahead(self, operand: Operand, position: Value) -> None:
        self.fetch_classes(operand, position, GROUP)


class FewTile(_TransposedTile):
    """The class count is compiled in: there are no loops, and the classes stay in registers."""

    whole: UnrolledSpan

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.count = frame.classes.literal
        self.whole = UnrolledSpan(self, self.whole.start, self.whole.stop)
        self.squares = [frame.classes.constant(k) for k in range(0, self.count, frame.lanes)]
        self.columns = {
            operand: [
                column for start in self.squares for column in self.read_square(operand, start)
            ]
            for operand in self.full_inputs
        }

    def read(self, operand: Operand, position: Value, left: Value | None) -> Value:
        return self.columns[operand][position.literal]

    def write(self, result: Operand, value: Value, position: Value, left: Value | None) -> None:
        column = value.astype(self.dtype).broadcast(self.frame.lanes)
        self.columns.setdefault(result, []).append(column)

    def pick(self, operand: Operand, index: Value) -> Value:
        found, index = self.ones().constant(operand.masked), self.class_index(index)
        for position in range(self.count):
            found = xp.where(index == position, self.whole.point(position)[operand], found)
        return found

    def fill(self, formula: Callable[[Point], Summary], sweep: Sweep | None = None) -> None:
        super().fill(formula, sweep)
        for result in self.frame.outputs:
            padded = self.columns[result] + self.columns[result][-1:] * self.frame.lanes
            for start in self.squares:
                self.write_square(result, start, padded[start.literal :][: self.frame.lanes])

    def fetch_ahead(self, operand: Operand, position: Value) -> None:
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
