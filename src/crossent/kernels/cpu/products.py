"""Matrix products of NumPy arrays, for `kernels.linear`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from crossent.arrays import Arrays
from crossent.formulas.operands import LOGITS, Array, Kind, Measure, Operand, Values
from crossent.kernels.cpu import calls
from crossent.kernels.cpu.memory import Memory
from crossent.kernels.linear.tiling import blocks_of
from crossent.kernels.stages import Kernel, Results

_PIECE_ELEMENTS = 1 << 20
_COPY = Measure("copy", Kind.FULL, value=lambda at: at[LOGITS])


class CpuDevice:
    is_at_hand = True
    default_workspace = 120 << 20
    fewest_rows = 48
    small_work, small_depth = 1 << 21, 1
    rounds = fuses = False
    alignment = 1
    temporaries = 0

    def __init__(self, memory: Memory) -> None:
        self.arrays: Arrays = memory
        self._memory = memory

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
        return calls.run(self._memory, wanted, inputs, out)

    def kernel_for(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
        return calls.kernel_for(self._memory, wanted, inputs, out)

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        # 16-bit products are slower than float32 ones on most processors.
        dtype = self.arrays.working_type(*arrays)
        return dtype, dtype

    def stand_in(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.ndarray(shape, dtype, bytes(8), 0, (0,) * len(shape))

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def positions(self, flags: Array, count: int) -> Array:
        return np.flatnonzero(flags)

    def read_later(self, number: Array) -> Callable[[], float]:
        return lambda: float(number)

    def is_operand(self, array: Array, dtype: Any) -> bool:
        # NumPy would copy all of an unaligned array, such as a weight mapped from its file.
        has_rows = array.flags.forc or array.strides[-1] == array.itemsize
        return bool(array.dtype == dtype and array.flags.aligned and has_rows)

    def convert(self, source: Array, out: Array) -> Array:
        if source.itemsize == 2 or out.itemsize == 2:  # NumPy has no bfloat16, and slow float16.
            self.run((_COPY,), {LOGITS: source}, out)
        else:
            out[...] = source
        return out

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        from crossent.kernels.cpu import blas  # LLVM is slow to import.

        library = blas.open_blas()
        if library and all(map(blas.suits, (left, right, out))) and out.strides[1] == out.itemsize:
            library.multiply(left, right, out, add=add)
        elif add:
            for rows, columns in blocks_of(out, _PIECE_ELEMENTS):
                out[rows, columns] += left[rows] @ right[:, columns]
        else:
            np.matmul(left, right, out=out)
