"""The GPU's tiles: loops over blocks of classes, and the merging of their statistics.

Past the end of a row, loads give a masked class, which changes no statistic. Rows that are not
counted are not read at all.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from crossent.formulas.arithmetic import pairwise, split_ratio
from crossent.formulas.layers import BLOCK
from crossent.formulas.operands import LOGITS, Q_LOGITS, Kind, Operand
from crossent.formulas.sides import P
from crossent.formulas.statistics import Sum
from crossent.formulas.tile import Point, Summary
from crossent.kernels.gpu import functions as xp
from crossent.kernels.gpu.blocks import WARP
from crossent.kernels.gpu.frame import Frame
from crossent.kernels.gpu.source import BOOL, FLOAT32, FLOAT64, INT32, Expression, State, call
from crossent.kernels.gpu.variant import NUMBER, Role, Slot

Merge = Callable[[Summary, Summary], Summary]

_BLOCK_PEAKS = Slot(P.peak, Role.PARTS)


class RowTile:
    """A `Tile` whose classes are not visited. The others build on it."""

    xp = xp
    dtype = FLOAT32

    def __init__(self, frame: Frame) -> None:
        self.frame, self.source, self.shape = frame, frame.source, frame.shape
        self.classes, self.read = frame.classes, frame.exists
        self.given: Summary = {}
        for slot, argument in frame.arguments.items():
            if argument.stored == NUMBER:
                self.given[slot.operand] = frame.number(slot)
            elif slot.role is Role.INPUT and slot.operand.kind is Kind.SCALAR:
                self.given[slot.operand] = frame.load_scalar(slot)
            elif slot.role is Role.INPUT and slot.operand.kind is Kind.PER_ROW:
                address = frame.address(slot, frame.offset(slot))
                self.given[slot.operand] = frame.load(slot, address, frame.exists)
        # The tolerance of 16-bit logits allows the hardware's exponential and float32 sums.
        stored = FLOAT32 if frame.primary is None else frame.arguments[frame.primary].stored
        is_exact = stored == FLOAT32 or LOGITS not in frame.given
        self.offset_exp = xp.exact_exp if is_exact else xp.quick_exp
        self.merges_with_own_exp = (
            is_exact and frame.primary is not None and Q_LOGITS in frame.given
        )
        # Merging two rows' sums in float64 would take GeForce cards longer than reading them.
        self.wide = FLOAT64 if is_exact and not self.merges_with_own_exp else FLOAT32

    def ones(self) -> Expression:
        return self.source.constant(1.0, FLOAT32)

    def count_term(self, chosen: Expression, ones: Expression) -> Expression:
        return chosen

    def log1p_to_one(self, values: Expression) -> Expression:
        return xp.log1p(values)

    def split_ratio(
        self, p: Expression, q: Expression, unused: Expression
    ) -> tuple[Expression, Expression]:
        return split_ratio(xp, p, q, unused)

    def pick(self, operand: Operand, index: Expression) -> Expression:
        frame = self.frame
        inside = (index >= 0) & (index < self.classes)
        address = frame.address(Slot(operand), frame.along(Slot(operand), index))
        return frame.load(Slot(operand), address, frame.exists & inside)

    def class_index(self, index: Expression) -> Expression:
        """A class index counted from the start of this part, or -1 if it lies outside."""
        index = index - self.frame.first_class
        return xp.where((index >= 0) & (index < self.frame.length), index, -1).astype(INT32)

    def lanes(self, width: int) -> Expression:
        return self.source.value(f"tl.arange(0, {width})[None, :]", INT32, per_class=True)

    def _merge_strips(self, state: State, merge: Merge) -> State:
        """Each strip merges with a partner ever further away, until all hold the whole row's."""
        if self.shape.strips == 1:
            return state

        def exchange(iteration: Expression, own: State) -> State:
            partner = self.frame.place ^ (1 << iteration)
            theirs = {
                name: self.source.value("tl.gather({}, {}, 0)", value.dtype, value, partner)
                for name, value in own.items()
            }
            return merge(own, theirs)

        iterations = self.source.constant(self.shape.strips.bit_length() - 1, INT32)
        return self.source.loop(iterations, state, exchange)


class ClassTile(RowTile):
    """Rows of logits, or one part of their classes, which count from 0 here.

    Whole vectors make up a row's body. Its edges, the classes before and after, are one more
    block, so that rows of any length and alignment are read 16 bytes at a time.
    """

    def __init__(self, frame: Frame, *, writes: bool) -> None:
        super().__init__(frame)
        shape, self.writes = self.shape, writes
        assert frame.primary is not None
        self.length = frame.length.astype(INT32)
        self.head = self.source.constant(0, INT32)
        """The number of classes before the first whole vector."""
        if shape.edges:
            to_next_vector = (-frame.offset(frame.primary) & (shape.vector - 1)).astype(INT32)
            self.head = xp.minimum(to_next_vector, self.length)
        self.iterations = (self.length + (shape.classes - 1)) // shape.classes

    def fold(self, summarise: Callable[[Any], Summary], merge: Merge) -> Summary:
        shape = self.shape
        first = self.source.constant(0, INT32)
        if not shape.loops:
            found = summarise(RegisterBlock(self, self._body(first)))
            return (
                merge(summarise(RegisterBlock(self, [self._edges()])), found)
                if shape.edges
                else found
            )

        def add_block(iteration: Expression, state: State) -> State:
            points = self._body(iteration, "evict_last" if self.writes else "evict_first")
            return merge(state, summarise(RegisterBlock(self, points)))

        start = summarise(
            RegisterBlock(self, [self._edges() if shape.edges else _MaskedPoint(self)])
        )
        iterations = xp.where(self.read, self.iterations, 0) if shape.rows == 1 else self.iterations
        state = self._merge_strips(self.source.loop(iterations, start, add_block), merge)
        if shape.strips == 1:
            return state
        # They become scalars, or Triton would keep the exchange's layout for the next loop.
        return {
            name: call("tl.sum(tl.sum({}, 1), 0)", xp.where(self.frame.strip == 0, value, 0))
            for name, value in state.items()
        }

    def pick(self, operand: Operand, index: Expression) -> Expression:
        if operand.kind is Kind.PER_CLASS:
            return super().pick(operand, index)
        slot = Slot(operand)
        index = self.class_index(index)
        address = self.frame.address(slot, self.start(slot), index)
        return self.frame.load(slot, address, self.read & (index >= 0))

    def write_per_class(self, formula: Callable[[Point], Summary]) -> None:
        def write(points: list[_BlockPoint]) -> State:
            # Compute before writing: the output may be an input.
            for at, values in [(at, formula(at)) for at in points]:
                for result, value in values.items():
                    slot = Slot(result, Role.RESULT)
                    mask = at.inside(self.frame.exists)
                    self.frame.store(slot, at.address(slot), value, mask, at.eviction)
            return {}

        # No warp may overwrite the label's logit before all have read it.
        self.source.do("tl.debug_barrier()")
        if self.shape.loops:
            # It runs backwards, as the classes that were read last are the likeliest to be cached.
            last = self.iterations - 1
            self.source.loop(
                self.iterations,
                {},
                lambda iteration, _: write(self._body(last - iteration, "evict_first")),
            )
        else:
            write(self._body(self.source.constant(0, INT32)))
        if self.shape.edges:
            write([self._edges()])

    def start(self, slot: Slot) -> Expression:
        """The offset of each row's first class in this part."""
        start: Expression = self.frame.along(slot, self.frame.first_class)
        return self.frame.offset(slot) + start if slot.has_rows else start

    def in_vectors(self, count: Expression) -> Expression:
        """`count` rounded down, in the form from which Triton infers that vectors are aligned."""
        vector = self.shape.vector
        return count if vector == 1 else count // vector * vector

    def _body(self, iteration: Expression, eviction: str = "") -> list["_BlockPoint"]:
        shape = self.shape
        start = iteration * shape.classes + self.frame.strip * shape.width
        eviction = eviction if shape.vector > 1 else ""
        step = shape.strips * shape.width
        end = self.length - self.head
        first = start + self.lanes(shape.width)
        return [
            _BlockPoint(self, first + k * step, start + k * step, end, True, eviction)
            for k in range(shape.points)
        ]

    def _edges(self) -> "_BlockPoint":
        """Half a warp of the first strip takes the head, and the other half the tail."""
        lanes = self.lanes(WARP)
        half = WARP // 2
        tail = self.frame.column(self.head + self.in_vectors(self.length - self.head), INT32)
        end = xp.where(self.frame.strip == 0, xp.where(lanes < half, self.head, self.length), 0)
        # In this form Triton sees runs of adjacent classes, and keeps them within a warp.
        return _BlockPoint(self, lanes + lanes // half * (tail - half), tail, end, False, "")


class _BlockPoint(NamedTuple):
    """A `Point`: one tensor of a block's classes."""

    tile: ClassTile
    position: Expression
    start: Expression
    """The position at which each strip begins."""
    end: Expression
    in_body: bool
    """Whether `position` counts from the start of the body, and not of the row."""
    eviction: str

    def __getitem__(self, operand: Any) -> Any:
        tile = self.tile
        slot = Slot(operand)
        eviction = self.eviction if slot.has_rows else ""
        found = tile.frame.load(slot, self.address(slot), self.inside(tile.read), eviction)
        is_packed = operand is LOGITS and _BLOCK_PEAKS in tile.frame.arguments
        return found + self._block_peak() if is_packed else found

    def _block_peak(self) -> Expression:
        """What packed logits are measured from.

        Their rows are aligned, so no strip spans two blocks.
        """
        tile, frame = self.tile, self.tile.frame
        block = (frame.first_class + self.start) // BLOCK
        address = frame.address(_BLOCK_PEAKS, frame.offset(_BLOCK_PEAKS), block)
        return frame.load(_BLOCK_PEAKS, address, tile.read & (self.start < tile.length))

    @property
    def indices(self) -> Expression:
        has_head = self.in_body and self.tile.shape.edges
        return self.position + self.tile.head if has_head else self.position

    def is_class(self, index: Expression) -> Expression:
        found: Expression = self.indices == self.tile.class_index(index)
        return found

    def if_in_row(self, term: Expression) -> Expression:
        return xp.where(self.inside(self.tile.read), term, 0.0)

    def address(self, slot: Slot) -> Expression:
        tile = self.tile
        start = self.tile.start(slot)
        if self.in_body and tile.shape.edges:
            start = start + tile.frame.along(slot, tile.head)
        if self.in_body and tile.frame.arguments[slot].aligned:
            start = tile.in_vectors(start)
        return tile.frame.address(slot, start, self.position)

    def inside(self, rows: Expression) -> Expression:
        end = xp.where(rows, self.end, 0)
        inside: Expression = self.position < (self.tile.in_vectors(end) if self.in_body else end)
        return inside


class _MaskedPoint(NamedTuple):
    """A masked class, whose statistics are those of no classes at all."""

    tile: ClassTile

    def __getitem__(self, operand: Any) -> Any:
        return self.tile.frame.column(operand.masked, FLOAT32)

    @property
    def indices(self) -> Expression:
        return self.tile.frame.column(0, INT32)

    def is_class(self, index: Expression) -> Expression:
        return self.tile.frame.column(0, BOOL)

    def if_in_row(self, term: Expression) -> Expression:
        return self.tile.frame.column(0.0, FLOAT32)


class RegisterBlock(NamedTuple):
    """A `Block`: the points that one iteration holds in registers."""

    tile: RowTile
    points: list[Any]

    def max(self, operand: Operand) -> Expression:
        return reduce_classes("max", pairwise([at[operand] for at in self.points], xp.maximum))

    def first(self, test: Callable[[Point], Expression]) -> Expression:
        found = [xp.where(test(at), at.indices, 2**31 - 1) for at in self.points]
        return reduce_classes("min", pairwise(found, xp.minimum))

    def sum(self, terms: Callable[[Point], Sequence[Expression]]) -> list[Expression]:
        sums = []
        for term in zip(*map(terms, self.points), strict=True):
            # Counts are exact in float32, whose adder has twice the rate of the integers'.
            counts = term[0].dtype == BOOL
            total = pairwise([v.astype(FLOAT32) if counts else v for v in term], operator.add)
            total = total if counts else total.astype(self.tile.wide)
            sums.append(reduce_classes("sum", total).astype(self.tile.wide))
        return sums


def reduce_classes(function: str, value: Expression) -> Expression:
    """A reduction over each strip's classes."""
    if not value.per_class:
        return value
    text = f"tl.{function}({{}}, 1, keep_dims=True)"
    return value.source.value(text, value.dtype, value, per_class=False)


class PartsTile(RowTile):
    """Rows whose parts an earlier kernel has summarised. The parts are dealt out to the strips."""

    def merge_parts(self, merge: Merge) -> Summary:
        frame, strips = self.frame, self.shape.strips
        parts = (frame.classes - 1) // frame.integer("part_classes") + 1

        def summaries(part: Expression) -> State:
            found = {}
            mask = frame.exists & (part < parts)
            for slot in frame.arguments:
                if slot.role is Role.PARTS:
                    value = frame.load(slot, frame.address(slot, frame.offset(slot), part), mask)
                    is_sum = isinstance(slot.operand, Sum)
                    found[slot.operand] = value.astype(self.wide) if is_sum else value
            return found

        def add_parts(iteration: Expression, state: State) -> State:
            return merge(state, summaries((iteration + 1) * strips + frame.strip))

        iterations = ((parts - 1) // strips).astype(INT32)
        return self._merge_strips(
            self.source.loop(iterations, summaries(frame.strip), add_parts), merge
        )


class TotalsTile(RowTile):
    """Adds up the terms of totals, over all the rows or over one part of them."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        slots = [slot for slot in frame.arguments if slot.role is Role.PARTS]

        def add(iteration: Expression, sums: State) -> State:
            row = frame.place + iteration * frame.height
            at = frame.first_class + row
            inside = row < frame.length
            return {s: sums[s] + frame.load(s, frame.address(s, at), inside) for s in sums}

        iterations = ((frame.length + (frame.height - 1)) // frame.height).astype(INT32)
        zeros = dict.fromkeys(slots, frame.column(0.0, FLOAT64))
        for slot, sums in self.source.loop(iterations, zeros, add).items() if slots else ():
            self.given[slot.operand] = call("tl.sum(tl.sum({}, 1), 0)", sums)
