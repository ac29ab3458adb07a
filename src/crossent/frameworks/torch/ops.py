"""The kernels as PyTorch operators, which `torch.compile` and other tracers treat as opaque.

They have no derivatives of their own and are given detached tensors; `autograd` wraps them.
Named inputs travel as a list of tensors, a list of numbers and a string of their names.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossent.core.tile import FILL_TYPES, LEADING_INPUTS, Array, Named, Task
from crossent.core.tiling import LinearSettings, Shard
from crossent.frameworks.torch import devices
from crossent.frameworks.torch.arrays import ARRAYS, is_traced
from crossent.frameworks.torch.views import allocate_like, as_array

_NAMED = "Tensor[] tensors, float[] numbers, str names, str measures"
_library: Any = torch.library.Library("crossent", "DEF")  # type: ignore[no-untyped-call]
_library.define(f"rows({_NAMED}, str fill) -> Tensor[]")
_library.define(
    f"linear({_NAMED}, str gradients, SymInt[] shard, str group, SymInt? workspace, "
    "ScalarType? product_type, bool unrounded) -> Tensor[]"
)
_library.define("total(Tensor values, int? axis) -> Tensor")


def run(inputs: Named, task: Task, out: Array = None) -> Named:
    if out is not None and not is_traced():
        results = devices.run(_unpack(*_pack(inputs)), task, out.detach())
        torch.autograd.graph.increment_version(out)
        return results
    found = torch.ops.crossent.rows(*_pack(inputs), " ".join(task.measures), task.fill or "")
    names = task.measures if task.fill is None else (*task.measures, "out")
    results = dict(zip(names, found, strict=True))
    return results if out is None else results | {"out": out.detach().copy_(results["out"])}


def run_linear(
    inputs: Named,
    measures: tuple[str, ...],
    gradients: tuple[str, ...],
    settings: LinearSettings,
    unrounded: bool = False,
) -> Named:
    shard = settings.shard
    found = torch.ops.crossent.linear(
        *_pack(inputs),
        " ".join(measures),
        " ".join(gradients),
        [shard.first_class, shard.all_classes, shard.largest],
        shard.group,
        settings.workspace,
        settings.product_type,
        unrounded,
    )
    return dict(zip([*measures, *[f"{name}_gradient" for name in gradients]], found, strict=True))


def _pack(inputs: Named) -> tuple[list[Tensor], list[float], str]:
    tensors = {name: v.detach() for name, v in inputs.items() if isinstance(v, Tensor)}
    numbers = {name: v for name, v in inputs.items() if not isinstance(v, Tensor)}
    return [*tensors.values()], [*numbers.values()], " ".join([*tensors, *numbers])


def _unpack(tensors: Sequence[Tensor], numbers: Sequence[float], names: str) -> Named:
    return dict(zip(names.split(), [*tensors, *numbers], strict=True))


def _rows(
    tensors: list[Tensor], numbers: list[float], names: str, measures: str, fill: str
) -> list[Tensor]:
    task = Task(tuple(measures.split()), fill or None)
    return [*devices.run(_unpack(tensors, numbers, names), task).values()]


def _rows_shapes(
    tensors: list[Tensor], numbers: list[float], names: str, measures: str, fill: str
) -> list[Tensor]:
    inputs = _unpack(tensors, numbers, names)
    leading = [inputs[name] for name in LEADING_INPUTS if name in inputs]
    filled = [allocate_like(leading[0], inputs[FILL_TYPES[fill]].dtype)] if fill else []
    return _per_row(leading, measures) + filled


def _linear(
    tensors: list[Tensor],
    numbers: list[float],
    names: str,
    measures: str,
    gradients: str,
    shard: list[int],
    group: str,
    workspace: int | None,
    product_type: torch.dtype | None,
    unrounded: bool,
) -> list[Tensor]:
    settings = LinearSettings(Shard(shard[0], shard[1], shard[2], group), workspace, product_type)
    inputs = _unpack(tensors, numbers, names)
    wanted = tuple(measures.split()), tuple(gradients.split())
    return [*devices.run_linear(inputs, *wanted, settings, unrounded).values()]


def _linear_shapes(
    tensors: list[Tensor],
    numbers: list[float],
    names: str,
    measures: str,
    gradients: str,
    *settings: object,
) -> list[Tensor]:
    inputs, unrounded = _unpack(tensors, numbers, names), settings[-1]
    factors = [
        inputs[name] for name in ("hidden", "weight", "q_hidden", "q_weight") if name in inputs
    ]
    dtype = ARRAYS.result_type(*factors) if unrounded else None
    by = [inputs[name] for name in gradients.split()]
    return _per_row(factors, measures) + [like.new_empty(like.shape, dtype=dtype) for like in by]


def _per_row(leading: list[Tensor], measures: str) -> list[Tensor]:
    dtype, first = ARRAYS.result_type(*leading), leading[0]
    return [
        first.new_empty(first.shape[:-1], dtype=torch.int64 if name == "argmax" else dtype)
        for name in measures.split()
    ]


def _total(values: Tensor, axis: int | None) -> Tensor:
    # PyTorch's own sum on the CPU depends on the thread count, and first copies to float64.
    total = np.add.reduce(as_array(values), axis, np.float64)
    return torch.from_numpy(np.asarray(total, order="C"))


def _total_shape(values: Tensor, axis: int | None) -> Tensor:
    return values.sum(axis, dtype=torch.float64).contiguous()


for _name, _kernel, _shapes in (
    ("rows", _rows, _rows_shapes),
    ("linear", _linear, _linear_shapes),
    ("total", _total, _total_shape),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"crossent::{_name}", _shapes, lib=_library)
