"""Plans the launch of one kernel on tensors of any shape and strides, without a copy."""

import math
from collections.abc import Collection
from typing import NamedTuple

from crossent.formulas.layers import LAYER
from crossent.formulas.operands import LOGITS, Q_LOGITS, Kind
from crossent.formulas.program import Program
from crossent.formulas.sides import P
from crossent.kernels.gpu import blocks
from crossent.kernels.gpu.blocks import VECTOR_BYTES, BlockShape
from crossent.kernels.gpu.buffers import Arguments, Buffer, Description
from crossent.kernels.gpu.variant import NUMBER, GpuVariant, Parameter, Role, Slot, TotalsJob
from crossent.kernels.sizes import ceil_div, joined_axes


class Launch(NamedTuple):
    """One launch of a kernel."""

    variant: GpuVariant
    grid: tuple[int, int]
    values: tuple[Description, ...]
    """What is passed for each of `GpuVariant.arguments`."""
    integers: tuple[int, ...]
    """What is passed for each of `GpuVariant.parameters`."""

    @property
    def part_classes(self) -> int:
        return self.integers[1]

    @property
    def parts(self) -> int:
        """Into how many parts each row is cut."""
        return ceil_div(self.integers[0], self.part_classes)


class _Axis(NamedTuple):
    size: int
    strides: dict[Slot, int]
    """Each tensor's stride."""


class _RowAxes:
    """The row axes that a kernel's arguments share, with the one that blocks run along last."""

    def __init__(
        self, values: Arguments, rows: tuple[int, ...], primary: Slot | None = None
    ) -> None:
        self.values, self.primary = values, primary
        self.tensors = {slot: one for slot, one in values.items() if isinstance(one, Buffer)}
        self.class_strides = {
            slot: tensor.strides[-1] if len(tensor.shape) > len(rows) * slot.has_rows else 0
            for slot, tensor in self.tensors.items()
        }
        axes = _row_axes(self.tensors, rows)
        columns = [
            a
            for a in axes
            if primary and a.strides[primary] == 1 and self.class_strides[primary] != 1
        ]
        self.are_adjacent = bool(columns)
        last = columns[0] if columns else max(axes, key=lambda axis: axis.size)
        self.axes = [*(axis for axis in axes if axis is not last), last]

    def count_programs(self, shape: BlockShape) -> int:
        *outer, last = (axis.size for axis in self.axes)
        return math.prod(outer) * ceil_div(last, shape.rows)

    def launch(
        self,
        job: Program | TotalsJob,
        shape: BlockShape,
        grid: tuple[int, int],
        classes: tuple[int, int],
        aligned: Collection[Slot] = (),
    ) -> Launch:
        """`classes` are the lengths of a row and of a part."""
        arguments = tuple(
            Parameter(
                slot,
                str(self.tensors[slot].dtype).removeprefix("torch."),
                adjacent_rows=self.are_adjacent and self.axes[-1].strides[slot] == 1,
                adjacent_classes=_has_classes(slot) and self.class_strides[slot] == 1,
                aligned=slot in aligned,
            )
            if slot in self.tensors
            else Parameter(slot, NUMBER)
            for slot in self.values
        )
        integers = [*classes, *(axis.size for axis in self.axes)]
        for slot in self.tensors:
            integers += *(axis.strides[slot] for axis in self.axes), self.class_strides[slot]
        variant = GpuVariant(job, shape, len(self.axes), arguments, self.primary)
        return Launch(variant, grid, (*self.values.values(),), (*integers,))


def plan_launch(values: Arguments, program: Program, processors: int) -> Launch:
    """The launch of a kernel that reads rows of classes. The first argument has them."""
    primary, first = next(iter(values.items()))
    assert isinstance(first, Buffer)
    rows = _RowAxes(values, first.shape[:-1], primary)
    classes = first.shape[-1]
    vector = VECTOR_BYTES // first.dtype.itemsize
    read = [slot for slot in rows.tensors if _has_classes(slot) and slot.role is Role.INPUT]
    arrays = len(read) + max(len(program.per_class) - 1, 0)
    aligned = {
        slot
        for slot, tensor in rows.tensors.items()
        if _is_aligned(slot, tensor, primary, rows.axes, vector)
    }
    if rows.are_adjacent:
        shape = blocks.for_adjacent_rows(classes, arrays)
    else:
        shape = blocks.for_adjacent_classes(
            classes,
            first.dtype.itemsize,
            arrays,
            aligned=primary in aligned,
            whole_vectors=all(
                n % vector == 0 for n in (classes, *(a.strides[primary] for a in rows.axes))
            ),
            gathers=bool(program.sweeps),
            writes=bool(program.per_class),
            is_light=arrays == 1
            and len(program.statistics) <= 3
            and primary.operand is LOGITS
            and P.inverse_cap not in program.given,
        )
    programs = rows.count_programs(shape)
    is_exact = program.sweeps and Q_LOGITS in program.given and first.dtype.itemsize == 4
    max_iterations = blocks.MAX_EXACT_ITERATIONS if is_exact else blocks.MAX_ITERATIONS
    part = blocks.part_classes(shape, classes, programs, processors, max_iterations)
    grid = programs, ceil_div(classes, part)
    return rows.launch(program, shape, grid, (classes, part), aligned if shape.vector > 1 else ())


def plan_product_launch(values: Arguments, program: Program, processors: int) -> Launch:
    """The launch of a kernel that makes its logits from a layer. Each of its blocks is a part."""
    primary = Slot(LAYER.hidden)
    hidden, weight = (values[Slot(part)] for part in LAYER.parts[:2])
    assert isinstance(hidden, Buffer)
    assert isinstance(weight, Buffer)
    rows = _RowAxes(values, hidden.shape[:1], primary)
    classes = weight.shape[0]
    shape = blocks.for_product(classes)
    tiles = rows.count_programs(shape) * ceil_div(classes, shape.width)
    grid = min(tiles, processors), 1
    return rows.launch(program, shape, grid, (classes, shape.width))


def plan_merging_launch(
    values: Arguments, program: Program, sizes: tuple[int, ...], classes: int, part: int
) -> Launch:
    """The launch of a kernel that visits no classes, but may merge their parts' statistics."""
    rows = _RowAxes(values, sizes)
    shape = blocks.MERGING if program.sweeps else blocks.ROWS
    return rows.launch(program, shape, (rows.count_programs(shape), 1), (classes, part))


def plan_totals_launch(values: Arguments, job: TotalsJob, terms: int, part: int) -> Launch:
    """The launch of a kernel that adds up totals. Their terms take the place of a row's classes."""
    grid = 1, max(ceil_div(terms, part), 1)
    return _RowAxes(values, ()).launch(job, blocks.TOTALS, grid, (terms, part))


def _has_classes(slot: Slot) -> bool:
    return slot.is_full or slot.operand.kind is Kind.PER_CLASS


def _row_axes(tensors: dict[Slot, Buffer], rows: tuple[int, ...]) -> list[_Axis]:
    """The row axes, with neighbours joined where every tensor's strides allow it."""
    strides = [
        tensor.strides if slot.has_rows and tensor.shape else (0,) * len(rows)
        for slot, tensor in tensors.items()
    ]
    axes = [
        _Axis(size, dict(zip(tensors, on_axis, strict=True)))
        for size, on_axis in joined_axes(rows, strides)
    ]
    return axes or [_Axis(1, dict.fromkeys(tensors, 0))]


def _is_aligned(slot: Slot, tensor: Buffer, primary: Slot, axes: list[_Axis], vector: int) -> bool:
    """Whether its address is aligned, and its rows start as far into a vector as the primary's."""
    return (
        _has_classes(slot)
        and tensor.strides[-1:] == (1,)
        and tensor.is_aligned
        and all((axis.strides[slot] - axis.strides[primary]) % vector == 0 for axis in axes)
    )
