"""The CPU back end: fits NumPy arrays of any shape and strides to compiled kernels."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from crossent.core.tile import FILL_TYPES, LEADING_INPUTS, Array, Named, Task
from crossent.kernels.cpu.threads import run_on_threads
from crossent.kernels.cpu.variant import (
    FULL_ARRAYS,
    MOST_FEW_CLASSES,
    MOST_MEDIUM_CLASSES,
    MOST_NARROW_CLASSES,
    Variant,
    result_type,
    stored_type,
)

_PIECE_ELEMENTS = 1 << 20


def run(inputs: Named, task: Task, out: Array = None) -> Named:
    """The task's measures by name, and its full-size result as `out`."""
    first = inputs["logits"] if "logits" in inputs else inputs["p"]
    if task.fill is not None:
        if out is None:
            out = allocate_like(first, inputs[FILL_TYPES[task.fill]].dtype)
        else:
            inputs = {name: _safe_from(out, name, value) for name, value in inputs.items()}
        inputs = {**inputs, "out": out}
    shape = first.shape
    types = tuple([getattr(value, "dtype", None) for value in inputs.values()])
    key = (task, tuple(inputs), types, shape[-1] >= 2**31 - 64)
    kernels = _kernels.get(key) or _kernels.setdefault(key, _Kernels.of(*key))
    results = {name: np.empty(shape[:-1], dtype) for name, dtype in kernels.results}
    if first.size and not _launch(kernels, inputs, results, shape):
        _launch_in_pieces(kernels, inputs, results, shape)
    if out is not None:
        results["out"] = out
    return results


def allocate_like(array: Array, dtype: Any) -> Array:
    """An empty array in the same memory order. NumPy asks for huge pages, which fault far less."""
    return np.empty_like(array, dtype, order="C" if 0 in array.strides else "K", subok=False)


def _safe_from(out: Array, name: str, value: Array) -> Array:
    """Kernels read an element before they write it, so only a shifted overlap needs a copy."""
    if type(value) is float or not np.may_share_memory(out, value):
        return value
    same = (value.ctypes.data, value.strides) == (out.ctypes.data, out.strides)
    return value if same and name in FULL_ARRAYS else value.copy()


class _Kernels(NamedTuple):
    """The kernels of one task on inputs of given types, compiled for each layout when it is met."""

    variant: Variant
    results: list[tuple[str, np.dtype[Any]]]
    native: bool
    by_layout: dict[tuple[str, int], Callable[..., None]]

    @classmethod
    def of(
        cls, task: Task, names: tuple[str, ...], types: tuple[Any, ...], long_rows: bool
    ) -> Self:
        typed = dict(zip(names, types, strict=True))
        stored = tuple((name, stored_type(dtype)) for name, dtype in typed.items())
        dtype = result_type(*(typed[name] for name in LEADING_INPUTS if name in typed))
        variant = Variant(task, stored, dtype.name, long_rows)
        results = [(name, np.dtype(variant.result_type(name))) for name in task.measures]
        return cls(variant, results, all(dtype is None or dtype.isnative for dtype in types), {})

    def compile(self, layout: str, classes: int) -> Callable[..., None]:
        from crossent.kernels.cpu.compiler import compile_kernel  # Numba is slow to import.

        kernel = compile_kernel(self.variant._replace(layout=layout, classes=classes))
        return self.by_layout.setdefault((layout, classes), kernel)


_kernels: dict[Any, _Kernels] = {}


def _launch(kernels: _Kernels, inputs: Named, results: Named, shape: tuple[int, ...]) -> bool:
    """Run a kernel on the arrays where they lie. False if their strides fit none."""
    # Kernels see [slab, row, class]. Look for a split of the leading axes that needs no copy.
    for split in range(len(shape) - 1 or 1) if kernels.native else ():
        operands, layout = _fit(inputs, (math.prod(shape[:split]), -1, shape[-1]))
        if layout is None:
            continue
        kernel = kernels.by_layout.get(layout) or kernels.compile(*layout)
        for result in results.values():
            operands.append(result.ravel())
        run_on_threads(kernel, tuple(operands), math.prod(shape))
        return True
    return False


def _fit(inputs: Named, shape: tuple[int, int, int]) -> tuple[list[Any], tuple[str, int] | None]:
    """A kernel's operands, and its `Variant.layout` and `classes` if there is one that fits."""
    operands, classes = [], shape[2]
    classes_adjacent = rows_adjacent = True
    for name, value in inputs.items():
        if name in FULL_ARRAYS:
            try:
                value = value.reshape(shape, copy=False)
            except ValueError:
                return [], None
            _, row_stride, class_stride = value.strides
            classes_adjacent &= class_stride == value.itemsize or classes == 1
            rows_adjacent &= row_stride == value.itemsize
        elif type(value) is not float:
            value = value.ravel()
        operands.append(value)
    if not classes_adjacent:
        return operands, ("column", 0) if rows_adjacent else None
    if classes <= MOST_FEW_CLASSES:
        return operands, ("few", classes)
    if classes <= MOST_NARROW_CLASSES:
        return operands, ("narrow", 0)
    return operands, ("medium" if classes <= MOST_MEDIUM_CLASSES else "wide", 0)


def _launch_in_pieces(
    kernels: _Kernels, inputs: Named, results: Named, shape: tuple[int, ...]
) -> None:
    """Copy a few rows at a time to contiguous memory, in this machine's byte order."""
    for index in _pieces(shape):
        piece = {}
        for name, value in inputs.items():
            if type(value) is not float:
                value = value if name == "class_weights" else value[index]
                value = np.asarray(value, value.dtype.newbyteorder("="), order="C")
            piece[name] = value
        piece_shape = next(value.shape for name, value in piece.items() if name in FULL_ARRAYS)
        piece_results = {name: result[index] for name, result in results.items()}
        _launch(kernels._replace(native=True), piece, piece_results, piece_shape)
        if "out" in piece:
            inputs["out"][index] = piece["out"]


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into runs of whole rows, of about `_PIECE_ELEMENTS` each."""
    if len(shape) == 1:
        yield (...,)
    elif len(shape) == 2 or math.prod(shape[1:]) <= _PIECE_ELEMENTS:
        step = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _pieces(shape[1:]))
