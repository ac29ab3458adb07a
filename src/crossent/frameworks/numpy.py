"""NumPy arrays, and whatever NumPy can read."""

from typing import Any

import numpy as np

from crossent.core.framework import Framework
from crossent.core.tile import Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.kernels import cpu, linear
from crossent.kernels.cpu.products import CPU
from crossent.kernels.cpu.variant import result_type

_KINDS = {"?": "b"} | dict.fromkeys("bBhHiIlLqQ", "i") | dict.fromkeys("efd", "f")


class _NumPy(Framework):
    xp = np

    def asarray(self, value: Any, like: Array = None) -> Array:
        if type(value) is np.ndarray:
            return value
        if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
            raise ValueError("a masked array's mask would be lost; fill it first, logits with -inf")
        return np.asarray(value)

    def kind(self, array: Array) -> str:
        return _KINDS.get(array.dtype.char) or ("f" if array.dtype.name == "bfloat16" else "other")

    def host(self, array: Array, *, wait: bool = False) -> Any:
        return array

    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return cpu.run(inputs, task, out)

    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        return linear.run(CPU, inputs, measures, gradients, settings)

    def total(self, values: Array, axis: int | None = None) -> Array:
        return np.add.reduce(values, axis, np.float64)

    def cast(self, value: Array, dtype: Any) -> Array:
        """A result without axes is a NumPy scalar, as from NumPy's own reductions."""
        return dtype.type(value) if not value.ndim else value.astype(dtype, copy=False)

    def result_type(self, *arrays: Array) -> Any:
        return result_type(*(array.dtype for array in arrays))

    def precision(self, array: Array) -> tuple[float, float]:
        # NumPy does not know ml_dtypes' bfloat16.
        return (2.0**-7, 2.0**-126) if array.dtype.kind == "V" else super().precision(array)

    def check_writable(self, out: Array, logits: Array) -> None:
        if not isinstance(out, np.ndarray) or not out.flags.writeable:
            raise ValueError("out must be a NumPy array that can be written to")


NUMPY = _NumPy()
