"""Fits tensors of any shape and strides to a kernel, without a copy."""

import math
from collections.abc import Collection
from typing import NamedTuple

from crossent.formulas.layers import LAYER
from crossent.formulas.operands import LOGITS, Q_LOGITS, Kind
from crossent.formulas.program import Program
from crossent.formulas.sides import P
from crossent.kernels.gpu import blocks
from crossent.kernels.gpu.blocks import VECTOR_BYTES, Shape
from crossent.kernels.gpu.buffers import Arguments, Buffer, Described
from crossent.kernels.gpu.frame import NUMBER, Argument, Role, Slot, Totals, Variant


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    values: tuple[Described, ...]
    """Those of `Variant.arguments`."""
    integers: tuple[int, ...]
    """Those of `Variant.parameters`."""

    @property
    def part_classes(self) -> int:
        return self.integers[1]

    @property
    def parts(self) -> int:
        return -(-self.integers[0] // self.part_classes)


class _Axis(NamedTuple):
    size: int
    steps: dict[Slot, int]
    """Each tensor's stride."""


class _Rows:
    """A kernel's arguments. Those with rows have these axes, and may have one more."""

    def __init__(self, values: Arguments, rows: tuple[int, ...], lead: Slot | None = None) -> None:
        self.values, self.lead = values, lead
        self.tensors = {slot: one for slot, one in values.items() if isinstance(one, Buffer)}
        self.class_steps = {
            slot: tensor.steps[-1] if len(tensor.shape) > len(rows) * slot.has_rows else 0
            for slot, tensor in self.tensors.items()
        }
        axes = _row_axes(self.tensors, rows)
        columns = [a for a in axes if lead and a.steps[lead] == 1 and self.class_steps[lead] != 1]
        self.are_adjacent = bool(columns)
        last = columns[0] if columns else max(axes, key=lambda axis: axis.size)
        self.axes = [*(axis for axis in axes if axis is not last), last]

    def count_programs(self, shape: Shape) -> int:
        *outer, last = (axis.size for axis in self.axes)
        return math.prod(outer) * -(-last // shape.rows)

    def launch(
        self,
        job: Program | Totals,
        shape: Shape,
        grid: tuple[int, int],
        classes: tuple[int, int],
        aligned: Collection[Slot] = (),
    ) -> Launch:
        """`classes` are those of a row and of a part."""
        arguments = tuple(
            Argument(
                slot,
                str(self.tensors[slot].dtype).removeprefix("torch."),
                adjacent_rows=self.are_adjacent and self.axes[-1].steps[slot] == 1,
                adjacent_classes=_has_classes(slot) and self.class_steps[slot] == 1,
                aligned=slot in aligned,
            )
            if slot in self.tensors
            else Argument(slot, NUMBER)
            for slot in self.values
        )
        integers = [*classes, *(axis.size for axis in self.axes)]
        for slot in self.tensors:
            integers += *(axis.steps[slot] for axis in self.axes), self.class_steps[slot]
        variant = Variant(job, shape, len(self.axes), arguments, self.lead)
        return Launch(variant, grid, (*self.values.values(),), (*integers,))


def fit(values: Arguments, program: Program, processors: int) -> Launch:
    """For a kernel that reads rows of classes. The first argument has them."""
    lead, first = next(iter(values.items()))
    assert isinstance(first, Buffer)
    rows, classes = _Rows(values, first.shape[:-1], lead), first.shape[-1]
    vector = VECTOR_BYTES // first.dtype.itemsize
    read = [slot for slot in rows.tensors if _has_classes(slot) and slot.role is Role.INPUT]
    arrays = len(read) + max(len(program.per_class) - 1, 0)
    aligned = {
        slot
        for slot, tensor in rows.tensors.items()
        if _is_aligned(slot, tensor, lead, rows.axes, vector)
    }
    if rows.are_adjacent:
        shape = blocks.for_adjacent_rows(classes, arrays)
    else:
        shape = blocks.for_adjacent_classes(
            classes,
            first.dtype.itemsize,
            arrays,
            aligned=lead in aligned,
            whole=all(n % vector == 0 for n in (classes, *(a.steps[lead] for a in rows.axes))),
            gathers=bool(program.sweeps),
            fills=bool(program.per_class),
            light=arrays == 1
            and len(program.statistics) <= 3
            and lead.operand is LOGITS
            and P.squeeze not in program.given,
        )
    programs = rows.count_programs(shape)
    is_exact = program.sweeps and Q_LOGITS in program.given and first.dtype.itemsize == 4
    most_turns = blocks.MOST_EXACT_TURNS if is_exact else blocks.MOST_TURNS
    part = blocks.part_classes(shape, classes, programs, processors, most_turns)
    grid = programs, -(-classes // part)
    return rows.launch(program, shape, grid, (classes, part), aligned if shape.vector > 1 else ())


def fit_product(values: Arguments, program: Program, processors: int) -> Launch:
    """For a kernel that makes its logits from a layer. Each of its blocks is a part."""
    lead, (hidden, weight) = Slot(LAYER.hidden), (values[Slot(part)] for part in LAYER.parts[:2])
    assert isinstance(hidden, Buffer)
    assert isinstance(weight, Buffer)
    rows, classes = _Rows(values, hidden.shape[:1], lead), weight.shape[0]
    shape = blocks.for_product(classes)
    tiles = rows.count_programs(shape) * -(-classes // shape.width)
    grid = min(tiles, processors), 1
    return rows.launch(program, shape, grid, (classes, shape.width))


def fit_merging(
    values: Arguments, program: Program, sizes: tuple[int, ...], classes: int, part: int
) -> Launch:
    """For a kernel that visits no classes, though it may merge the statistics of their parts."""
    rows, shape = _Rows(values, sizes), blocks.MERGING if program.sweeps else blocks.ROWS
    return rows.launch(program, shape, (rows.count_programs(shape), 1), (classes, part))


def fit_totals(values: Arguments, job: Totals, terms: int, part: int) -> Launch:
    """The terms, which are dense, take the place of one row's classes."""
    grid = 1, max(-(-terms // part), 1)
    return _Rows(values, ()).launch(job, blocks.TOTALS, grid, (terms, part))


def _has_classes(slot: Slot) -> bool:
    return slot.is_full or slot.operand.kind is Kind.PER_CLASS


def _row_axes(tensors: dict[Slot, Buffer], rows: tuple[int, ...]) -> list[_Axis]:
    """The row axes, with neighbours joined where every tensor's strides allow it."""
    axes: list[_Axis] = []
    for index, size in enumerate(rows):
        if size == 1:
            continue
        steps = {
            slot: tensor.steps[index] if slot.has_rows and tensor.shape else 0
            for slot, tensor in tensors.items()
        }
        if axes and all(axes[-1].steps[slot] == step * size for slot, step in steps.items()):
            size *= axes.pop().size
        axes.append(_Axis(size, steps))
    return axes or [_Axis(1, dict.fromkeys(tensors, 0))]


def _is_aligned(slot: Slot, tensor: Buffer, lead: Slot, axes: list[_Axis], vector: int) -> bool:
    """Whether its address is aligned, and each row starts as far into a vector as the lead's."""
    return (
        _has_classes(slot)
        and tensor.steps[-1:] == (1,)
        and tensor.is_aligned
        and all((axis.steps[slot] - axis.steps[lead]) % vector == 0 for axis in axes)
    )
