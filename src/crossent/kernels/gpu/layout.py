"""Fits tensors of any shape and strides to a kernel, without a copy."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crossent.formulas.operands import Kind
from crossent.formulas.program import Program
from crossent.formulas.sides import P
from crossent.kernels.gpu import blocks
from crossent.kernels.gpu.blocks import VECTOR_BYTES
from crossent.kernels.gpu.frame import NUMBER, Argument, Role, Slot, Totals, Variant
from crossent.kernels.stages import remember


class Launch(NamedTuple):
    variant: Variant
    programs: int
    """For each part of the classes."""
    integers: tuple[int, ...]
    """The sizes and steps of `Variant.parameters`."""


class _Axis(NamedTuple):
    size: int
    steps: dict[Slot, int]
    """Each tensor's stride."""


_plans: dict[Any, Launch] = {}


def plan(values: dict[Slot, Any], job: Program | Totals, rows: tuple[int, ...]) -> Launch:
    """The kernel for these arguments. Those with rows have these axes, and may have one more."""
    described = [
        (slot, value.dtype, value.shape, value.stride(), value.data_ptr() % VECTOR_BYTES)
        if isinstance(value, Tensor)
        else slot
        for slot, value in values.items()
    ]
    key = (job, rows, *described)
    # Planning takes longer than a small kernel does.
    launch = _plans.get(key)
    if launch is None:
        remember(_plans, key, launch := _fit(values, job, rows))
    return launch


def _fit(values: dict[Slot, Any], job: Program | Totals, rows: tuple[int, ...]) -> Launch:
    tensors = {slot: value for slot, value in values.items() if isinstance(value, Tensor)}
    class_steps = {
        slot: tensor.stride(-1) if tensor.dim() > len(rows) * slot.has_rows else 0
        for slot, tensor in tensors.items()
    }
    full = [slot for slot in tensors if slot.is_full]
    lead = next((slot for slot in full if slot.operand.like or slot.operand.leads), None)
    axes = _row_axes(tensors, rows)
    columns = [a for a in axes if lead and a.steps[lead] == 1 and class_steps[lead] != 1]
    last = columns[0] if columns else max(axes, key=lambda axis: axis.size)
    axes = [*(axis for axis in axes if axis is not last), last]

    shape, aligned = blocks.TOTALS, set()
    if isinstance(job, Program) and lead is None:
        shape = blocks.MERGING if job.sweeps else blocks.ROWS
    elif isinstance(job, Program) and lead is not None:
        classes, itemsize = tensors[lead].shape[-1], tensors[lead].itemsize
        vector = VECTOR_BYTES // itemsize
        read = [slot for slot in tensors if _has_classes(slot) and slot.role is Role.INPUT]
        arrays = len(read) + max(len(job.per_class) - 1, 0)
        aligned = {slot for slot in tensors if _is_aligned(slot, tensors[slot], lead, axes, vector)}
        if columns:
            shape = blocks.for_adjacent_rows(classes, arrays)
        else:
            shape = blocks.for_adjacent_classes(
                classes,
                itemsize,
                arrays,
                aligned=lead in aligned,
                whole=all(n % vector == 0 for n in (classes, *(a.steps[lead] for a in axes))),
                rereads=bool(job.per_class and job.sweeps),
                light=arrays == 1 and len(job.statistics) <= 3 and P.squeeze not in job.given,
            )

    arguments = tuple(
        Argument(
            slot,
            str(value.dtype).removeprefix("torch."),
            adjacent_rows=bool(columns) and last.steps[slot] == 1,
            adjacent_classes=_has_classes(slot) and class_steps[slot] == 1,
            aligned=shape.vector > 1 and slot in aligned,
        )
        if slot in tensors
        else Argument(slot, NUMBER)
        for slot, value in values.items()
    )
    sizes = [axis.size for axis in axes]
    steps = [n for slot in tensors for n in (*(a.steps[slot] for a in axes), class_steps[slot])]
    programs = math.prod(sizes[:-1]) * -(-last.size // shape.rows)
    return Launch(Variant(job, shape, len(axes), arguments, lead), programs, (*sizes, *steps))


def _has_classes(slot: Slot) -> bool:
    return slot.is_full or slot.operand.kind is Kind.PER_CLASS


def _row_axes(tensors: dict[Slot, Tensor], rows: tuple[int, ...]) -> list[_Axis]:
    """The row axes, with neighbours joined where every tensor's strides allow it."""
    axes: list[_Axis] = []
    for index, size in enumerate(rows):
        if size == 1:
            continue
        steps = {
            slot: tensor.stride(index) if slot.has_rows and tensor.dim() else 0
            for slot, tensor in tensors.items()
        }
        if axes and all(axes[-1].steps[slot] == step * size for slot, step in steps.items()):
            size *= axes.pop().size
        axes.append(_Axis(size, steps))
    return axes or [_Axis(1, dict.fromkeys(tensors, 0))]


def _is_aligned(slot: Slot, tensor: Tensor, lead: Slot, axes: list[_Axis], vector: int) -> bool:
    """Whether its address is aligned, and each row starts as far into a vector as the lead's."""
    return (
        _has_classes(slot)
        and tensor.stride(-1) == 1
        and tensor.data_ptr() % VECTOR_BYTES == 0
        and all((axis.steps[slot] - axis.steps[lead]) % vector == 0 for axis in axes)
    )
