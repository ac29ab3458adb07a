"""Matches arrays to a compiled kernel once, so that a call only allocates and passes addresses."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from crossent.arrays import is_number, primary_inputs
from crossent.formulas.losses import Fault
from crossent.formulas.needs import uses_exponentials
from crossent.formulas.operands import Q_LOGITS, Array, Kind, Operand, Values, ValueType
from crossent.formulas.program import Program
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import BY_CLASS
from crossent.formulas.sides import P
from crossent.kernels.cpu import threads
from crossent.kernels.cpu.library import load_kernel, processor
from crossent.kernels.cpu.memory import Memory, Storable
from crossent.kernels.cpu.variant import (
    MAX_FEW_CLASSES,
    MAX_LONG_CLASSES,
    MAX_MEDIUM_CLASSES,
    MAX_NARROW_CLASSES,
    MAX_PARTS,
    ArraySpec,
    CpuVariant,
)
from crossent.kernels.sizes import dense_strides
from crossent.kernels.stages import Kernel, Results

_MAX_SHARED_ROWS = 8
_SHORTEST_PART = 16_384
_pack_slabs_and_rows = struct.Struct("2q").pack
_NONE: dict[Operand, tuple[bool, Any]] = {}


class UnsupportedLayout(Exception):
    """No kernel takes the strides or the byte order of some inputs. None stands for `out`."""

    def __init__(self, operands: Sequence[Operand | None]) -> None:
        self.operands = operands


class _Grid(NamedTuple):
    """Full arrays as kernels see them: `[slab, row, class]`."""

    sizes: tuple[int, int, int]
    strides: list[tuple[int, int, int]]
    layout: str

    @classmethod
    def fit(cls, shape: Sequence[int], matrices: list[tuple[Sequence[int], int]]) -> Self | None:
        """Join the row axes of arrays with these byte strides and item sizes; None if over two are
        left.
        """
        axes: list[tuple[int, list[int]]] = []
        for axis, size in enumerate(shape[:-1]):
            along_axis = [strides[axis] for strides, _ in matrices]
            if axes and axes[-1][1] == [step * size for step in along_axis]:
                axes.append((size * axes.pop()[0], along_axis))
            elif size != 1:
                axes.append((size, along_axis))
        if len(axes) > 2:
            return None
        while len(axes) < 2:
            axes.insert(0, (1, [0] * len(matrices)))
        (slabs, by_slab), (rows, by_row) = axes
        by_class, items = [s[-1] for s, _ in matrices], [item for _, item in matrices]
        if by_class != items and shape[-1] != 1:
            layout = "column" if by_row == items else None
        else:
            layout = _layout_of_adjacent(slabs * rows, shape[-1]) if matrices else "wide"
        strides = list(zip(by_slab, by_row, by_class, strict=True))
        return None if layout is None else cls((slabs, rows, shape[-1]), strides, layout)


def _layout_of_adjacent(rows: int, classes: int) -> str:
    """The layout for rows whose classes are adjacent in memory."""
    if classes <= MAX_FEW_CLASSES:
        return "few"
    if classes <= MAX_MEDIUM_CLASSES:
        return "narrow" if classes <= MAX_NARROW_CLASSES else "medium"
    return "shared" if rows <= _MAX_SHARED_ROWS and classes >= 2 * _SHORTEST_PART else "wide"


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


def _parts(rows: int, classes: int) -> int:
    """The number of parts of a shared row. The thread count has no say, so it changes no result."""
    most = min(classes // _SHORTEST_PART, MAX_PARTS // max(rows, 4))
    return 1 << (most.bit_length() - 1)


class CompiledKernel:
    """The kernel for inputs that have the layouts of these, and what to call it with.

    It raises `UnsupportedLayout` if there is none.
    """

    def __init__(
        self, memory: Storable, wanted: tuple[Operand, ...], inputs: Values, out: Array = None
    ) -> None:
        assert inputs.keys().isdisjoint(wanted)
        schedule, primary = schedule_for(wanted, inputs), primary_inputs(inputs)[0]
        shape = tuple(primary.shape)
        self.numbers = [operand for operand in schedule.reads if is_number(inputs[operand])]
        self.arrays = [operand for operand in schedule.reads if operand not in self.numbers]
        self.fault = next((result for result in wanted if isinstance(result, Fault)), None)

        slots, matrices = _input_slots(
            memory, {operand: inputs[operand] for operand in self.arrays}
        )
        self.allocators: list[tuple[Operand, Callable[[], Array]]] = []
        """For each result, a function that makes its array, or gives None where `out` takes it."""
        results = []
        for result in wanted:
            if result is self.fault:
                continue
            is_full = result.kind in BY_CLASS
            if is_full and out is not None:
                self.allocators.append((result, lambda: None))
                results.append(ArraySpec(result, memory.stored(out.dtype)[0]))
                matrices[None] = (memory.byte_strides(out), out.itemsize)
                continue
            dtype = memory.result_type(result, inputs)
            stored, itemsize = memory.stored(dtype)
            sizes = shape if is_full else shape[:-1] if result.kind is Kind.PER_ROW else ()
            along_axis = dense_strides(
                sizes, (memory.byte_strides(primary) or ()) if is_full else ()
            )
            self.allocators.append((result, memory.allocator(sizes, along_axis, dtype)))
            results.append(ArraySpec(result, stored))
            if is_full:
                matrices[result] = ([step * itemsize for step in along_axis], itemsize)

        grid = None
        if 0 in shape[:-1]:
            grid = _Grid((1, 0, shape[-1]), [(0, 0, 0)] * len(matrices), "wide")
        elif all(strides is not None for strides, _ in matrices.values()):
            grid = _Grid.fit(shape, list(matrices.values()))
        if grid is None:
            raise UnsupportedLayout(
                [operand for operand in matrices if operand is None or operand in inputs]
            )
        rows, classes = math.prod(shape[:-1]), shape[-1]
        visits_classes = any(one.program.visits_classes for one in schedule.passes)
        self.elements = rows * classes if visits_classes else rows
        layout = grid.layout if visits_classes else "rows"
        if layout == "wide" and _keeps_exponentials(schedule.passes[-1].program, primary):
            layout = "long"
        parts = _parts(rows, classes) if layout == "shared" else 1
        self.variant = CpuVariant(
            wanted,
            tuple(sorted(inputs)),
            tuple(slots),
            tuple(results),
            tuple(self.numbers),
            memory.stored(memory.working_type(*primary_inputs(inputs)))[0],
            layout,
            classes if layout == "few" else 0,
            classes >= 2**31 - 64,
        )
        self.function = load_kernel(self.variant)
        self.rows, self.min_rows = rows, math.inf
        """From this number of rows on, only the count in `fixed` would differ."""
        if rows > 1 and grid.sizes[0] == 1 and grid.layout not in ("column", "shared"):
            may_share = _layout_of_adjacent(1, classes) == "shared"
            self.min_rows = _MAX_SHARED_ROWS + 1 if may_share else 2
        fixed = [*grid.sizes, parts, *(stride for strides in grid.strides for stride in strides)]
        self.fixed = struct.pack(f"{len(fixed)}q", *fixed)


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
        arguments = 3 + len(self.arrays) + len(self.allocators)
        self.pack = struct.Struct(f"{arguments}Q{''.join(codes)}").pack

    def __call__(self, inputs: Values, out: Array = None) -> Results:
        address, results, shape = self.address, {}, inputs[self.primary].shape
        fixed, elements, resized = self.fixed, self.elements, _NONE
        if shape != self.shape:
            sizes = shape[:-1], shape
            rows = math.prod(sizes[0])
            if rows < self.min_rows:
                return self.fallback(inputs, out)
            fixed = _pack_slabs_and_rows(1, rows) + fixed[16:]  # Those are its first 16 bytes.
            elements, resized = elements // self.rows * rows, self.by_row
        arguments = threads.team_for(elements)
        for operand in self.arrays:
            arguments.append(address(inputs[operand]))
        for result, allocate in self.allocators:
            if result in resized:
                has_classes, dtype = resized[result]
                array = self.empty(sizes[has_classes], dtype)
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


def _input_slots(
    memory: Storable, arrays: Values
) -> tuple[list[ArraySpec], dict[Operand | None, tuple[Array, int]]]:
    """An `ArraySpec` for each input; and the strides and the item size of each that is a matrix."""
    slots, matrices, unsupported = [], dict[Operand | None, tuple[Array, int]](), []
    for operand, array in arrays.items():
        (stored, itemsize), strides = memory.stored(array.dtype), memory.byte_strides(array)
        sizes = tuple(array.shape)
        used = [
            (size, stride) for size, stride in zip(sizes, strides or (), strict=False) if size > 1
        ]
        # The upstream gradient of a sum is one number, expanded.
        uniform = not sizes or (bool(used) and 0 not in sizes and not any(s for _, s in used))
        uniform &= operand.kind is not Kind.PER_CLASS and not operand.is_primary
        slots.append(ArraySpec(operand, stored, uniform))
        if operand.kind is Kind.FULL and not uniform:
            matrices[operand] = (strides, itemsize)
            continue
        dense = [step * itemsize for step in dense_strides([size for size, _ in used])]
        if strides is None or not (uniform or 0 in sizes or dense == [s for _, s in used]):
            unsupported.append(operand)
    if unsupported:
        raise UnsupportedLayout(unsupported)
    return slots, matrices
