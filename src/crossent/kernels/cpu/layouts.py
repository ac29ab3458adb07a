"""Ways to lay rows over vector lanes."""

import math
from collections.abc import Callable

from crossent.core.tile import Point
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.tile import GROUP, Frame, UnrolledBlock, VectorTile
from crossent.kernels.cpu.variant import MOST_MEDIUM_CLASSES, MOST_NARROW_CLASSES
from crossent.kernels.cpu.vectors import CACHE_LINE, Value, each, prefetch, stack_space

_PAGE = 4096
_BLOCK_CLASSES = 2048


class WideTile(VectorTile):
    """One row of adjacent classes; a vector holds a run of them.

    A block fits the first-level cache, so its maximum and its sums cost one read of memory.
    """

    rows_in_lanes = False
    block_classes: int | None = _BLOCK_CLASSES

    def address(self, name: str, position: Value) -> Value:
        return self.matrices[name].address + position * self.matrices[name].storage.itemsize

    def read(self, name: str, position: Value, left: Value | None) -> Value:
        return self.matrices[name].storage.read(self.address(name, position), left)

    def write(self, value: Value, position: Value, left: Value | None) -> None:
        self.matrices["out"].storage.write(self.address("out", position), value, left)

    def fetch_ahead(self, name: str, position: Value) -> None:
        # Over a block ahead, so that the next block has arrived when its maximum is taken.
        ahead = self.address(name, position + _BLOCK_CLASSES * 3 // 2)
        prefetch(ahead, GROUP * self.step * self.matrices[name].storage.itemsize)


class MediumTile(WideTile):
    """A row that is a single block."""

    block_classes = None
    most_classes = MOST_MEDIUM_CLASSES


class ColumnTile(VectorTile):
    """Adjacent rows, as in a channels-first image; a vector holds one class of several."""

    block_classes = 64

    def read(self, name: str, position: Value, left: Value | None) -> Value:
        return self.matrices[name].storage.read(self.locate(name, position, 0), self.frame.rows)

    def write(self, value: Value, position: Value, left: Value | None) -> None:
        self.matrices["out"].storage.write(self.locate("out", position, 0), value, self.frame.rows)

    def fetch_ahead(self, name: str, position: Value) -> None:
        for k in range(GROUP):
            prefetch(self.locate(name, position + k, 0) + 2 * CACHE_LINE, CACHE_LINE)


class _TransposedTile(VectorTile):
    """Short rows, transposed in squares so that a vector holds one class of several.

    Nothing is reduced across lanes, and each row's logarithm is one lane of a vector's.
    """

    def read_square(self, name: str, position: Value) -> list[Value]:
        storage, left = self.matrices[name].storage, self.frame.classes - position
        addresses = [self.locate(name, position, lane) for lane in range(self.frame.lanes)]
        return xp.transpose([storage.read(at, left).astype(self.dtype) for at in addresses])

    def write_square(self, position: Value, columns: list[Value]) -> None:
        storage, left = self.matrices["out"].storage, self.frame.classes - position
        # Backwards, so that the last row's own lane is written after those that repeat it.
        for lane, row in reversed([*enumerate(xp.transpose(columns))]):
            storage.write(self.locate("out", position, lane), row, left)

    def fetch_classes(self, name: str, position: Value, count: int) -> None:
        """Fetch as much of a later tile as `count` classes are of this one."""
        matrix = self.matrices[name]
        class_bytes = self.frame.lanes * matrix.storage.itemsize
        later = matrix.address + xp.maximum(matrix.row_stride * self.frame.lanes, _PAGE)
        prefetch(later + position * class_bytes, count * class_bytes)


class NarrowTile(_TransposedTile):
    """The transposed classes lie on the stack."""

    most_classes = MOST_NARROW_CLASSES

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.plain = self.matrices[self.full_inputs[0]].storage._replace(stored=frame.dtype.name)
        self.vector_bytes = frame.lanes * frame.dtype.itemsize
        self.staged = {
            name: stack_space(frame.classes.builder, MOST_NARROW_CLASSES * self.vector_bytes)
            for name in (*self.full_inputs, "out")
        }

        def stage(position: Value) -> None:
            for name in self.full_inputs:
                for k, column in enumerate(self.read_square(name, position)):
                    self.plain.write(self.staged[name] + (position + k) * self.vector_bytes, column)

        each(self.whole.start, frame.classes, frame.lanes, stage)

    def read(self, name: str, position: Value, left: Value | None = None) -> Value:
        return self.plain.read(self.staged[name] + position * self.vector_bytes)

    def write(self, value: Value, position: Value, left: Value | None) -> None:
        self.plain.write(self.staged["out"] + position * self.vector_bytes, value)

    def fill(self, formula: Callable[[Point], Value]) -> None:
        def unstage(position: Value) -> None:
            columns = [self.read("out", position + k) for k in range(self.frame.lanes)]
            self.write_square(position, columns)

        super().fill(formula)
        each(self.whole.start, self.frame.classes, self.frame.lanes, unstage)

    def fetch_ahead(self, name: str, position: Value) -> None:
        self.fetch_classes(name, position, GROUP)


class FewTile(_TransposedTile):
    """The class count is compiled in: there are no loops, and the classes stay in registers."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.count = frame.classes.literal
        self.whole = UnrolledBlock(self, self.whole.start, self.whole.stop)
        self.squares = [frame.classes.constant(k) for k in range(0, self.count, frame.lanes)]
        self.columns = {
            name: [column for start in self.squares for column in self.read_square(name, start)]
            for name in self.full_inputs
        }

    def read(self, name: str, position: Value, left: Value | None) -> Value:
        return self.columns[name][position.literal]

    def write(self, value: Value, position: Value, left: Value | None) -> None:
        self.columns.setdefault("out", []).append(value.broadcast(self.frame.lanes))

    def pick(self, name: str, index: Value) -> Value:
        found = self.columns[name][0].constant(-math.inf)
        for position in range(self.count):
            found = xp.where(index == position, self.columns[name][position], found)
        return found

    def fill(self, formula: Callable[[Point], Value]) -> None:
        super().fill(formula)
        padded = self.columns["out"] + self.columns["out"][-1:] * self.frame.lanes
        for start in self.squares:
            self.write_square(start, padded[start.literal :][: self.frame.lanes])

    def fetch_ahead(self, name: str, position: Value) -> None:
        self.fetch_classes(name, position, self.count)


LAYOUTS: dict[str, type[VectorTile]] = {
    "few": FewTile,
    "narrow": NarrowTile,
    "medium": MediumTile,
    "wide": WideTile,
    "column": ColumnTile,
}
