"""The GPU's `core.tile.Tile`: loops over blocks of classes, and the merging of their statistics.

Past the end of a row, loads give a masked class, which changes no statistic. Rows that are not
counted are not read at all.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from crossent.core.tile import Named, Point
from crossent.kernels.gpu import functions as xp
from crossent.kernels.gpu.blocks import WARP
from crossent.kernels.gpu.frame import NUMBER, PARTS, PER_CLASS, RESULT, Frame
from crossent.kernels.gpu.source import BOOL, FLOAT32, FLOAT64, INT32, State, Value, call

Merge = Callable[[Named, Named], Named]

_MASKED = dict.fromkeys(("logits", "q_logits", "peak", "q_peak", "target"), -math.inf)


class _Tile:
    xp = xp
    dtype = FLOAT32

    def __init__(self, frame: Frame) -> None:
        self.frame, self.source, self.shape = frame, frame.source, frame.shape
        self.names = [name for name in frame.arguments if not name.startswith((RESULT, PARTS))]
        self.given: Named = {}
        for name in self.names:
            if frame.arguments[name].stored == NUMBER:
                self.given[name] = frame.number(name)
            elif name not in PER_CLASS:
                address = frame.address(name, frame.offset(name))
                self.given[name] = frame.load(name, address, frame.exists)
        # The tolerance of 16-bit input allows the hardware's exponential and float32 sums.
        stored = frame.arguments["logits"].stored if "logits" in self.names else FLOAT32
        self.exp = xp.exact_exp if stored == FLOAT32 else xp.quick_exp
        self.wide = FLOAT64 if stored == FLOAT32 else FLOAT32

    def tally(self, chosen: Value, ones: Value) -> Value:
        return chosen

    def _merge_strips(self, state: State, merge: Merge) -> State:
        """Each strip merges with a partner ever further away, until all hold the whole row's."""
        if self.shape.strips == 1:
            return state

        def exchange(turn: Value, own: State) -> State:
            partner = self.frame.slot ^ (1 << turn)
            theirs = {
                name: self.source.value("tl.gather({}, {}, 0)", value.dtype, value, partner)
                for name, value in own.items()
            }
            return merge(own, theirs)

        turns = self.source.constant(self.shape.strips.bit_length() - 1, INT32)
        return self.source.loop(turns, state, exchange)


class ClassTile(_Tile):
    """Rows of logits, or one part of their classes, which count from 0 here.

    Whole vectors make up a row's body. Its edges, the classes before and after, are one more
    block, so that rows of any length and alignment are read 16 bytes at a time.
    """

    def __init__(self, frame: Frame, *, fills: bool) -> None:
        super().__init__(frame)
        shape, self.fills = self.shape, fills
        if "labels" in self.given:
            labels = self.given["labels"] - frame.first_class
            inside = (labels >= 0) & (labels < frame.length)
            self.given["labels"] = xp.where(inside, labels, -1).astype(INT32)
        self.read = (
            frame.exists & self.given["counted"] if "counted" in self.given else frame.exists
        )

        self.length = frame.length.astype(INT32)
        self.head = self.source.constant(0, INT32)
        if shape.edges:
            misfit = (-frame.offset("logits") & (shape.vector - 1)).astype(INT32)
            self.head = xp.minimum(misfit, self.length)
        self.turns = (self.length + (shape.classes - 1)) // shape.classes

    def fold(self, summarise: Callable[[Any], Named], merge: Merge) -> Named:
        shape, first = self.shape, self.source.constant(0, INT32)
        if not shape.loops:
            found = summarise(_Block(self, self._body(first)))
            return merge(summarise(_Block(self, [self._edges()])), found) if shape.edges else found

        def add_block(turn: Value, state: State) -> State:
            points = self._body(turn, "evict_last" if self.fills else "evict_first")
            return merge(state, summarise(_Block(self, points)))

        start = summarise(_Block(self, [self._edges() if shape.edges else _Nowhere(self)]))
        turns = xp.where(self.read, self.turns, 0) if shape.rows == 1 else self.turns
        state = self._merge_strips(self.source.loop(turns, start, add_block), merge)
        if shape.strips == 1:
            return state
        # As scalars, or Triton would keep the exchange's layout, a strip a thread, for the fill.
        return {
            name: call("tl.sum(tl.sum({}, 1), 0)", xp.where(self.frame.strip == 0, value, 0))
            for name, value in state.items()
        }

    def pick(self, name: str, index: Value) -> Value:
        address = self.frame.address(name, self.start(name), index)
        return self.frame.load(name, address, self.read & (index >= 0), -math.inf)

    def fill(self, formula: Callable[[Point], Value]) -> None:
        def write(points: list[_Point]) -> State:
            # Compute before writing: the output may be an input.
            for at, value in [(at, formula(at)) for at in points]:
                address, mask = at.address("out"), at.inside(self.frame.exists)
                self.frame.store("out", address, value, mask, at.eviction)
            return {}

        # No warp may overwrite the label's logit before all have read it.
        self.source.do("tl.debug_barrier()")
        if self.shape.loops:
            # Backwards: the classes that were read last are the likeliest to be in the cache.
            last = self.turns - 1
            self.source.loop(
                self.turns, {}, lambda turn, _: write(self._body(last - turn, "evict_first"))
            )
        else:
            write(self._body(self.source.constant(0, INT32)))
        if self.shape.edges:
            write([self._edges()])

    def start(self, name: str) -> Value:
        """The offset of each row's first class in this part."""
        start: Value = self.frame.along(name, self.frame.first_class)
        return start if name == "class_weights" else self.frame.offset(name) + start

    def in_vectors(self, count: Value) -> Value:
        """`count` rounded down, in the form from which Triton infers that vectors are aligned."""
        vector = self.shape.vector
        return count if vector == 1 else count // vector * vector

    def _lanes(self, width: int) -> Value:
        return self.source.value(f"tl.arange(0, {width})[None, :]", INT32, per_class=True)

    def _body(self, turn: Value, eviction: str = "") -> list["_Point"]:
        shape = self.shape
        own = self.frame.strip * shape.width + self._lanes(shape.width)
        first = turn * shape.classes + own
        eviction = eviction if shape.vector > 1 else ""
        step, end = shape.strips * shape.width, self.length - self.head
        return [_Point(self, first + k * step, end, True, eviction) for k in range(shape.points)]

    def _edges(self) -> "_Point":
        """Half a warp of the first strip takes the head, and the other half the tail."""
        lanes, half = self._lanes(WARP), WARP // 2
        tail = self.frame.column(self.head + self.in_vectors(self.length - self.head), INT32)
        end = xp.where(self.frame.strip == 0, xp.where(lanes < half, self.head, self.length), 0)
        # In this form Triton sees runs of adjacent classes, and keeps them within a warp.
        return _Point(self, lanes + lanes // half * (tail - half), end, False, "")


class _Point(NamedTuple):
    tile: ClassTile
    position: Value
    end: Value
    in_body: bool
    """Whether `position` counts from the start of the body, and not of the row."""
    eviction: str

    def __getitem__(self, name: Any) -> Any:
        tile = self.tile
        if name == "index":
            return self.position + tile.head if self.in_body and tile.shape.edges else self.position
        eviction = "" if name == "class_weights" else self.eviction
        mask, other = self.inside(tile.read), _MASKED.get(name, 0)
        return tile.frame.load(name, self.address(name), mask, other, eviction)

    def address(self, name: str) -> Value:
        tile, start = self.tile, self.tile.start(name)
        if self.in_body and tile.shape.edges:
            start = start + tile.frame.along(name, tile.head)
        if self.in_body and tile.frame.arguments[name].aligned:
            start = tile.in_vectors(start)
        return tile.frame.address(name, start, self.position)

    def inside(self, rows: Value) -> Value:
        end = xp.where(rows, self.end, 0)
        inside: Value = self.position < (self.tile.in_vectors(end) if self.in_body else end)
        return inside


class _Nowhere(NamedTuple):
    """A masked class, whose statistics are those of no classes at all."""

    tile: ClassTile

    def __getitem__(self, name: Any) -> Any:
        if name == "index":
            return self.tile.frame.column(0, INT32)
        return self.tile.frame.column(_MASKED.get(name, 0), FLOAT32)


class _Block(NamedTuple):
    tile: ClassTile
    points: list[Any]

    def max(self, name: str) -> Value:
        return self._across("max", _pairwise([at[name] for at in self.points], xp.maximum))

    def first(self, test: Callable[[Point], Value]) -> Value:
        found = [xp.where(test(at), at["index"], 2**31 - 1) for at in self.points]
        return self._across("min", _pairwise(found, xp.minimum))

    def sum(self, terms: Callable[[Point], Named]) -> Named:
        found, sums = [terms(at) for at in self.points], {}
        for name, like in found[0].items():
            # Counts are exact in float32, whose adder has twice the rate of the integers'.
            total = _pairwise([term[name].astype(FLOAT32) for term in found], operator.add)
            total = total if like.dtype == BOOL else total.astype(self.tile.wide)
            sums[name] = self._across("sum", total).astype(self.tile.wide)
        return sums

    def _across(self, function: str, value: Value) -> Value:
        if not value.per_class:
            return value
        text = f"tl.{function}({{}}, 1, keep_dims=True)"
        return value.source.value(text, value.dtype, value, per_class=False)


def _pairwise(values: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(_pairwise(values[:half], combine), _pairwise(values[half:], combine))


class PartsTile(_Tile):
    """Rows whose parts an earlier kernel has summarised. A strip takes every so many parts."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        if "labels" in self.given:
            labels = self.given["labels"]
            self.given["labels"] = xp.where(labels < frame.classes, labels, -1)

    def fold(self, summarise: Callable[[Any], Named], merge: Merge) -> Named:
        frame, strips = self.frame, self.shape.strips
        parts = (frame.classes - 1) // frame.integer("part_classes") + 1

        def summaries(part: Value) -> State:
            found, mask = {}, frame.exists & (part < parts)
            for name in frame.arguments:
                if name.startswith(PARTS):
                    statistic = name.removeprefix(PARTS)
                    address = frame.address(name, frame.offset(name), part)
                    value = frame.load(name, address, mask, _MASKED.get(statistic, 0))
                    is_sum = value.dtype == FLOAT32 and statistic not in _MASKED
                    found[statistic] = value.astype(self.wide) if is_sum else value
            return found

        def add_parts(turn: Value, state: State) -> State:
            return merge(state, summaries((turn + 1) * strips + frame.strip))

        turns = ((parts - 1) // strips).astype(INT32)
        state = self.source.loop(turns, summaries(frame.strip), add_parts)
        self._merged = self._merge_strips(state, merge)
        return dict(self._merged)

    def pick(self, name: str, index: Value) -> Value:
        return self._merged["target"]
