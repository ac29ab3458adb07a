"""Fits tensors of any shape and strides to a kernel, without a copy."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crossent.core.tile import Named, Task
from crossent.kernels.gpu import blocks
from crossent.kernels.gpu.blocks import VECTOR_BYTES
from crossent.kernels.gpu.frame import NUMBER, PER_CLASS, Argument, Variant

_MOST_PLANS = 4096


class Launch(NamedTuple):
    variant: Variant
    programs: int
    """For each part of the classes."""
    integers: tuple[int, ...]
    """The sizes and steps of `Variant.parameters`."""


class _Axis(NamedTuple):
    size: int
    steps: dict[str, int]
    """Each tensor's stride."""


_plans: dict[Any, Launch] = {}


def plan(values: Named, task: Task, rows: tuple[int, ...]) -> Launch:
    """The kernel for these arguments. Tensors have the axes `rows`, and may have one more."""
    described = [
        (name, value.dtype, value.shape, value.stride(), value.data_ptr() % VECTOR_BYTES)
        if isinstance(value, Tensor)
        else name
        for name, value in values.items()
    ]
    key = (task, *described)
    # Planning takes longer than a small kernel does.
    launch = _plans.get(key)
    if launch is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        launch = _plans[key] = _fit(values, task, rows)
    return launch


def _fit(values: Named, task: Task, rows: tuple[int, ...]) -> Launch:
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    class_steps = {
        name: tensor.stride(-1) if tensor.dim() > len(rows) or name == "class_weights" else 0
        for name, tensor in tensors.items()
    }
    axes = _row_axes(tensors, rows)
    columns = [a for a in axes if a.steps.get("logits") == 1 and class_steps["logits"] != 1]
    last = columns[0] if columns else max(axes, key=lambda axis: axis.size)
    axes = [*(axis for axis in axes if axis is not last), last]

    shape, aligned = blocks.MERGING, set()
    if "logits" in tensors:
        logits = tensors["logits"]
        classes, vector = logits.shape[-1], VECTOR_BYTES // logits.itemsize
        arrays = sum(name in PER_CLASS and name != "out" for name in tensors)
        aligned = {name for name in tensors if _is_aligned(name, tensors[name], axes, vector)}
        if columns:
            shape = blocks.for_adjacent_rows(classes, arrays)
        else:
            shape = blocks.for_adjacent_classes(
                classes,
                logits.itemsize,
                arrays,
                aligned="logits" in aligned,
                whole=all(n % vector == 0 for n in (classes, *(a.steps["logits"] for a in axes))),
                rereads=task.fill is not None and "peak" not in values,
                light=arrays == 1 and len(task.measures) < 2 and "squeeze" not in values,
            )

    arguments = tuple(
        Argument(
            name,
            str(value.dtype).removeprefix("torch."),
            adjacent_rows=bool(columns) and last.steps[name] == 1,
            adjacent_classes=name in PER_CLASS and class_steps[name] == 1,
            aligned=shape.vector > 1 and name in aligned,
        )
        if name in tensors
        else Argument(name, NUMBER)
        for name, value in values.items()
    )
    sizes = [axis.size for axis in axes]
    steps = [n for name in tensors for n in (*(a.steps[name] for a in axes), class_steps[name])]
    programs = math.prod(sizes[:-1]) * -(-last.size // shape.rows)
    return Launch(Variant(task, shape, len(axes), arguments), programs, (*sizes, *steps))


def _row_axes(tensors: dict[str, Tensor], rows: tuple[int, ...]) -> list[_Axis]:
    """The row axes, with neighbours joined where every tensor's strides allow it."""
    axes: list[_Axis] = []
    for index, size in enumerate(rows):
        if size == 1:
            continue
        steps = {
            name: 0 if name == "class_weights" else tensor.stride(index)
            for name, tensor in tensors.items()
        }
        if axes and all(axes[-1].steps[name] == step * size for name, step in steps.items()):
            size *= axes.pop().size
        axes.append(_Axis(size, steps))
    return axes or [_Axis(1, dict.fromkeys(tensors, 0))]


def _is_aligned(name: str, tensor: Tensor, axes: list[_Axis], vector: int) -> bool:
    """Whether its address is aligned, and each row starts as far into a vector as the logits'."""
    return (
        name in PER_CLASS
        and tensor.stride(-1) == 1
        and tensor.data_ptr() % VECTOR_BYTES == 0
        and all((axis.steps[name] - axis.steps["logits"]) % vector == 0 for axis in axes)
    )
