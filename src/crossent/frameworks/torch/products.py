"""Matrix products on an accelerator, for `kernels.linear`."""

from collections.abc import Callable
from typing import Any

import torch

from crossent.arrays import Arrays
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels.stages import Results


class TensorDevice:
    """Any device, with the portable path between float32 or float64 products."""

    arrays: Arrays = ARRAYS
    default_workspace = 2 << 30
    fewest_rows = 512
    accumulates = True
    alignment = 1
    temporaries = 16

    def __init__(self, device: torch.device, run: Callable[..., Results]) -> None:
        self._device, self._run = device, run

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
        return self._run(wanted, inputs, out)

    def stand_in(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.empty((), dtype).expand(shape)

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        double = any(array.dtype == torch.float64 for array in arrays)
        dtype = torch.float64 if double else torch.float32
        return dtype, dtype

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def is_operand(self, array: Array, dtype: Any) -> bool:
        return bool(array.dtype == dtype and 1 in array.stride())

    def convert(self, source: Array, out: Array) -> Array:
        return out.copy_(source)

    def multiply(self, left: Array, right: Array, out: Array, scratch: Array, *, add: bool) -> None:
        torch.addmm(out, left, right, beta=int(add), out=out)


class CudaDevice(TensorDevice):
    """The Triton kernels between cuBLAS products, whose 16-bit factors give float32 results."""

    # cuBLAS keeps its fast kernels for rows of whole 16-byte vectors. This gives cache lines.
    alignment = 64
    temporaries = 0

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        dtypes = {array.dtype for array in arrays}
        factor = requested or (dtypes.pop() if len(dtypes) == 1 else torch.float32)
        # With this switch on, PyTorch refuses float32 results of float16 factors.
        if factor == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            factor = torch.float32
        return factor, torch.float32

    def multiply(self, left: Array, right: Array, out: Array, scratch: Array, *, add: bool) -> None:
        if left.dtype == out.dtype:
            super().multiply(left, right, out, scratch, add=add)
        else:
            torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
