"""Matrix products on the CPU, for `kernels.linear`.

They go through NumPy's BLAS for PyTorch tensors too: see docs/performance.md for the measurement.
"""

from typing import Any

import numpy as np

from crossent.core.tile import Array, Named, Namespace, Task
from crossent.kernels import cpu
from crossent.kernels.cpu.variant import result_type


class _Cpu:
    xp: Namespace = np
    default_workspace = 120 << 20
    fewest_rows = 48
    accumulates = False
    alignment = 1
    temporaries = 0

    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return cpu.run(inputs, task, out)

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        # 16-bit products are slower than float32 ones on most processors.
        dtype = result_type(*(array.dtype for array in arrays))
        return dtype, dtype

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def is_operand(self, array: Array, dtype: Any) -> bool:
        # NumPy would copy all of an unaligned array, such as a weight mapped from its file.
        has_rows = array.flags.forc or array.strides[-1] == array.itemsize
        return bool(array.dtype == dtype and array.flags.aligned and has_rows)

    def convert(self, source: Array, out: Array) -> Array:
        if source.itemsize == 2 or out.itemsize == 2:  # NumPy has no bfloat16, and slow float16.
            cpu.run({"logits": source}, Task(fill="copy"), out)
        else:
            out[...] = source
        return out

    def multiply(self, left: Array, right: Array, out: Array, scratch: Array, *, add: bool) -> None:
        with np.errstate(all="ignore"):
            if add:
                out += np.matmul(left, right, out=scratch[: out.size].reshape(out.shape))
            else:
                np.matmul(left, right, out=out)


CPU = _Cpu()
