"""Runs kernels on arrays of any strides. What no kernel takes is copied, a piece at a time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from crossent.arrays import is_number, primary_inputs
from crossent.formulas.operands import Array, Kind, Operand, Values
from crossent.formulas.program import Program
from crossent.formulas.scopes import BY_CLASS
from crossent.kernels.cache import cached_kernel
from crossent.kernels.cpu.launch import BoundKernel, UnsupportedLayout
from crossent.kernels.cpu.memory import Memory
from crossent.kernels.overlap import OverlapCheck
from crossent.kernels.sizes import dense_strides
from crossent.kernels.stages import Kernel, Results, reduce_with, run_in_stages

_PIECE_ELEMENTS = 1 << 20


def run(memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
    """A `Run`, whose full-size result goes to `out` if that is given."""
    return kernel_for(memory, wanted, inputs, out)(inputs, out)


def kernel_for(memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
    """The kernel for any arrays that have the layouts of these, or the same with other rows."""
    return cached_kernel(_new_kernel, memory, memory.layout, wanted, inputs, out)


def _new_kernel(memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
    kernel = _kernel_or_copies(memory, wanted, inputs, out)
    if out is None:
        return kernel

    def byte_strides(array: Array) -> Sequence[int]:
        return memory.byte_strides(array) or getattr(array, "strides", ())

    overlap = OverlapCheck(inputs, out, memory.address, byte_strides)

    def run_checked(inputs: Values, out: Array) -> Results:
        if overlapping := overlap.inputs_to_copy(inputs, out):
            return _run_on_copies(memory, wanted, overlapping, inputs, out)
        return kernel(inputs, out)

    return run_checked


def _kernel_or_copies(
    memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array
) -> Kernel:
    """A compiled kernel; or, if none takes these layouts, one that copies the arrays first."""
    try:
        return BoundKernel(memory, wanted, inputs, out, fallback=partial(run, memory, wanted))
    except UnsupportedLayout as unsupported:
        shape = primary_inputs(inputs)[0].shape
        is_full = any(
            operand is None or operand.kind is Kind.FULL for operand in unsupported.operands
        )
        if is_full and math.prod(shape) > max(_PIECE_ELEMENTS, shape[-1]):
            return partial(_run_in_pieces, memory, wanted)
        # Results are laid out like the first input, so that one must be copied with the rest.
        primary = [next(operand for operand in inputs if operand.is_primary)] if is_full else []
        return partial(_run_on_copies, memory, wanted, {*unsupported.operands, *primary})


def _run_on_copies(
    memory: Memory, wanted: tuple[Operand, ...], copied: Any, inputs: Values, out: Array
) -> Results:
    """Run on copies of the inputs `copied`. None among those stands for `out`."""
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
    """Run on a few rows at a time, so that the copies of a large array stay small."""
    shape = tuple(primary_inputs(inputs)[0].shape)

    def allocate(result: Operand) -> Array:
        if result.kind in BY_CLASS and out is not None:
            return out
        sizes = shape if result.kind in BY_CLASS else shape[:-1]
        return memory.allocator(sizes, dense_strides(sizes), memory.result_type(result, inputs))()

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
