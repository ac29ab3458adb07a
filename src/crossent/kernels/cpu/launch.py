"""Fits arrays to a compiled kernel once, so that each call only allocates and passes addresses."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from crossent.arrays import is_number, leaders
from crossent.formulas.losses import Fault
from crossent.formulas.needs import takes_exponentials
from crossent.formulas.operands import Q_LOGITS, Array, Holds, Kind, Operand, Values
from crossent.formulas.program import Program
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import BY_CLASS
from crossent.formulas.sides import P
from crossent.kernels.cpu import threads
from crossent.kernels.cpu.library import load_kernel, processor
from crossent.kernels.cpu.memory import Memory, Storable, dense_steps
from crossent.kernels.cpu.variant import (
    MOST_FEW_CLASSES,
    MOST_LONG_CLASSES,
    MOST_MEDIUM_CLASSES,
    MOST_NARROW_CLASSES,
    MOST_PARTS,
    Slot,
    Variant,
)
from crossent.kernels.stages import Kernel, Results

_MOST_SHARED_ROWS = 8
_SHORTEST_PART = 16_384
_SLAB = struct.Struct("2q").pack
_NONE: dict[Operand, tuple[bool, Any]] = {}


class Misfit(Exception):
    """The strides or the byte order of some inputs fit no kernel. It may name `out` as None."""

    def __init__(self, operands: Sequence[Operand | None]) -> None:
        self.operands = operands


class _Grid(NamedTuple):
    """Full arrays as kernels see them: `[slab, row, class]`."""

    sizes: tuple[int, int, int]
    strides: list[tuple[int, int, int]]
    layout: str

    @classmethod
    def fit(cls, shape: Sequence[int], matrices: list[tuple[Sequence[int], int]]) -> Self | None:
        """For arrays with these byte strides and item sizes."""
        axes: list[tuple[int, list[int]]] = []
        for axis, size in enumerate(shape[:-1]):
            steps = [strides[axis] for strides, _ in matrices]
            if axes and axes[-1][1] == [step * size for step in steps]:
                axes.append((size * axes.pop()[0], steps))
            elif size != 1:
                axes.append((size, steps))
        if len(axes) > 2:
            return None
        (slabs, by_slab), (rows, by_row) = [(1, [0] * len(matrices))] * (2 - len(axes)) + axes
        by_class, items = [s[-1] for s, _ in matrices], [item for _, item in matrices]
        if by_class != items and shape[-1] != 1:
            layout = "column" if by_row == items else None
        else:
            layout = _layout_of_adjacent(slabs * rows, shape[-1]) if matrices else "wide"
        strides = list(zip(by_slab, by_row, by_class, strict=True))
        return None if layout is None else cls((slabs, rows, shape[-1]), strides, layout)


def _layout_of_adjacent(rows: int, classes: int) -> str:
    if classes <= MOST_FEW_CLASSES:
        return "few"
    if classes <= MOST_MEDIUM_CLASSES:
        return "narrow" if classes <= MOST_NARROW_CLASSES else "medium"
    return "shared" if rows <= _MOST_SHARED_ROWS and classes >= 2 * _SHORTEST_PART else "wide"


def _keeps_exponentials(program: Program, lead: Array) -> bool:
    """Whether to keep a wide row's exponentials, and not to take them again for its results.

    With 512-bit vectors, float32 results take longer to store than to compute twice.
    """
    is_compute_bound = lead.dtype.itemsize != 4 or processor().vector_bytes < 64
    return (
        bool(program.sweeps)
        and not program.may_fill_in_sweep
        and lead.shape[-1] <= MOST_LONG_CLASSES
        and program.given.isdisjoint((Q_LOGITS, P.squeeze))
        and any(takes_exponentials(result, program.given) for result in program.per_class)
        and is_compute_bound
    )


def _parts(rows: int, classes: int) -> int:
    """It depends on the shape alone, so that the thread count cannot change a result."""
    most = min(classes // _SHORTEST_PART, MOST_PARTS // max(rows, 4))
    return 1 << (most.bit_length() - 1)


class Fit:
    """The compiled kernel for inputs that have the layouts of these, and what to call it with."""

    def __init__(
        self, memory: Storable, wanted: tuple[Operand, ...], inputs: Values, out: Array = None
    ) -> None:
        assert inputs.keys().isdisjoint(wanted)
        schedule, lead = schedule_for(wanted, inputs), leaders(inputs)[0]
        shape = tuple(lead.shape)
        self.numbers = [operand for operand in schedule.reads if is_number(inputs[operand])]
        self.arrays = [operand for operand in schedule.reads if operand not in self.numbers]
        self.fault = next((result for result in wanted if isinstance(result, Fault)), None)

        slots, matrices = _input_slots(
            memory, {operand: inputs[operand] for operand in self.arrays}
        )
        self.allocators: list[tuple[Operand, Callable[[], Array]]] = []
        results = []
        for result in wanted:
            if result is self.fault:
                continue
            is_full = result.kind in BY_CLASS
            if is_full and out is not None:
                self.allocators.append((result, lambda: None))
                results.append(Slot(result, memory.stored(out.dtype)[0]))
                matrices[None] = (memory.byte_strides(out), out.itemsize)
                continue
            dtype = memory.result_type(result, inputs)
            stored, itemsize = memory.stored(dtype)
            sizes = shape if is_full else shape[:-1] if result.kind is Kind.PER_ROW else ()
            steps = dense_steps(sizes, (memory.byte_strides(lead) or ()) if is_full else ())
            self.allocators.append((result, memory.allocator(sizes, steps, dtype)))
            results.append(Slot(result, stored))
            if is_full:
                matrices[result] = ([step * itemsize for step in steps], itemsize)

        grid = None
        if 0 in shape[:-1]:
            grid = _Grid((1, 0, shape[-1]), [(0, 0, 0)] * len(matrices), "wide")
        elif all(strides is not None for strides, _ in matrices.values()):
            grid = _Grid.fit(shape, list(matrices.values()))
        if grid is None:
            raise Misfit([operand for operand in matrices if operand is None or operand in inputs])
        rows, classes = math.prod(shape[:-1]), shape[-1]
        visits_classes = any(one.program.visits_classes for one in schedule.passes)
        self.elements = rows * classes if visits_classes else rows
        layout = grid.layout if visits_classes else "rows"
        if layout == "wide" and _keeps_exponentials(schedule.passes[-1].program, lead):
            layout = "long"
        parts = _parts(rows, classes) if layout == "shared" else 1
        self.variant = Variant(
            wanted,
            tuple(sorted(inputs)),
            tuple(slots),
            tuple(results),
            tuple(self.numbers),
            memory.stored(memory.working_type(*leaders(inputs)))[0],
            layout,
            classes if layout == "few" else 0,
            classes >= 2**31 - 64,
        )
        self.function = load_kernel(self.variant)
        self.rows, self.fewest_rows = rows, math.inf
        """From this number of rows on, all else would be the same."""
        if rows > 1 and grid.sizes[0] == 1 and grid.layout not in ("column", "shared"):
            may_share = _layout_of_adjacent(1, classes) == "shared"
            self.fewest_rows = _MOST_SHARED_ROWS + 1 if may_share else 2
        fixed = [*grid.sizes, parts, *(stride for strides in grid.strides for stride in strides)]
        self.fixed = struct.pack(f"{len(fixed)}q", *fixed)


class Launch(Fit):
    """A `Kernel`, for inputs that overlap no `out` in part."""

    def __init__(
        self, memory: Memory, wanted: tuple[Operand, ...], inputs: Values, out: Array, refit: Kernel
    ) -> None:
        """`refit` takes the calls with a number of rows that needs other strides or layouts."""
        super().__init__(memory, wanted, inputs, out)
        self.address, self.empty, self.refit = memory.address, memory.empty, refit
        self.lead = next(operand for operand in inputs if operand.leads)
        self.shape = inputs[self.lead].shape
        self.by_row = {
            result: (result.kind in BY_CLASS, memory.result_type(result, inputs))
            for result, _ in self.allocators
            if result.kind is Kind.PER_ROW or (result.kind in BY_CLASS and out is None)
        }
        """For each result that grows with the rows, whether it has classes, and its type."""
        codes = ["q" if operand.holds is Holds.INDEX else "d" for operand in self.numbers]
        words = 3 + len(self.arrays) + len(self.allocators)
        self.pack = struct.Struct(f"{words}Q{''.join(codes)}").pack

    def __call__(self, inputs: Values, out: Array = None) -> Results:
        address, results, shape = self.address, {}, inputs[self.lead].shape
        fixed, elements, resized = self.fixed, self.elements, _NONE
        if shape != self.shape:
            sizes = shape[:-1], shape
            rows = math.prod(sizes[0])
            if rows < self.fewest_rows:
                return self.refit(inputs, out)
            fixed = _SLAB(1, rows) + fixed[16:]
            elements, resized = elements // self.rows * rows, self.by_row
        words = threads.team_for(elements)
        for operand in self.arrays:
            words.append(address(inputs[operand]))
        for result, allocate in self.allocators:
            if result in resized:
                has_classes, dtype = resized[result]
                array = self.empty(sizes[has_classes], dtype)
            elif (array := allocate()) is None:
                array = out
            results[result] = array
            words.append(address(array))
        for operand in self.numbers:
            words.append(inputs[operand])
        fault = self.function(fixed, self.pack(*words))
        if self.fault is not None:
            results[self.fault] = fault
        return results


def _input_slots(
    memory: Storable, arrays: Values
) -> tuple[list[Slot], dict[Operand | None, tuple[Array, int]]]:
    """Also the strides and the item size of each input that is a matrix."""
    slots, matrices, misfits = [], dict[Operand | None, tuple[Array, int]](), []
    for operand, array in arrays.items():
        (stored, itemsize), strides = memory.stored(array.dtype), memory.byte_strides(array)
        sizes = tuple(array.shape)
        used = [
            (size, stride) for size, stride in zip(sizes, strides or (), strict=False) if size > 1
        ]
        # The upstream gradient of a sum is one number, expanded.
        uniform = not sizes or (bool(used) and 0 not in sizes and not any(s for _, s in used))
        uniform &= operand.kind is not Kind.PER_CLASS and not operand.leads
        slots.append(Slot(operand, stored, uniform))
        if operand.kind is Kind.FULL and not uniform:
            matrices[operand] = (strides, itemsize)
            continue
        dense = [step * itemsize for step in dense_steps([size for size, _ in used])]
        if strides is None or not (uniform or 0 in sizes or dense == [s for _, s in used]):
            misfits.append(operand)
    if misfits:
        raise Misfit(misfits)
    return slots, matrices
