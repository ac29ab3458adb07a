"""The launches that some results take. It sees only descriptions of tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from crossent.arrays import primary_inputs
from crossent.formulas.layers import BLOCK, BLOCK_PEAKS, ENOUGH_ROWS, LAYER, PACKED
from crossent.formulas.operands import LOGITS, Array, Kind, Operand, Total, Values, ValueType
from crossent.formulas.program import Program, program_for
from crossent.formulas.schedule import schedule_for
from crossent.formulas.sides import P
from crossent.kernels.gpu import layout
from crossent.kernels.gpu.buffers import Arguments, Buffer
from crossent.kernels.gpu.layout import Launch
from crossent.kernels.gpu.variant import Role, Slot, TotalsJob
from crossent.kernels.sizes import ceil_div, round_up
from crossent.kernels.stages import Results, run_in_stages

_TYPES = {ValueType.WIDE: torch.float64, ValueType.INDEX: torch.int64, ValueType.FLAG: torch.bool}
_MAX_TERMS = 1 << 14
"""The most terms for one program to add up. More are first added up in parts."""


class Passes:
    """Collects the `launches` of a call, and describes the buffers that they write.

    The logits are given, or are given as `PACKED`, or are made from a `LAYER` by the kernel that
    needs them. A kernel that sweeps a layer's logits also packs them, if they are wanted so or if a
    gradient is written next.
    """

    def __init__(self, out: Buffer | None, processors: int) -> None:
        self.out, self.processors = out, processors
        self.launches: list[Launch] = []

    def plan(self, wanted: tuple[Operand, ...], inputs: Values) -> Results:
        self.saves_packed = PACKED in wanted
        if LAYER.hidden in inputs:
            shape = *inputs[LAYER.hidden].shape[:-1], inputs[LAYER.weight].shape[0]
            inputs = {LOGITS: Buffer(torch.bfloat16, shape, (0,) * len(shape)), **inputs}
        measures = tuple(result for result in wanted if result.kind is not Kind.PACKED)
        return run_in_stages(self._plan_rows, self._plan_totals, measures, inputs)

    def _plan_rows(self, program: Program, inputs: Values) -> Results:
        """A `RunRows`. It takes one launch, unless rows are cut into parts or made from a layer."""
        primary = primary_inputs(inputs)[0]
        per_row = _allocate(program.per_row, primary.shape[:-1])
        per_class = {result: self.out or _full(result, inputs) for result in program.per_class}
        results = per_row | per_class
        if not math.prod(primary.shape):
            return results

        launch = self._plan_launch(program, inputs, results)
        if not program.sweeps or (launch.parts == 1 and LAYER.hidden not in inputs):
            self.launches.append(launch)
            return results
        known = dict(inputs)
        packed = Results()
        if self.saves_packed:
            results[PACKED] = self.out or _padded(torch.float16, primary.shape)
        if LAYER.hidden in inputs and (room := results.get(PACKED, results.get(LOGITS.gradient))):
            packed[LOGITS] = known[PACKED] = room.view(torch.float16, primary.shape)
        for sweep in program.sweeps:
            last = per_row if sweep is program.sweeps[-1] else {}
            found = _allocate(sweep, primary.shape[:-1]) | last
            parts = self._gather_in_parts(sweep, known, found, packed)
            known |= {statistic: found[statistic] for statistic in sweep}
            if packed:
                results[BLOCK_PEAKS] = known[BLOCK_PEAKS] = parts[P.peak]
        if per_class:
            self.launches.append(self._plan_launch(program_for(per_class, known), known, per_class))
        return results | {statistic: known[statistic] for statistic in program.statistics}

    def _gather_in_parts(
        self, sweep: tuple[Operand, ...], inputs: Values, results: Values, packed: Results
    ) -> Results:
        """One kernel gathers the statistics of each part, and a second merges them."""
        *rows, classes = primary_inputs(inputs)[0].shape
        gathering = program_for(sweep, inputs.keys() - {s.so_far for s in sweep})  # type: ignore[attr-defined]
        trial = self._plan_launch(gathering, inputs, {})
        parts = _allocate(sweep, (*rows, trial.parts))
        self.launches.append(self._plan_launch(gathering, inputs, parts | packed))

        merging = program_for(results, inputs)
        arguments = _arguments(merging, inputs, results)
        arguments = {s: v for s, v in arguments.items() if s.operand.kind is not Kind.FULL}
        arguments |= {Slot(statistic, Role.PARTS): values for statistic, values in parts.items()}
        self.launches.append(
            layout.plan_merging_launch(arguments, merging, tuple(rows), classes, trial.part_classes)
        )
        return parts

    def _plan_launch(self, program: Program, inputs: Values, results: Values) -> Launch:
        first = next(operand for operand in inputs if operand.is_primary)
        arguments = _arguments(program, inputs, results)
        *rows, classes = inputs[first].shape
        if not program.visits_classes:
            return layout.plan_merging_launch(arguments, program, tuple(rows), classes, classes)
        if PACKED in inputs and not program.sweeps:
            arguments[Slot(LOGITS)] = inputs[PACKED].view(torch.float16, inputs[LOGITS].shape)
            arguments[Slot(P.peak, Role.PARTS)] = inputs[BLOCK_PEAKS]
        elif LAYER.hidden in inputs:
            arguments.pop(Slot(LOGITS), None)
            arguments |= {Slot(o): inputs[o] for o in (*LAYER.parts, ENOUGH_ROWS) if o in inputs}
            return layout.plan_product_launch(arguments, program, self.processors)
        # The first input sets the layout, even of a sweep that reads only the targets.
        return layout.plan_launch(
            {Slot(first): inputs[first]} | arguments, program, self.processors
        )

    def _plan_totals(
        self, terms: Mapping[Total, Buffer], scalars: tuple[Operand, ...], inputs: Values
    ) -> Results:
        """A `Reduce`."""
        count = math.prod(next(iter(terms.values())).shape) if terms else 1
        if count > _MAX_TERMS:
            part = max(_MAX_TERMS // 4, ceil_div(count, _MAX_TERMS))
            sums = _allocate(tuple(terms), (ceil_div(count, part),))
            arguments = _slots(terms, Role.PARTS) | _slots(sums, Role.RESULT)
            self.launches.append(
                layout.plan_totals_launch(arguments, TotalsJob(frozenset(terms)), count, part)
            )
            return self._plan_totals(sums, scalars, inputs)  # type: ignore[arg-type]
        results = _allocate((*terms, *scalars), ())
        given = frozenset((*inputs, *terms))
        reads = {*schedule_for(scalars, given).reads, *scalars} & inputs.keys()
        arguments = _slots({operand: inputs[operand] for operand in sorted(reads)}, Role.INPUT)
        arguments |= _slots(terms, Role.PARTS) | _slots(results, Role.RESULT)
        self.launches.append(
            layout.plan_totals_launch(arguments, TotalsJob(given), count, max(count, 1))
        )
        return results


def _full(result: Operand, inputs: Values) -> Buffer:
    primary: Buffer = primary_inputs(inputs)[0]
    if LAYER.hidden in inputs:
        return _padded(primary.dtype, primary.shape).view(primary.dtype, primary.shape)
    dtype = inputs[result.like].dtype if result.like and result.like in inputs else torch.float32
    return Buffer.dense(dtype, primary.shape, primary.strides)


def _padded(dtype: torch.dtype, shape: tuple[int, ...]) -> Buffer:
    return Buffer.dense(dtype, (shape[0], round_up(shape[1], BLOCK)))


def _arguments(program: Program, inputs: Values, results: Values) -> Arguments:
    given = {operand: inputs[operand] for operand in program.reads}
    return _slots(given, Role.INPUT) | _slots(results, Role.RESULT)


def _slots(values: Mapping[Any, Array], role: Role) -> Arguments:
    return {Slot(operand, role): value for operand, value in values.items()}


def _allocate(results: tuple[Operand, ...], shape: tuple[int, ...]) -> Results:
    return {r: Buffer.dense(_TYPES.get(r.value_type, torch.float32), shape) for r in results}
