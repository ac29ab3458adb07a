"""Three ways to lay rows over vector lanes. Each is a `core.tile.Tile`."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from crossent.core.tile import Named, Namespace, Point
from crossent.kernels.cpu import MOST_NARROW_CLASSES
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.storage import Storage, first_lanes
from crossent.kernels.cpu.vectors import (
    BOOL,
    FLOAT64,
    DType,
    State,
    Value,
    each,
    loop,
    prefetch,
    reduce_over,
    stack_space,
)

_GROUP = 4  # Vectors a turn of a loop. They are added pairwise before they join a float64 sum.
_CACHE_LINE = 64


class Matrix(NamedTuple):
    """A full array from the tile's first row on, or the class weights. Strides count bytes."""

    storage: Storage
    address: Value
    row_stride: Value
    class_stride: Value


class Frame(NamedTuple):
    """What a tile is cut from."""

    names: list[str]
    given: Named
    matrices: dict[str, Matrix]
    rows: Value
    """How many rows are left, the tile's own included."""
    classes: Value
    dtype: DType
    index_type: DType
    lanes: int


class VectorTile(ABC):
    """Loops over classes. A subclass says what the lanes of a vector hold."""

    xp: Namespace = xp
    wide = FLOAT64
    lift = 2.0**xp.LIFT_BITS
    rows_in_lanes = True
    block_classes: int | None = None

    def __init__(self, frame: Frame) -> None:
        self.frame, self.matrices = frame, frame.matrices
        self.names, self.given, self.dtype = frame.names, frame.given, frame.dtype
        self.step = 1 if self.rows_in_lanes else frame.lanes
        self.inputs = {name: m for name, m in frame.matrices.items() if name != "out"}
        self.whole = _Block(self, frame.classes.constant(0), frame.classes)

    @abstractmethod
    def read(self, name: str, position: Value, count: Value | None) -> Value:
        """A full input at class `position`. `count` is given where fewer classes may be left."""

    @abstractmethod
    def write(self, value: Value, position: Value, count: Value | None) -> None: ...

    @abstractmethod
    def fetch_ahead(self, position: Value, *, filling: bool) -> None:
        """Keep memory busy while a group of vectors is computed."""

    def fold(self, summarise: Callable[[Any], Named], merge: Callable[..., Named]) -> Named:
        size, classes = self.block_classes, self.frame.classes
        if size is None:
            return summarise(self.whole)

        def block_at(start: Value) -> Named:
            return summarise(_Block(self, start, xp.minimum(start + size, classes)))

        return reduce_over(classes, size, block_at, merge)

    def pick(self, name: str, index: Value) -> Value:
        def at_index(at: Point) -> Value:
            return xp.where(at["index"] == index, at[name], -math.inf)

        return self.whole.reduce(at_index, lambda a, b: xp.where(b == -math.inf, a, b), -math.inf)

    def exp(self, values: Value, top: Value, scale: Value | None) -> Value:
        return xp.lifted_exp(values, top, scale)

    def tally(self, chosen: Value, ones: Value) -> Value:
        return chosen

    def fill(self, formula: Callable[[Point], Value]) -> None:
        def visit(points: list[_Point], state: State) -> State:
            if len(points) == _GROUP:
                self.fetch_ahead(points[0].position, filling=True)
            # Compute before writing: the output may be an input.
            for at, value in [(at, formula(at)) for at in points]:
                self.write(value, at.position, at.left)
            return state

        self.whole.scan({}, visit)


class _Point(NamedTuple):
    tile: VectorTile
    position: Value
    left: Value | None
    """How many classes are left, where that may be under a vector."""

    def __getitem__(self, name: Any) -> Any:
        tile, frame = self.tile, self.tile.frame
        if name == "index":
            index = self.position.astype(frame.index_type)
            return index if tile.rows_in_lanes else index + index.constant([*range(frame.lanes)])
        if name == "class_weights" and tile.rows_in_lanes:
            weights = frame.matrices[name]
            address = weights.address + self.position * weights.storage.itemsize
            return weights.storage._replace(lanes=1).read(address).astype(tile.dtype)
        return tile.read(name, self.position, self.left).astype(tile.dtype)

    def or_else(self, value: Value, neutral: float) -> Value:
        """`value`, with `neutral` in the lanes past the end of the row."""
        if self.left is None:
            return value
        return xp.where(first_lanes(self.left, self.tile.frame.lanes), value, neutral)


class _Block(NamedTuple):
    tile: VectorTile
    start: Value
    stop: Value

    def scan(self, state: State, visit: Callable[[list[_Point], State], State]) -> State:
        """Visit groups of whole vectors, then the rest one by one."""
        tile, step = self.tile, self.tile.step
        split = self.stop - ((self.stop - self.start) & (_GROUP * step - 1))

        def group(position: Value, state: State) -> State:
            return visit([_Point(tile, position + k * step, None) for k in range(_GROUP)], state)

        def single(position: Value, state: State) -> State:
            count = None if tile.rows_in_lanes else self.stop - position
            return visit([_Point(tile, position, count)], state)

        state = loop(self.start, split, _GROUP * step, state, group)
        return loop(split, self.stop, step, state, single)

    def reduce(
        self, term: Callable[[Point], Value], combine: Callable[..., Value], neutral: float
    ) -> Value:
        def visit(points: list[_Point], state: State) -> State:
            group = _pairwise([at.or_else(term(at), neutral) for at in points], combine)
            return {"result": combine(group, state["result"])}

        like = term(self._sample())
        initial = {"result": like.constant([neutral] * like.lanes)}
        return self._per_row(self.scan(initial, visit)["result"], combine)

    def max(self, name: str) -> Value:
        return self.reduce(lambda at: at[name], xp.maximum, -math.inf)

    def first(self, test: Callable[[Point], Value]) -> Value:
        never = 2 ** (8 * self.tile.frame.index_type.itemsize - 1) - 1
        return self.reduce(lambda at: xp.where(test(at), at["index"], never), xp.minimum, never)

    def sum(self, terms: Callable[[Point], Named]) -> Named:
        tile = self.tile

        def addends(at: _Point) -> State:
            return {
                name: at.or_else(
                    term.astype(tile.frame.index_type) if term.dtype == BOOL else term, 0
                )
                for name, term in terms(at).items()
            }

        def visit(points: list[_Point], sums: State) -> State:
            if len(points) == _GROUP:
                tile.fetch_ahead(points[0].position, filling=False)
            found = [addends(at) for at in points]
            return {
                name: total + _pairwise([f[name] for f in found], operator.add).astype(total.dtype)
                for name, total in sums.items()
            }

        zeros = {
            name: term.constant([0] * term.lanes, tile.wide if term.dtype.kind == "f" else None)
            for name, term in addends(self._sample()).items()
        }
        sums = self.scan(zeros, visit)
        return {name: self._per_row(sums[name], operator.add).astype(tile.wide) for name in sums}

    def _sample(self) -> _Point:
        """A point from which to learn the types of some terms. The compiler drops its code."""
        return _Point(self.tile, self.start, None if self.tile.rows_in_lanes else self.start * 0)

    def _per_row(self, value: Value, combine: Callable[..., Value]) -> Value:
        return value if self.tile.rows_in_lanes else xp.across_lanes(value, combine)


def _pairwise(values: list[Value], combine: Callable[..., Value]) -> Value:
    while len(values) > 1:
        values = [combine(*pair) for pair in zip(values[::2], values[1::2], strict=True)]
    return values[0]


class WideTile(VectorTile):
    """One row of adjacent classes; a vector holds a run of them.

    A block fits the first-level cache, so its maximum and its sums cost one read of memory.
    """

    rows_in_lanes = False
    block_classes = 2048

    def _address(self, name: str, position: Value) -> Value:
        return self.matrices[name].address + position * self.matrices[name].storage.itemsize

    def read(self, name: str, position: Value, count: Value | None) -> Value:
        return self.matrices[name].storage.read(self._address(name, position), count)

    def write(self, value: Value, position: Value, count: Value | None) -> None:
        self.matrices["out"].storage.write(self._address("out", position), value, count)

    def pick(self, name: str, index: Value) -> Value:
        scalar = self.matrices[name].storage._replace(lanes=1)
        address = self._address(name, xp.maximum(index, 0).astype(self.frame.classes.dtype))
        return xp.where(index < 0, -math.inf, scalar.read(address).astype(self.dtype))

    def fetch_ahead(self, position: Value, *, filling: bool) -> None:
        for name, matrix in self.matrices.items():
            if name == "class_weights" or (name == "out") != filling:
                continue
            ahead = self._address(name, position + self.block_classes)
            for offset in range(0, _GROUP * self.step * matrix.storage.itemsize, _CACHE_LINE):
                prefetch(ahead + offset)


class ColumnTile(VectorTile):
    """Adjacent rows, as in a channels-first image; a vector holds one class of several."""

    block_classes = 64

    def _address(self, name: str, position: Value) -> Value:
        return self.matrices[name].address + position * self.matrices[name].class_stride

    def read(self, name: str, position: Value, count: Value | None) -> Value:
        return self.matrices[name].storage.read(self._address(name, position), self.frame.rows)

    def write(self, value: Value, position: Value, count: Value | None) -> None:
        self.matrices["out"].storage.write(self._address("out", position), value, self.frame.rows)

    def fetch_ahead(self, position: Value, *, filling: bool) -> None:
        for name in ["out"] if filling else self.inputs.keys() - {"class_weights"}:
            for k in range(_GROUP):
                prefetch(self._address(name, position + k) + 2 * _CACHE_LINE)


class NarrowTile(VectorTile):
    """Short rows, transposed onto the stack so that a vector holds one class of several.

    Nothing is reduced across lanes, and each row's logarithm is one lane of a vector's.
    """

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.vector_bytes = frame.lanes * frame.dtype.itemsize
        self.plain = next(iter(self.inputs.values())).storage._replace(stored=frame.dtype.name)
        self.staged = {
            name: stack_space(frame.classes.builder, MOST_NARROW_CLASSES * self.vector_bytes)
            for name in frame.matrices
            if name != "class_weights"
        }
        for name in self.staged:
            if name != "out":
                self._each_square(name, self._stage)

    def read(self, name: str, position: Value, count: Value | None = None) -> Value:
        return self.plain.read(self.staged[name] + position * self.vector_bytes)

    def write(self, value: Value, position: Value, count: Value | None) -> None:
        self.plain.write(self.staged["out"] + position * self.vector_bytes, value)

    def fill(self, formula: Callable[[Point], Value]) -> None:
        super().fill(formula)
        self._each_square("out", self._unstage)

    def fetch_ahead(self, position: Value, *, filling: bool) -> None:
        for name in ["out"] if filling else self.staged.keys() - {"out"}:
            matrix = self.matrices[name]
            class_bytes = self.frame.lanes * matrix.storage.itemsize
            ahead = xp.maximum(matrix.row_stride * self.frame.lanes, 4096)
            for offset in range(0, _GROUP * class_bytes, _CACHE_LINE):
                prefetch(matrix.address + ahead + position * class_bytes + offset)

    def _each_square(self, name: str, move: Callable[[str, Value, list[Value]], None]) -> None:
        """Call `move` with the first class of each square, and the addresses of its rows."""
        matrix, frame = self.matrices[name], self.frame

        def square(position: Value) -> None:
            # Lanes past the last row repeat its address.
            first = matrix.address + position * matrix.storage.itemsize
            rows = [xp.minimum(frame.rows - 1, lane) for lane in range(frame.lanes)]
            move(name, position, [first + row * matrix.row_stride for row in rows])

        each(self.whole.start, frame.classes, frame.lanes, square)

    def _stage(self, name: str, position: Value, addresses: list[Value]) -> None:
        storage, count = self.matrices[name].storage, self.frame.classes - position
        rows = [storage.read(address, count).astype(self.dtype) for address in addresses]
        for k, column in enumerate(xp.transpose(rows)):
            self.plain.write(self.staged[name] + (position + k) * self.vector_bytes, column)

    def _unstage(self, name: str, position: Value, addresses: list[Value]) -> None:
        storage, count = self.matrices[name].storage, self.frame.classes - position
        rows = xp.transpose([self.read(name, position + k) for k in range(self.frame.lanes)])
        # Backwards, so that the last row's own lane is written after those that repeat it.
        for address, row in reversed([*zip(addresses, rows, strict=True)]):
            storage.write(address, row, count)


TILES: dict[str, type[VectorTile]] = {"wide": WideTile, "narrow": NarrowTile, "column": ColumnTile}
