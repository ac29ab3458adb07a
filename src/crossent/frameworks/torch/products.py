"""Matrix products on an accelerator, for `kernels.linear`."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch as xp
import torch

from crossent.core.tile import Array, Named, Task


class TensorDevice:
    xp = xp
    default_workspace = 2 << 30
    fewest_rows = 512
    accumulates = True

    def __init__(self, device: torch.device, run: Callable[[Named, Task, Array], Named]) -> None:
        self._device, self._run = device, run

    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return self._run(inputs, task, out)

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
