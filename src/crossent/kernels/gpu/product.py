"""A tile whose logits are a matrix product, and never leave the registers unless it packs them."""

import math
from collections.abc import Callable
from typing import Any

from crossent.formulas.layers import ENOUGH_ROWS, LAYER
from crossent.formulas.operands import LOGITS, SMOOTHING, Kind, Operand
from crossent.formulas.scopes import Element, Row
from crossent.formulas.sides import P
from crossent.formulas.tile import Point, Summary
from crossent.kernels.gpu import blocks
from crossent.kernels.gpu import functions as xp
from crossent.kernels.gpu.blocks import BlockShape
from crossent.kernels.gpu.frame import Frame
from crossent.kernels.gpu.source import BOOL, FLOAT32, INT32, Expression, Source, State
from crossent.kernels.gpu.tiles import Merge, RegisterBlock, RowTile, reduce_classes
from crossent.kernels.gpu.variant import GpuVariant, Role, Slot

_LOWEST_HALF = -65_504.0
_MIN_TO_HALVE = 8
"""`pick` stops halving at this many classes, as a shorter run is spread over threads."""


def tma_block_of(variant: GpuVariant, slot: Slot) -> tuple[int, int] | None:
    """The block that TMA moves at a time, if it is TMA that moves this argument."""
    shape = variant.shape
    if not variant.multiplies:
        return None
    if slot.is_full:  # Halves leave shared memory for one more stage of the product.
        return shape.rows, shape.width // 2
    factors = {LAYER.hidden: shape.rows, LAYER.weight: shape.width}
    return (factors[slot.operand], blocks.DEPTH) if slot.operand in factors else None


def for_each_block(
    source: Source, variant: GpuVariant, record: Callable[["ProductTile"], None]
) -> None:
    """Record a persistent kernel: each program loads its next block while it finishes one."""
    shape = variant.shape
    rows, parts = _count(source, "size0", shape.rows), _count(source, "classes", shape.width)
    first, step = (source.value(f"tl.{name}(0)", INT32) for name in ("program_id", "num_programs"))

    def place(index: Expression) -> tuple[Expression, Expression]:
        """A block's position.

        The order runs down a band of rows first, which reuses cached factors.
        """
        in_band = parts * blocks.BAND
        top = index // in_band * blocks.BAND
        index = index % in_band
        height = xp.minimum(rows - top, blocks.BAND)
        return top + index % height, index // height

    def visit(iteration: Expression, state: State) -> State:
        logits = _multiply(source, shape, *place(first + iteration * step))
        # The index is counted apart, or Triton would carry all that follows from it through the
        # product's loop.
        index = state["last"] + step
        record(ProductTile(Frame(source, variant, *place(index)), logits))
        return {"last": index}

    iterations = (rows * parts - first + step - 1) // step
    if ENOUGH_ROWS in variant.job.given:
        iterations = xp.where(
            source.value(f"tl.load({Slot(ENOUGH_ROWS).name})", BOOL), iterations, 0
        )
    source.loop(iterations, {"last": first - step}, visit, flatten=True)


def _multiply(source: Source, shape: BlockShape, rows: Expression, part: Expression) -> Expression:
    """Record the product of one block of hidden states and one of weights."""
    hidden, weight = Slot(LAYER.hidden).name, Slot(LAYER.weight).name
    starts = {hidden: rows * shape.rows, weight: part * shape.width}

    def add(iteration: Expression, state: State) -> State:
        left, right = (
            source.value(f"{name}.load([{{}}, {{}}])", FLOAT32, start, iteration * blocks.DEPTH)
            for name, start in starts.items()
        )
        return {"sum": source.value("tl.dot({}, {}.T, {})", FLOAT32, left, right, state["sum"])}

    zeros = source.value(f"tl.full(({shape.rows}, {shape.width}), 0, tl.float32)", FLOAT32)
    state = source.loop(_count(source, f"{hidden}.shape[1]", blocks.DEPTH), {"sum": zeros}, add)
    return source.value("{}", FLOAT32, state["sum"], per_class=True)


def _count(source: Source, size: str, step: int) -> Expression:
    return source.value(f"tl.cast(({size} + {step - 1}) // {step}, tl.int32)", INT32)


class ProductTile(RowTile):
    """One block of rows and classes.

    Its points are its halves. For a vector as wide as the block, such as a bias, Triton would
    move the whole product through shared memory.
    """

    def __init__(self, frame: Frame, product: Expression) -> None:
        super().__init__(frame)
        width = self.shape.width // 2
        halves = enumerate(self._halves(product, width))
        self.points = [_Half(self, k * width, half) for k, half in halves]

    def pick(self, operand: Operand, index: Expression) -> Expression:
        if operand.kind is Kind.PER_CLASS:
            return super().pick(operand, index)
        # Halving takes one instruction a class, where a masked sum takes three.
        index = self.class_index(index)
        width = self.shape.width // 2
        low, high = (at[operand] for at in self.points)
        while width > _MIN_TO_HALVE:
            low, high = self._halves(xp.where(index & width != 0, high, low), width := width // 2)
        found = xp.where(index & width != 0, high, low)
        found = xp.where(self.lanes(width) == index & (width - 1), found, 0.0)
        return xp.where(index >= 0, reduce_classes("sum", found), operand.masked)

    def fold(self, summarise: Callable[[Any], Summary], merge: Merge) -> Summary:
        found = summarise(RegisterBlock(self, self.points))
        if (slot := Slot(LOGITS, Role.RESULT)) in self.frame.arguments:
            unscaled = Row(self, frozenset([LOGITS])).with_statistics(found)  # type: ignore[arg-type]
            for at in self.points:
                gap = P.gap(Element(unscaled, at))
                if SMOOTHING in self.frame.given:  # It tells a masked class from a far one.
                    gap = xp.where(gap == -math.inf, gap, xp.maximum(gap, _LOWEST_HALF))
                at.store(slot, gap)
        return found

    def write_per_class(self, formula: Callable[[Point], Summary]) -> None:
        for at in self.points:
            for result, value in formula(at).items():
                at.store(Slot(result, Role.RESULT), value)

    def _halves(self, block: Expression, width: int) -> list[Expression]:
        text = f"tl.split({{}}.reshape({self.shape.rows}, 2, {width}).permute(0, 2, 1))"
        both = self.source.value(text, block.dtype, block)
        return [self.source.value(f"{{}}[{k}]", block.dtype, both) for k in range(2)]


class _Half:
    """A `Point`: half of a block's classes."""

    def __init__(self, tile: ProductTile, start: int, product: Expression) -> None:
        self.tile, self.frame, self.start = tile, tile.frame, start
        self.indices = tile.lanes(tile.shape.width // 2) + start
        self.inside = self.indices < self.frame.length.astype(INT32)
        has_bias = Slot(LAYER.bias) in self.frame.arguments
        bias: Any = self[LAYER.bias] if has_bias else 0.0
        if tile.shape.edges:  # Past the last class, TMA gives weights of 0.
            bias = xp.where(self.inside, bias, LOGITS.masked)
        self.logits: Expression = product + bias if has_bias or tile.shape.edges else product

    def __getitem__(self, operand: Operand) -> Expression:
        if operand is LOGITS:
            return self.logits
        frame = self.frame
        slot = Slot(operand)
        address = frame.address(slot, frame.along(slot, frame.first_class), self.indices)
        return frame.load(slot, address, self.inside)

    def is_class(self, index: Expression) -> Expression:
        found: Expression = self.indices == self.tile.class_index(index)
        return found

    def if_in_row(self, term: Expression) -> Expression:
        return xp.where(self.inside, term, 0.0)

    def store(self, slot: Slot, value: Expression) -> None:
        frame = self.frame
        corner = frame.first_row.astype(INT32), frame.first_class.astype(INT32) + self.start
        stored = value.astype(frame.arguments[slot].stored)
        frame.source.do(f"{slot.name}.store([{{}}, {{}}], {{}})", *corner, stored)
