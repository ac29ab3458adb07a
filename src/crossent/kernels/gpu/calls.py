"""Launches the kernels of a call, on logits of up to 32 bits. Nothing here waits for the device."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from crossent.arrays import leaders
from crossent.formulas.operands import LOGITS, Holds, Kind, Operand, Total, Values
from crossent.formulas.program import Program, program_for
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import BY_CLASS
from crossent.kernels.gpu import blocks, kernel
from crossent.kernels.gpu.frame import Role, Slot, Totals
from crossent.kernels.gpu.layout import Launch, plan
from crossent.kernels.stages import Results, run_in_stages

Arguments = dict[Slot, Any]

_TYPES = {Holds.WIDE: torch.float64, Holds.INDEX: torch.int64, Holds.FLAG: torch.bool}
_MOST_TERMS = 1 << 16
"""For one program to add up. PyTorch's sum takes more over the whole device."""


def run(wanted: tuple[Operand, ...], inputs: Values, out: Tensor | None = None) -> Results:
    """A `Run`, whose full-size result goes to `out` if that is given."""
    lead = leaders(inputs)[0]
    if out is not None:
        inputs = {operand: _safe_from(out, operand, value) for operand, value in inputs.items()}
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(lead.device) if lead.is_cuda else nullcontext():
        return run_in_stages(partial(_run_rows, out), _reduce, wanted, inputs)


def _run_rows(out: Tensor | None, program: Program, inputs: Values) -> Results:
    lead = leaders(inputs)[0]
    rows, classes = lead.shape[:-1], lead.shape[-1]
    results = _allocate(program.per_row, lead, rows)
    for result in program.per_class:
        dtype = (
            inputs[result.like].dtype if result.like and result.like in inputs else torch.float32
        )
        order = torch.contiguous_format if 0 in lead.stride() else torch.preserve_format
        results[result] = (
            torch.empty_like(lead, dtype=dtype, memory_format=order) if out is None else out
        )
    if not lead.numel():
        return results

    arguments = _arguments(program, inputs, results)
    launch = plan(arguments, program, rows)
    part = _part_classes(launch, lead) if program.visits_classes else classes
    if part >= classes or not program.sweeps:
        _launch(launch, arguments, classes, part)
        return results
    known = dict(inputs)
    for sweep in program.sweeps:
        per_row = {r: results[r] for r in program.per_row} if sweep is program.sweeps[-1] else {}
        found = _allocate(sweep, lead, rows) | per_row
        _measure_in_parts(sweep, known, found)
        known |= {statistic: found[statistic] for statistic in sweep}
    for statistic in program.statistics:
        results[statistic] = known[statistic]
    if program.per_class:
        filling = program_for(program.per_class, known)
        arguments = _arguments(filling, known, {r: results[r] for r in program.per_class})
        launch = plan(arguments, filling, rows)
        _launch(launch, arguments, classes, _part_classes(launch, lead))
    return results


def _measure_in_parts(sweep: tuple[Any, ...], inputs: Values, results: Values) -> None:
    """One kernel gathers the statistics of each part, and a second merges them."""
    lead = leaders(inputs)[0]
    rows, classes = lead.shape[:-1], lead.shape[-1]
    gathering = program_for(sweep, inputs.keys() - {statistic.so_far for statistic in sweep})
    part = _part_classes(plan(_arguments(gathering, inputs, {}), gathering, rows), lead)
    parts = _allocate(sweep, lead, (*rows, -(-classes // part)))
    arguments = _arguments(gathering, inputs, parts)
    _launch(plan(arguments, gathering, rows), arguments, classes, part)

    merging = program_for(results, inputs)
    arguments = _arguments(merging, inputs, results)
    arguments = {s: v for s, v in arguments.items() if s.operand.kind is not Kind.FULL}
    arguments |= {Slot(statistic, Role.PARTS): values for statistic, values in parts.items()}
    _launch(plan(arguments, merging, rows), arguments, classes, part)


def _reduce(terms: Mapping[Total, Tensor], scalars: tuple[Operand, ...], inputs: Values) -> Results:
    results = _allocate((*terms, *scalars), leaders(inputs)[0], ())
    flat = {
        total: values.sum(dtype=torch.float64)[None]
        if values.numel() > _MOST_TERMS
        else values.view(-1)
        for total, values in terms.items()
    }
    given = frozenset((*inputs, *terms))
    reads = {*schedule_for(scalars, given).reads, *scalars} & inputs.keys()
    arguments: Arguments = {Slot(operand): inputs[operand] for operand in sorted(reads)}
    arguments |= {Slot(total, Role.PARTS): values for total, values in flat.items()}
    arguments |= {Slot(result, Role.RESULT): value for result, value in results.items()}
    count = len(next(iter(flat.values()))) if flat else 1
    launch = plan(arguments, Totals(given), (count,))
    _launch(launch._replace(programs=1), arguments, 1, 1)
    return results


def _arguments(program: Program, inputs: Values, results: Values) -> Arguments:
    # The logits set the layout, even of a sweep that reads only the targets.
    reads = (*[LOGITS] * program.visits_classes, *program.reads)
    given = {Slot(operand): inputs[operand] for operand in reads}
    return given | {Slot(result, Role.RESULT): value for result, value in results.items()}


def _launch(launch: Launch, arguments: Arguments, classes: int, part: int) -> None:
    grid = (launch.programs, -(-classes // part) if launch.variant.lead else 1)
    kernel.launch(launch.variant, grid, [*arguments.values(), classes, part, *launch.integers])


def _part_classes(launch: Launch, lead: Tensor) -> int:
    shape, processors = launch.variant.shape, count_processors(lead.device)
    return blocks.part_classes(shape, lead.shape[-1], launch.programs, processors)


@cache
def count_processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _allocate(results: tuple[Operand, ...], like: Tensor, shape: tuple[int, ...]) -> Results:
    return {r: like.new_empty(shape, dtype=_TYPES.get(r.holds, torch.float32)) for r in results}


def _safe_from(out: Tensor, operand: Operand, value: Any) -> Any:
    """Kernels read an element before they write it, so only a shifted overlap needs a copy."""
    if not isinstance(value, Tensor):
        return value
    low, high = (value, out) if value.data_ptr() <= out.data_ptr() else (out, value)
    if _end(low) <= high.data_ptr():
        return value
    is_out = operand.kind in BY_CLASS and _placement(value) == _placement(out)
    return value if is_out else value.detach().clone()


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _end(tensor: Tensor) -> int:
    """The address after its last element."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.data_ptr() + tensor.itemsize * (1 + sum([(n - 1) * step for n, step in steps]))
