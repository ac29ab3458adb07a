"""The GPU back end: Triton kernels on PyTorch tensors. Nothing here waits for the device."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from crossent.core.measures import statistics_for, statistics_for_gradient
from crossent.core.tile import Named, Task
from crossent.kernels.gpu import blocks, kernel
from crossent.kernels.gpu.frame import INDICES, PARTS, PER_CLASS, RESULT
from crossent.kernels.gpu.layout import Launch, plan


def run(inputs: Named, task: Task, out: Tensor | None = None) -> Named:
    """The task's measures of logits of up to 32 bits. Its full-size result goes to `out`."""
    logits = inputs["logits"]
    results = _allocate(task.measures, logits, logits.shape[:-1])
    if not logits.numel():
        return results
    filled = {}
    if out is not None:
        filled = {"out": out}
        inputs = {name: _safe_from(out, name, value) for name, value in inputs.items()}
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(logits.device) if logits.is_cuda else nullcontext():
        _run(inputs, task, results, filled)
    return results


def _run(inputs: Named, task: Task, results: Named, filled: Named) -> None:
    logits = inputs["logits"]
    values = inputs | filled | _prefixed(RESULT, results)
    launch = plan(values, task, logits.shape[:-1])
    part = _part_classes(launch, logits)
    if part >= logits.shape[-1] or "peak" in inputs:
        _launch(launch, values, logits.shape[-1], part)
        return
    kept = statistics_for_gradient(name[2:] for name in inputs if name[:2] == "d_")
    statistics = _allocate(kept if filled else (), logits, logits.shape[:-1]) | results
    _measure_in_parts(inputs, statistics, task.part)
    if filled:
        _run(inputs | {name: statistics[name] for name in kept}, Task(fill=task.fill), {}, filled)


def _measure_in_parts(inputs: Named, results: Named, is_part: bool) -> None:
    """One kernel gathers the statistics of each part, and a second merges them."""
    logits = inputs["logits"]
    rows, classes = logits.shape[:-1], logits.shape[-1]
    inputs = {name: value for name, value in inputs.items() if name[:2] != "d_"}
    gathering = Task(statistics_for(results), part=True)
    part = _part_classes(plan(inputs, gathering, rows), logits)
    parts = _allocate(gathering.measures, logits, (*rows, -(-classes // part)))
    values = inputs | _prefixed(RESULT, parts)
    _launch(plan(values, gathering, rows), values, classes, part)

    per_row = {name: value for name, value in inputs.items() if name not in PER_CLASS}
    values = per_row | _prefixed(PARTS, parts) | _prefixed(RESULT, results)
    _launch(plan(values, Task(tuple(results), part=is_part), rows), values, classes, part)


def _launch(launch: Launch, values: Named, classes: int, part: int) -> None:
    grid = (launch.programs, -(-classes // part) if "logits" in values else 1)
    kernel.launch(launch.variant, grid, [*values.values(), classes, part, *launch.integers])


def _part_classes(launch: Launch, logits: Tensor) -> int:
    shape, processors = launch.variant.shape, count_processors(logits.device)
    return blocks.part_classes(shape, logits.shape[-1], launch.programs, processors)


@cache
def count_processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _allocate(names: tuple[str, ...], like: Tensor, shape: tuple[int, ...]) -> Named:
    return {
        name: like.new_empty(shape, dtype=torch.int64 if name in INDICES else torch.float32)
        for name in names
    }


def _prefixed(prefix: str, values: Named) -> Named:
    return {prefix + name: value for name, value in values.items()}


def _safe_from(out: Tensor, name: str, value: Any) -> Any:
    """Kernels read an element before they write it, so only a shifted overlap needs a copy."""
    if not isinstance(value, Tensor):
        return value
    low, high = (value, out) if value.data_ptr() <= out.data_ptr() else (out, value)
    if _end(low) <= high.data_ptr():
        return value
    return value if name in PER_CLASS and _placement(value) == _placement(out) else value.clone()


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _end(tensor: Tensor) -> int:
    """The address after its last element."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.data_ptr() + tensor.itemsize * (1 + sum([(n - 1) * step for n, step in steps]))
