"""Matrix products of NumPy arrays, for `kernels.linear`; and the limits of every CPU's."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from crossent.arrays import Arrays
from crossent.formulas.operands import LOGITS, Q_LOGITS, Array, Kind, Measure, Operand, Values
from crossent.kernels.cpu import calls
from crossent.kernels.cpu.memory import Memory
from crossent.kernels.linear.device import as_type
from crossent.kernels.linear.tiling import matrix_blocks
from crossent.kernels.stages import Kernel, Results

DEFAULT_WORKSPACE = 120 << 20
MIN_TILE_ROWS = 48
MAX_UNFILTERED_WORK = 1 << 28
SMALL_PRODUCT = 1 << 21
"""Up to this many multiplications, the plainest call is the quickest."""

_PIECE_ELEMENTS = 1 << 20
_COPY = Measure("copy", Kind.FULL, value=lambda at: at[LOGITS])
SUM = Measure("sum", Kind.FULL, value=lambda at: at[LOGITS] + at[Q_LOGITS])


class CpuDevice:
    """The `Device` of NumPy arrays."""

    is_host = True
    default_workspace, min_rows = DEFAULT_WORKSPACE, MIN_TILE_ROWS
    max_unfiltered_work, min_effective_hidden = MAX_UNFILTERED_WORK, 1
    rounds_products = False
    alignment = 1
    temporaries = 0

    def __init__(self, memory: Memory) -> None:
        self.arrays: Arrays = memory
        self._memory = memory

    def can_fuse(self) -> bool:
        return False

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
        return calls.run(self._memory, wanted, inputs, out)

    def kernel_for(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
        return calls.kernel_for(self._memory, wanted, inputs, out)

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        # NumPy has no fast 16-bit products.
        dtype = self.arrays.working_type(*arrays)
        return dtype, dtype

    def placeholder(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.ndarray(shape, dtype, bytes(8), 0, (0,) * len(shape))

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def positions(self, flags: Array, count: int) -> Array:
        return np.flatnonzero(flags)

    def read_later(self, number: Array) -> Callable[[], float]:
        return lambda: float(number)

    def can_multiply(self, array: Array, dtype: Any) -> bool:
        # NumPy would copy all of an unaligned array, such as a weight mapped from its file.
        has_rows = array.flags.forc or array.strides[-1] == array.itemsize
        return bool(array.dtype == dtype and array.flags.aligned and has_rows)

    def convert(self, source: Array, out: Array) -> Array:
        if source.itemsize == 2 or out.itemsize == 2:  # NumPy has no bfloat16, and slow float16.
            self.run((_COPY,), {LOGITS: source}, out)
        else:
            out[...] = source
        return out

    def column_sums(self, matrix: Array) -> Array:
        return matrix.sum(0)

    def linear(self, hidden: Array, weight: Array, bias: Array | None) -> Array:
        logits = np.empty((hidden.shape[0], weight.shape[0]), hidden.dtype)
        if bias is not None:
            logits[...] = as_type(self, bias, hidden.dtype)
        self.multiply(hidden, weight.T, logits, add=bias is not None)
        return logits

    def product(self, left: Array, right: Array, dtype: Any) -> Array:
        product = np.empty((left.shape[0], right.shape[1]), left.dtype)
        self.multiply(left, right, product, add=False)
        return as_type(self, product, dtype)

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        is_large = out.size * left.shape[1] > SMALL_PRODUCT
        library = open_blas() if is_large and left.flags.aligned and right.flags.aligned else None
        if library is not None and library.multiply(self._memory, left, right, out, add=add):
            return
        if add:
            for rows, columns in matrix_blocks(out, _PIECE_ELEMENTS):
                out[rows, columns] += left[rows] @ right[:, columns]
        else:
            np.matmul(left, right, out=out)


@cache
def open_blas() -> Any:
    return import_module("crossent.kernels.cpu.blas").find()  # LLVM is slow to import.
