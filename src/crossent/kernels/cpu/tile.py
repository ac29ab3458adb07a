"""A `Tile` of symbolic vectors: its loops over classes, and its reductions."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crossent.formulas.arithmetic import pairwise
from crossent.formulas.operands import Kind, Operand, Values
from crossent.formulas.tile import Namespace, Point, Summary
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.memo import ExpMemo
from crossent.kernels.cpu.storage import Storage, first_lanes, raw_type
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

Sweep = Callable[[], object]
GROUP = 4
"""The vectors in one iteration of a loop.

They are added pairwise before they join a float64 sum.
"""


class Matrix(NamedTuple):
    """A full array from the tile's first row on, or a per-class one. Strides count bytes."""

    storage: Storage
    address: Value
    row_stride: Value
    class_stride: Value


class TileFrame(NamedTuple):
    """The arrays and sizes of one tile, as symbolic values."""

    given: Values
    """The scalar and per-row inputs, and the full ones that are uniform."""
    inputs: dict[Operand, Matrix]
    outputs: dict[Operand, Matrix]
    rows: Value
    """How many rows are left, the tile's own included."""
    classes: Value
    dtype: DType
    index_type: DType
    lanes: int
    heap: Value | None = None
    """Room for a row of exponentials."""


class VectorTile:
    """Records the loops over classes. A subclass in `layouts.py` says what a vector's lanes hold.

    This class itself serves a program that visits no classes, with a row in each lane.
    """

    xp: Namespace = xp
    wide = FLOAT64
    merges_with_own_exp = False
    rows_in_lanes = True
    block_classes: int | None = None
    """The classes of a block, or None where a row is one block."""
    max_classes: int | None = None
    """The bound on a row that is one block, if it has one. Its exponentials are then kept."""

    def __init__(self, frame: TileFrame) -> None:
        self.frame = frame
        self.matrices = frame.inputs | frame.outputs
        self.given, self.dtype, self.classes = frame.given, frame.dtype, frame.classes
        self.counter = np.dtype(f"i{frame.dtype.itemsize}")
        self.step = 1 if self.rows_in_lanes else frame.lanes
        self.full_inputs = [operand for operand in frame.inputs if operand.kind is Kind.FULL]
        kept = self.max_classes if frame.outputs else None
        self.memo = ExpMemo(kept, frame.lanes * frame.dtype.itemsize // self.step, frame.heap)
        self.write_beside_sums: Callable[[_VectorPoint], object] | None = None
        """Writes the per-class results at a point, where that shares the loop of the sums."""
        self.whole: ClassRange = ClassRange(self, frame.classes.constant(0), frame.classes)
        self.fetched: set[Operand] = set()
        """The full inputs that an earlier loop has brought into the cache."""
        self.is_writing = False

    def read(self, operand: Operand, position: Value, remaining: Value | None) -> Value:
        """Read a full input at class `position`.

        `remaining` classes follow, if they may be too few.
        """
        raise NotImplementedError

    def write(
        self, result: Operand, value: Value, position: Value, remaining: Value | None
    ) -> None:
        raise NotImplementedError

    def prefetch_ahead(self, operand: Operand, position: Value) -> None:
        """Prefetch later data, which keeps memory busy while a group of vectors is computed."""
        raise NotImplementedError

    def locate(self, operand: Operand, position: Value, lane: int) -> Value:
        """The address of one element. Lanes past the last row repeat it."""
        matrix = self.matrices[operand]
        row = xp.minimum(self.frame.rows - 1, lane) if lane else 0
        return matrix.address + matrix.row_stride * row + position * matrix.class_stride

    def ones(self) -> Value:
        return self.classes.constant(1.0, self.dtype)

    def fold(self, summarise: Callable[[Any], Summary], merge: Callable[..., Summary]) -> Summary:
        size, (_, start, stop) = self.block_classes, self.whole
        if size is None:
            return summarise(self.whole)

        def block_at(first: Value) -> Summary:
            return summarise(ClassRange(self, first, xp.minimum(first + size, stop)))

        return reduce_over(start, stop, size, block_at, merge)

    def class_index(self, index: Value) -> Value:
        """Narrow a class index to the index type. One that is out of range first becomes -1."""
        inside = (index >= 0) & (index < self.classes)
        return xp.where(inside, index, -1).astype(self.frame.index_type)

    def pick(self, operand: Operand, index: Value) -> Value:
        # Scalar moves through the stack leave the vector units free for the exponentials.
        one = self.matrices[operand].storage._replace(lanes=1)
        index = self.class_index(index)
        if self.rows_in_lanes:
            index = index.broadcast(self.frame.lanes)
        indices = stack_space(index.builder, index.lanes * index.dtype.itemsize)
        picked = stack_space(index.builder, index.lanes * 8)
        store(indices, xp.maximum(index, 0))
        for lane in range(index.lanes):
            position = load(indices + lane * index.dtype.itemsize, index.dtype).astype(INT64)
            element = load(self.locate(operand, position, lane), raw_type(one.stored))
            store(picked + lane * one.itemsize, element)
        found = one._replace(lanes=index.lanes).read(picked).astype(self.dtype)
        return xp.where(index < 0, operand.masked, found)

    def offset_exp(self, values: Value, peak: Value, scale: Value | None) -> Value:
        return self.memo.exp(
            values, lambda: xp.offset_exp(values, peak, scale), keep=not self.is_writing
        )

    def log1p_to_one(self, values: Value) -> Value:
        return xp.log1p_to_one(values)

    def split_ratio(self, p: Value, q: Value, unused: Value) -> tuple[Value, Value]:
        return xp.split_ratio(p, q)

    def count_term(self, chosen: Value, ones: Value) -> Value:
        return chosen

    def write_per_class(
        self, formula: Callable[[Point], Summary], sweep: Sweep | None = None
    ) -> None:
        """Write the per-class results, in a loop of their own or in that of the sums of `sweep`."""
        fetched = [*self.frame.outputs, *(o for o in self.full_inputs if o not in self.fetched)]

        def visit(points: list[_VectorPoint], state: State) -> State:
            if len(points) > 1:  # Only whole groups prefetch.
                for operand in fetched:
                    self.prefetch_ahead(operand, points[0].position)
            # Compute before writing: the output may be an input.
            for at, values in [(at, formula(at)) for at in points]:
                for result, value in values.items():
                    self.write(result, value, at.position, at.remaining)
            return state

        self.is_writing = True
        formula(self.whole.sample())
        if sweep is not None:
            # LLVM computes only once what the results and the terms of the sums have in common.
            self.write_beside_sums = lambda at: visit([at], {})
            sweep()
            return
        with self.memo.over_all_classes():
            self.whole.scan({}, visit)


@dataclass(frozen=True)
class _VectorPoint:
    """A `Point`: the vector at one position along the classes."""

    tile: VectorTile
    position: Value
    remaining: Value | None
    """How many classes are left, where that may be under a vector."""

    def __getitem__(self, operand: Any) -> Any:
        tile = self.tile
        if operand in tile.given:
            return tile.given[operand].broadcast(tile.frame.lanes)
        if operand.kind is Kind.PER_CLASS and tile.rows_in_lanes:
            storage = tile.matrices[operand].storage._replace(lanes=1)
            value = storage.read(tile.locate(operand, self.position, 0))
            return value.astype(tile.dtype).broadcast(tile.frame.lanes)
        value = tile.read(operand, self.position, self.remaining).astype(tile.dtype)
        tile.memo.reads.append((value, operand, self.position))
        return value

    @property
    def indices(self) -> Value:
        frame = self.tile.frame
        index = self.position.astype(frame.index_type)
        return index if self.tile.rows_in_lanes else index + index.constant([*range(frame.lanes)])

    def is_class(self, index: Value) -> Value:
        found: Value = self.indices == self.tile.class_index(index)
        return found

    def if_in_row(self, term: Value) -> Value:
        return term  # `ClassRange.sum` does this for every term.

    def or_else(self, value: Value, neutral: float) -> Value:
        """`value`, with `neutral` in the lanes past the end of the row."""
        if self.remaining is None:
            return value
        return xp.where(first_lanes(self.remaining, self.tile.frame.lanes), value, neutral)


class ClassRange(NamedTuple):
    """A `Block`: the classes of a tile from `start` up to `stop`."""

    tile: VectorTile
    start: Value
    stop: Value

    def scan(self, state: State, visit: Callable[[list[_VectorPoint], State], State]) -> State:
        """Visit groups of whole vectors, then the rest one by one."""
        tile, step = self.tile, self.tile.step
        split = self.stop - ((self.stop - self.start) & (GROUP * step - 1))

        def group(position: Value, state: State) -> State:
            return visit(
                [_VectorPoint(tile, position + k * step, None) for k in range(GROUP)], state
            )

        def single(position: Value, state: State) -> State:
            remaining = None if tile.rows_in_lanes else self.stop - position
            return visit([_VectorPoint(tile, position, remaining)], state)

        state = loop(self.start, split, GROUP * step, state, group)
        return loop(split, self.stop, step, state, single)

    def reduce(
        self, term: Callable[[_VectorPoint], Value], combine: Callable[..., Value], neutral: float
    ) -> Value:
        def visit(points: list[_VectorPoint], state: State) -> State:
            group = pairwise([at.or_else(term(at), neutral) for at in points], combine)
            return {"result": combine(group, state["result"])}

        like = term(self.sample())
        initial = {"result": like.constant([neutral] * like.lanes)}
        return self._per_row(self.scan(initial, visit)["result"], combine)

    def max(self, operand: Operand) -> Value:
        return self.reduce(lambda at: at[operand], xp.maximum, operand.masked)

    def first(self, test: Callable[[Point], Value]) -> Value:
        never = 2 ** (8 * self.tile.frame.index_type.itemsize - 1) - 1
        return self.reduce(lambda at: xp.where(test(at), at.indices, never), xp.minimum, never)

    def sum(self, terms: Callable[[Point], Sequence[Value]]) -> list[Value]:
        tile = self.tile
        known = len(self.tile.memo.reads)
        zeros = {
            k: term.constant(
                [0] * tile.frame.lanes, tile.counter if term.dtype == BOOL else tile.wide
            )
            for k, term in enumerate(terms(self.sample()))
        }
        read = {operand for _, operand, _ in tile.memo.reads[known:]}
        fetched = [o for o in tile.full_inputs if o in read and o not in tile.fetched]
        tile.fetched.update(fetched)
        fetched += tile.frame.outputs if tile.write_beside_sums else ()

        def terms_at(at: _VectorPoint) -> list[Value]:
            found = [at.or_else(term, 0) for term in terms(at)]
            if tile.write_beside_sums:
                tile.write_beside_sums(at)
            return found

        def visit(points: list[_VectorPoint], sums: State) -> State:
            if len(points) > 1:
                for operand in fetched:
                    tile.prefetch_ahead(operand, points[0].position)
            found = list(map(terms_at, points))
            return {k: _add(total, [own[k] for own in found]) for k, total in sums.items()}

        with tile.memo.over_all_classes():
            sums = self.scan(zeros, visit)
        return [self._per_row(total, operator.add).astype(tile.wide) for total in sums.values()]

    def sample(self) -> _VectorPoint:
        """A point at which to run a formula before its loop. The compiler drops its unused code.

        That shows the types of its values, and computes what it needs of the row outside the loop.
        """
        return _VectorPoint(
            self.tile, self.start, None if self.tile.rows_in_lanes else self.start * 0
        )

    def _per_row(self, value: Value, combine: Callable[..., Value]) -> Value:
        return value if self.tile.rows_in_lanes else xp.across_lanes(value, combine)


class UnrolledRange(ClassRange):
    """All the classes of a tile whose class count is a constant, as one group."""

    def scan(self, state: State, visit: Callable[[list[_VectorPoint], State], State]) -> State:
        return visit([self.point(k) for k in range(self.stop.literal)], state)

    def point(self, position: int) -> _VectorPoint:
        return _VectorPoint(self.tile, self.start.constant(position), None)


def _add(total: Value, terms: list[Value]) -> Value:
    """Add a group's terms to a running sum. Booleans are counted in integers."""
    if terms[0].dtype != BOOL:
        added: Value = total + pairwise(terms, operator.add).astype(total.dtype)
        return added
    for term in terms:
        total = total + term.astype(total.dtype)
    return total
