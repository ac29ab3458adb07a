"""A `core.tile.Tile` of symbolic vectors: its loops over classes, and its reductions."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from crossent.core.tile import FULL_INPUTS, Named, Namespace, Point
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.memo import ExpMemo
from crossent.kernels.cpu.storage import Storage, carrier, first_lanes
from crossent.kernels.cpu.vectors import (
    BOOL,
    FLOAT64,
    INT64,
    DType,
    State,
    Value,
    load,
    loop,
    reduce_over,
    stack_space,
    store,
)

GROUP = 4  # Vectors a turn of a loop. They are added pairwise before they join a float64 sum.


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
    rows_in_lanes = True
    block_classes: int | None = None
    most_classes: int | None = None
    """Where rows are one block of bounded size, their exponentials are kept for `fill`."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.matrices = frame, frame.matrices
        self.names, self.given, self.dtype = frame.names, frame.given, frame.dtype
        self.step = 1 if self.rows_in_lanes else frame.lanes
        self.full_inputs = [name for name in frame.names if name in FULL_INPUTS]
        self.memo = ExpMemo(self._room_for_exps(), frame.lanes * frame.dtype.itemsize // self.step)
        self.whole: _Block = _Block(self, frame.classes.constant(0), frame.classes)

    def _room_for_exps(self) -> dict[str, Value]:
        frame = self.frame
        if self.most_classes is None or "out" not in self.matrices or "peak" in self.names:
            return {}
        size = self.most_classes * frame.lanes * frame.dtype.itemsize // self.step
        return {"logits": stack_space(frame.classes.builder, size)}

    @abstractmethod
    def read(self, name: str, position: Value, left: Value | None) -> Value:
        """A full input at class `position`. `left` classes remain, if that may be too few."""

    def locate(self, name: str, position: Value, lane: int) -> Value:
        """The address of one element. Lanes past the last row repeat it."""
        matrix, row = self.matrices[name], xp.minimum(self.frame.rows - 1, lane) if lane else 0
        return matrix.address + matrix.row_stride * row + position * matrix.class_stride

    @abstractmethod
    def write(self, value: Value, position: Value, left: Value | None) -> None: ...

    @abstractmethod
    def fetch_ahead(self, name: str, position: Value) -> None:
        """Keep memory busy while a group of vectors is computed."""

    def fold(self, summarise: Callable[[Any], Named], merge: Callable[..., Named]) -> Named:
        size, classes = self.block_classes, self.frame.classes
        if size is None:
            return summarise(self.whole)

        def block_at(start: Value) -> Named:
            return summarise(_Block(self, start, xp.minimum(start + size, classes)))

        return reduce_over(classes, size, block_at, merge)

    def pick(self, name: str, index: Value) -> Value:
        # Scalar moves through the stack, which leave the vector units to the exponentials.
        one = self.matrices[name].storage._replace(lanes=1)
        indices = stack_space(index.builder, index.lanes * index.dtype.itemsize)
        picked = stack_space(index.builder, index.lanes * 8)
        store(indices, xp.maximum(index, 0))
        for lane in range(index.lanes):
            position = load(indices + lane * index.dtype.itemsize, index.dtype).astype(INT64)
            element = load(self.locate(name, position, lane), carrier(one.stored))
            store(picked + lane * one.itemsize, element)
        found = one._replace(lanes=index.lanes).read(picked).astype(self.dtype)
        return xp.where(index < 0, -math.inf, found)

    def exp(self, values: Value, top: Value, scale: Value | None) -> Value:
        return self.memo.exp(values, lambda: xp.lifted_exp(values, top, scale))

    def tally(self, chosen: Value, ones: Value) -> Value:
        return chosen

    def fill(self, formula: Callable[[Point], Value]) -> None:
        # Given their statistics, the rows have not been read yet.
        fetched = ["out", *self.full_inputs] if "peak" in self.names else ["out"]

        def visit(points: list[_Point], state: State) -> State:
            for name in fetched if len(points) > 1 else ():
                self.fetch_ahead(name, points[0].position)
            # Compute before writing: the output may be an input.
            for at, value in [(at, formula(at)) for at in points]:
                self.write(value, at.position, at.left)
            return state

        with self.memo.recalling():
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
        value = tile.read(name, self.position, self.left).astype(tile.dtype)
        tile.memo.reads.append((value, name, self.position))
        return value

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
        split = self.stop - ((self.stop - self.start) & (GROUP * step - 1))

        def group(position: Value, state: State) -> State:
            return visit([_Point(tile, position + k * step, None) for k in range(GROUP)], state)

        def single(position: Value, state: State) -> State:
            left = None if tile.rows_in_lanes else self.stop - position
            return visit([_Point(tile, position, left)], state)

        state = loop(self.start, split, GROUP * step, state, group)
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

        def visit(points: list[_Point], sums: State) -> State:
            for name in tile.full_inputs if len(points) > 1 else ():
                tile.fetch_ahead(name, points[0].position)
            found = [{name: at.or_else(v, 0) for name, v in terms(at).items()} for at in points]
            return {name: _add(total, [f[name] for f in found]) for name, total in sums.items()}

        zeros = {
            name: term.constant([0] * term.lanes, tile.dtype if term.dtype == BOOL else tile.wide)
            for name, term in terms(self._sample()).items()
        }
        with tile.memo.keeping():
            sums = self.scan(zeros, visit)
        return {name: self._per_row(sums[name], operator.add).astype(tile.wide) for name in sums}

    def _sample(self) -> _Point:
        """A point from which to learn the types of some terms. The compiler drops its code."""
        return _Point(self.tile, self.start, None if self.tile.rows_in_lanes else self.start * 0)

    def _per_row(self, value: Value, combine: Callable[..., Value]) -> Value:
        return value if self.tile.rows_in_lanes else xp.across_lanes(value, combine)


class UnrolledBlock(_Block):
    """All the classes of a tile whose class count is a constant, as one group."""

    def scan(self, state: State, visit: Callable[[list[_Point], State], State]) -> State:
        positions = [self.start.constant(k) for k in range(self.stop.literal)]
        return visit([_Point(self.tile, position, None) for position in positions], state)


def _add(total: Value, terms: list[Value]) -> Value:
    if terms[0].dtype != BOOL:
        return total + _pairwise(terms, operator.add).astype(total.dtype)
    for term in terms:  # One masked addition each. A block's count is exact in float32.
        total = xp.where(term, total + 1.0, total)
    return total


def _pairwise(values: list[Value], combine: Callable[..., Value]) -> Value:
    while len(values) > 1:
        values = [*values[2:], combine(values[0], values[1])]
    return values[0]
