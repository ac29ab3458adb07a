"""Runs kernels on arrays of any strides. What fits no kernel is copied, a piece at a time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from crossent.arrays import is_number, leaders
from crossent.formulas.operands import Array, Kind, Operand, Values
from crossent.formulas.program import Program
from crossent.formulas.scopes import BY_CLASS
from crossent.kernels.cpu.launch import Launch, Misfit
from crossent.kernels.cpu.memory import Memory, dense_steps
from crossent.kernels.stages import Kernel, Results, reduce_with, remember, run_in_stages

_PIECE_ELEMENTS = 1 << 20

_kernels: dict[Any, Kernel] = {}


def run(memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
    """A `Run`, whose full-size result goes to `out` if that is given."""
    return kernel_for(memory, wanted, inputs, out)(inputs, out)


def kernel_for(memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
    """For any arrays that have the layouts of these, or the same with other rows."""
    layout = memory.layout
    layouts = [None if is_number(value) else layout(value) for value in inputs.values()]
    key = (memory, wanted, None if out is None else layout(out), *inputs, *layouts)
    kernel = _kernels.get(key)
    if kernel is None:
        kernel = _fit(memory, wanted, inputs, out)
        if out is not None:
            kernel = _Overlaps(memory, kernel, wanted, inputs, out)
        remember(_kernels, key, kernel)
    return kernel


def _fit(memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
    try:
        return Launch(memory, wanted, inputs, out, refit=partial(run, memory, wanted))
    except Misfit as misfit:
        shape = leaders(inputs)[0].shape
        is_full = any(operand is None or operand.kind is Kind.FULL for operand in misfit.operands)
        if is_full and math.prod(shape) > max(_PIECE_ELEMENTS, shape[-1]):
            return partial(_run_in_pieces, memory, wanted)
        # Results are laid out like the first input, so that one must be copied with the rest.
        lead = [next(operand for operand in inputs if operand.leads)] if is_full else []
        return partial(_run_on_copies, memory, wanted, {*misfit.operands, *lead})


def _run_on_copies(
    memory: Memory, wanted: tuple[Operand, ...], copied: Any, inputs: Values, out: Array
) -> Results:
    inputs = {o: memory.copy(value) if o in copied else value for o, value in inputs.items()}
    if None not in copied:
        return run(memory, wanted, inputs, out)
    spare = memory.copy(out)
    results = run(memory, wanted, inputs, spare)
    out[...] = spare
    return {result: out if value is spare else value for result, value in results.items()}


def _run_in_pieces(
    memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array
) -> Results:
    shape = tuple(leaders(inputs)[0].shape)

    def allocate(result: Operand) -> Array:
        if result.kind in BY_CLASS and out is not None:
            return out
        sizes = shape if result.kind in BY_CLASS else shape[:-1]
        return memory.allocator(sizes, dense_steps(sizes), memory.result_type(result, inputs))()

    def run_rows(program: Program, known: Values) -> Results:
        results = {result: allocate(result) for result in (*program.per_row, *program.per_class)}
        for index in _pieces(shape):
            piece = {operand: _cut(operand, value, index) for operand, value in known.items()}
            for result, value in run(memory, tuple(results), piece).items():
                results[result][index] = value
        return results

    return run_in_stages(run_rows, reduce_with(partial(run, memory)), wanted, inputs)


def _cut(operand: Operand, value: Array, index: tuple[Any, ...]) -> Array:
    has_rows = operand.kind in (Kind.FULL, Kind.PER_ROW) and not is_number(value) and value.ndim
    return value[index] if has_rows else value


def _pieces(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into runs of whole rows, of about `_PIECE_ELEMENTS` each."""
    if len(shape) == 2 or math.prod(shape[1:]) <= _PIECE_ELEMENTS:
        step = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _pieces(shape[1:]))


class _Overlaps:
    """Kernels read an element before they write it, so only a shifted overlap needs a copy."""

    def __init__(
        self,
        memory: Memory,
        kernel: Kernel,
        wanted: tuple[Operand, ...],
        inputs: Values,
        out: Array,
    ) -> None:
        self.memory, self.kernel, self.wanted = memory, kernel, wanted
        self.out, self.inputs = self._extent(out), []
        for operand, value in inputs.items():
            if not is_number(value):
                alike = operand.kind is Kind.FULL and memory.layout(value) == memory.layout(out)
                self.inputs.append((operand, *self._extent(value), alike))

    def _extent(self, array: Array) -> tuple[int, int]:
        """Where its bytes start from its address, and their length; 0 if that is its `nbytes`."""
        strides = self.memory.byte_strides(array) or getattr(array, "strides", ())
        spans = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        length = sum(map(abs, spans)) + array.itemsize
        return sum(span for span in spans if span < 0), 0 if length == array.nbytes else length

    def __call__(self, inputs: Values, out: Array) -> Results:
        address, (offset, length) = self.memory.address, self.out
        start = address(out) + offset
        end = start + (length or out.nbytes)
        for operand, offset, length, alike in self.inputs:
            if alike and inputs[operand] is out:
                continue
            first = address(value := inputs[operand]) + offset
            overlaps = first < end and start < first + (length or value.nbytes)
            if overlaps and not (alike and first == start) and 0 not in out.shape:
                safe = {**inputs, operand: self.memory.copy(value)}
                return run(self.memory, self.wanted, safe, out)
        return self.kernel(inputs, out)
