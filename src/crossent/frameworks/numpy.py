"""NumPy arrays, and whatever NumPy can read."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from crossent.arguments.recipe import Reader, Recipe
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.conversion import to_numpy
from crossent.frameworks.engine import Engine, rows_pattern
from crossent.kernels.cpu import calls
from crossent.kernels.cpu.memory import Layout, Memory
from crossent.kernels.cpu.products import CpuDevice
from crossent.kernels.linear import routes
from crossent.kernels.linear.planning import plan_layer
from crossent.kernels.linear.saved import NOTHING
from crossent.kernels.sizes import slices
from crossent.kernels.stages import Kernel, Results

_KINDS = {"?": "b"} | dict.fromkeys("bBhHiIlLqQ", "i") | dict.fromkeys("efd", "f")
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


class NumPyArrays(Memory):
    xp = np
    index_types = (np.int64, np.int32)

    def as_arrays(self, values: Sequence[Any]) -> list[Array]:
        return [v if v is None or type(v) is np.ndarray else to_numpy(v) for v in values]

    def kind(self, dtype: Any) -> str:
        return _KINDS.get(dtype.char) or ("f" if dtype.name == "bfloat16" else "other")

    def precision(self, dtype: Any) -> tuple[float, float]:
        # NumPy does not know ml_dtypes' bfloat16.
        return (2.0**-7, 2.0**-126) if np.dtype(dtype).kind == "V" else super().precision(dtype)

    def pick(self, array: Array, indices: Array) -> Array:
        if not array.flags.c_contiguous:
            return super().pick(array, indices)
        return array.take(_flat_places(array, indices))

    def add_at(self, array: Array, indices: Array, values: Array, *, in_place: bool) -> Array:
        array = array if in_place else self.copy(array)
        with np.errstate(invalid="ignore"):
            if array.flags.c_contiguous:  # NumPy is several times as fast with one index.
                np.add.at(array.ravel(), _flat_places(array, indices).ravel(), values.ravel())
            else:
                np.add.at(array, (*np.indices(indices.shape, sparse=True)[:-1], indices), values)
        return array

    def extremes(self, indices: Array) -> tuple[int, int] | None:
        return (indices.min(), indices.max()) if indices.size else None

    def put_at(self, array: Array, indices: Array, values: Array) -> None:
        array.ravel()[_flat_places(array, indices)] = values

    def largest(self, array: Array, count: int) -> Array:
        from crossent.kernels.cpu import top_k  # LLVM is slow to import.

        if (found := top_k.largest(self, array, count)) is not None:
            return found
        rows = array.reshape(-1, array.shape[-1])
        found = np.empty((len(rows), count), np.int64)
        # A partition has an index for every element, so it takes a few rows at a time.
        for some in slices(len(rows), 1 + 2**18 // rows.shape[1]):
            found[some] = np.argpartition(rows[some], -count)[:, -count:]
        order = np.argsort(self.pick(rows, found))[:, ::-1]
        return self.pick(found, order).reshape(*array.shape[:-1], count)

    def total(self, values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        return np.asarray(np.add.reduce(values, axis, np.float64))

    def working_type(self, *arrays: Array) -> Any:
        return np.dtype(np.float64 if any(array.itemsize == 8 for array in arrays) else np.float32)

    def result_type(self, result: Operand, inputs: Values) -> Any:
        dtype = np.dtype(super().result_type(result, inputs))
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    def check_writable(self, out: Any, logits: Any) -> None:
        if not isinstance(out, np.ndarray) or not out.flags.writeable:
            raise ValueError("out must be a NumPy array that can be written to")

    def stored(self, dtype: Any) -> tuple[str, int]:
        return "bfloat16" if dtype.kind == "V" else dtype.name, dtype.itemsize

    def layout(self, array: Array) -> Layout:
        return array.dtype, array.shape, array.strides

    def byte_strides(self, array: Array) -> tuple[int, ...] | None:
        assert isinstance(array, np.ndarray), "a NumPy scalar has no address where arrays do"
        return array.strides if array.dtype.isnative else None

    @staticmethod
    def address(array: Array) -> int:
        """The field that NumPy's `PyArray_DATA` reads, five times as fast as `array.ctypes`."""
        return _pointer_at(id(array) + _DATA_OFFSET).value

    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: Any
    ) -> Callable[[], Array]:
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        return partial(np.ndarray, shape, dtype, None, 0, in_bytes)  # type: ignore[arg-type]

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def copy(self, array: Array) -> Array:
        return np.array(array, array.dtype.newbyteorder("="), order="C")


def _flat_places(array: Array, indices: Array) -> Array:
    """Convert indices along the last axis into indices of the flattened array."""
    return indices + np.arange(0, array.size, array.shape[-1]).reshape(*array.shape[:-1], 1)


ARRAYS = NumPyArrays()
CPU = CpuDevice(ARRAYS)


class _NumPy(Engine):
    arrays = ARRAYS

    def evaluate(self, read: Reader, values: Sequence[Any], options: tuple[Any, ...]) -> Any:
        return _with_scalars(super().evaluate(read, values, options))

    def signature(self, values: Sequence[Any]) -> list[Any] | None:
        if type(values[0]) is not np.ndarray:
            return None
        rows = values[0].shape[:-1]
        axes = len(rows)
        found = [rows_pattern(rows)]
        for value in values:
            if value is None:
                found.append(None)
            elif type(value) is not np.ndarray:
                return None
            else:
                shape, flags = value.shape, value.flags
                if flags.c_contiguous and shape[:axes] == rows:
                    found += value.dtype, shape[axes:], None, flags.aligned
                else:
                    found += value.dtype, shape, value.strides, flags.aligned
        return found

    def may_raise(self, like: Array, *, wait: bool) -> bool:
        return True

    def kernel(
        self, recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, out: Array
    ) -> Kernel:
        if recipe.linear is None:
            return calls.kernel_for(ARRAYS, wanted, inputs, out)
        layer = routes.kernel_for(plan_layer(CPU, wanted, inputs, recipe.linear))

        @np.errstate(all="ignore")  # Rows that do not count may hold anything.
        def run(inputs: Values, out: Array) -> Results:
            return layer(inputs, NOTHING)[0]

        return run


def _with_scalars(found: Any) -> Any:
    """Make each result that has no axes a NumPy scalar, as NumPy's own reductions do."""
    if type(found) is np.ndarray:
        return found if found.ndim else found[()]
    if not isinstance(found, tuple):
        return found
    return tuple.__new__(type(found), map(_with_scalars, found))


NUMPY = _NumPy()
