"""Matches arrays to a compiled kernel once, so that a call only allocates and passes addresses."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from crossent.arrays import is_number, primary_inputs
from crossent.formulas.faults import Fault
from crossent.formulas.needs import uses_exponentials
from crossent.formulas.operands import Q_LOGITS, Array, Kind, Operand, Values, ValueType
from crossent.formulas.program import Program
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import BY_CLASS
from crossent.formulas.sides import P
from crossent.kernels.cpu import threads
from crossent.kernels.cpu.grid import Grid, Strided
from crossent.kernels.cpu.library import load_kernel, processor
from crossent.kernels.cpu.memory import Memory, Storable
from crossent.kernels.cpu.variant import (
    MAX_LONG_CLASSES,
    ArraySpec,
    CpuVariant,
)
from crossent.kernels.sizes import dense_strides
from crossent.kernels.stages import Kernel, Results

_pack_slabs_and_rows = struct.Struct("2q").pack
_NONE: dict[Operand, tuple[bool, Any]] = {}


class UnsupportedLayout(Exception):
    """No kernel takes the strides or the byte order of some inputs. None stands for `out`."""

    def __init__(self, operands: Sequence[Operand | None]) -> None:
        self.operands = operands


def _keeps_exponentials(program: Program, primary: Array) -> bool:
    """Whether to keep a wide row's exponentials, and not to take them again for its results.

    With 512-bit vectors, float32 results take longer to store than to compute twice.
    """
    is_compute_bound = primary.dtype.itemsize != 4 or processor().vector_bytes < 64
    return (
        bool(program.sweeps)
        and not program.may_write_in_sweep
        and primary.shape[-1] <= MAX_LONG_CLASSES
        and program.given.isdisjoint((Q_LOGITS, P.inverse_cap))
        and any(uses_exponentials(result, program.given) for result in program.per_class)
        and is_compute_bound
    )


class CompiledKernel:
    """The kernel for inputs that have the layouts of these, and what to call it with.

    It raises `UnsupportedLayout` if there is none.
    """

    def __init__(
        self, memory: Storable, wanted: tuple[Operand, ...], inputs: Values, out: Array = None
    ) -> None:
        assert inputs.keys().isdisjoint(wanted)
        schedule = schedule_for(wanted, inputs)
        primary = primary_inputs(inputs)[0]
        self.numbers = [operand for operand in schedule.reads if is_number(inputs[operand])]
        self.arrays = [operand for operand in schedule.reads if operand not in self.numbers]
        self.fault = next((result for result in wanted if isinstance(result, Fault)), None)
        self.allocators: list[tuple[Operand, Callable[[], Array]]] = []
        """For each result, a function that makes its array, or gives None where `out` takes it."""
        self._matrices: dict[Operand | None, Strided] = {}
        """The arrays that are `[slab, row, class]`, in the kernel's order. None is `out`."""

        input_specs = self._add_inputs(memory, inputs)
        stored = [result for result in wanted if result is not self.fault]
        result_specs = [self._add_result(memory, result, inputs, out) for result in stored]
        grid = Grid.of(tuple(primary.shape), [*self._matrices.values()])
        if grid is None:
            raise UnsupportedLayout([one for one in self._matrices if one is None or one in inputs])

        self.rows = grid.slabs * grid.rows
        self.min_rows = grid.min_rows
        self.elements = self.rows * grid.classes
        """The amount of work, which decides the number of threads."""
        layout = grid.layout  # The strides have chosen it, but the program may call for another.
        if not any(one.program.visits_classes for one in schedule.passes):
            layout, self.elements = "rows", self.rows
        elif layout == "wide" and _keeps_exponentials(schedule.passes[-1].program, primary):
            layout = "long"
        self.variant = CpuVariant(
            wanted=wanted,
            given=tuple(sorted(inputs)),
            arrays=tuple(input_specs),
            results=tuple(result_specs),
            numbers=tuple(self.numbers),
            dtype=memory.stored(memory.working_type(*primary_inputs(inputs)))[0],
            layout=layout,
            classes=grid.classes if layout == "few" else 0,
            needs_64_bit_indices=grid.classes
            >= 2**31 - 64,  # An index may run some vectors past the end.
        )
        self.function = load_kernel(self.variant)
        fixed = [grid.slabs, grid.rows, grid.classes, grid.parts if layout == "shared" else 1]
        fixed += [stride for strides in grid.strides for stride in strides]
        self.fixed = struct.pack(f"{len(fixed)}q", *fixed)

    def _add_inputs(self, memory: Storable, inputs: Values) -> list[ArraySpec]:
        """An input must be contiguous or one value, unless it is full: `Grid.of` checks those."""
        specs, unsupported = [], []
        for operand in self.arrays:
            array = inputs[operand]
            stored, itemsize = memory.stored(array.dtype)
            strides = memory.byte_strides(array)
            shape = tuple(array.shape)
            # An axis of size 1 may have any stride.
            axes = [axis for axis, size in enumerate(shape) if size > 1] if strides else []
            used_strides = [strides[axis] for axis in axes] if strides else []

            # The upstream gradient of a sum is one number, expanded with strides of 0.
            is_expanded = bool(axes) and 0 not in shape and not any(used_strides)
            may_be_uniform = operand.kind is not Kind.PER_CLASS and not operand.is_primary
            is_uniform = may_be_uniform and (not shape or is_expanded)
            specs.append(ArraySpec(operand, stored, is_uniform))
            if operand.kind is Kind.FULL and not is_uniform:
                self._matrices[operand] = Strided(strides, itemsize)
                continue
            dense = [stride * itemsize for stride in dense_strides([shape[axis] for axis in axes])]
            if strides is None or not (is_uniform or 0 in shape or used_strides == dense):
                unsupported.append(operand)
        if unsupported:
            raise UnsupportedLayout(unsupported)
        return specs

    def _add_result(
        self, memory: Storable, result: Operand, inputs: Values, out: Array
    ) -> ArraySpec:
        """A full result goes to `out`, or to a new array that is laid out like the first input."""
        if result.kind in BY_CLASS and out is not None:
            self.allocators.append((result, lambda: None))
            self._matrices[None] = Strided(memory.byte_strides(out), out.itemsize)
            return ArraySpec(result, memory.stored(out.dtype)[0])
        primary = primary_inputs(inputs)[0]
        dtype = memory.result_type(result, inputs)
        stored, itemsize = memory.stored(dtype)
        if result.kind in BY_CLASS:
            shape = tuple(primary.shape)
            strides = dense_strides(shape, like=memory.byte_strides(primary) or ())
            self._matrices[result] = Strided([stride * itemsize for stride in strides], itemsize)
        else:
            shape = tuple(primary.shape[:-1]) if result.kind is Kind.PER_ROW else ()
            strides = dense_strides(shape)
        self.allocators.append((result, memory.allocator(shape, strides, dtype)))
        return ArraySpec(result, stored)


class BoundKernel(CompiledKernel):
    """A compiled kernel as a `Kernel`, which Python can call. It does not check for overlaps."""

    def __init__(
        self,
        memory: Memory,
        wanted: tuple[Operand, ...],
        inputs: Values,
        out: Array,
        fallback: Kernel,
    ) -> None:
        """`fallback` takes the calls whose number of rows needs other strides or another layout."""
        super().__init__(memory, wanted, inputs, out)
        self.address, self.empty, self.fallback = memory.address, memory.empty, fallback
        self.primary = next(operand for operand in inputs if operand.is_primary)
        self.shape = inputs[self.primary].shape
        self.by_row = {
            result: (result.kind in BY_CLASS, memory.result_type(result, inputs))
            for result, _ in self.allocators
            if result.kind is Kind.PER_ROW or (result.kind in BY_CLASS and out is None)
        }
        """For each result that grows with the rows, whether it has classes, and its type."""
        codes = ["q" if operand.value_type is ValueType.INDEX else "d" for operand in self.numbers]
        # These are the team's three, and an address for each array.
        integers = 3 + len(self.arrays) + len(self.allocators)
        self.pack = struct.Struct(f"{integers}Q{''.join(codes)}").pack

    def __call__(self, inputs: Values, out: Array = None) -> Results:
        address = self.address
        results = {}
        shape = inputs[self.primary].shape
        fixed, elements, resized = self.fixed, self.elements, _NONE
        if shape != self.shape:  # Only the number of rows can differ.
            rows = math.prod(shape[:-1])
            if rows < self.min_rows:
                return self.fallback(inputs, out)
            fixed = _pack_slabs_and_rows(1, rows) + fixed[16:]  # Those are its first 16 bytes.
            elements = elements // self.rows * rows
            resized = self.by_row
        arguments = threads.team_for(elements)
        for operand in self.arrays:
            arguments.append(address(inputs[operand]))
        for result, allocate in self.allocators:
            if result in resized:
                has_classes, dtype = resized[result]
                array = self.empty(shape if has_classes else shape[:-1], dtype)
            elif (array := allocate()) is None:
                array = out
            results[result] = array
            arguments.append(address(array))
        for operand in self.numbers:
            arguments.append(inputs[operand])
        fault = self.function(fixed, self.pack(*arguments))
        if self.fault is not None:
            results[self.fault] = fault
        return results
