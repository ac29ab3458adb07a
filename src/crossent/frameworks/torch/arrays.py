"""Tensors through the array API, where PyTorch's own autograd does the differentiating."""

from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch.autograd import forward_ad

from crossent.core.framework import Framework
from crossent.core.tile import Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks import unwrapped
from crossent.frameworks.torch.views import as_array
from crossent.kernels import portable

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether operations are being recorded, so that values may not be read or acted on."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )


class TorchArrays(Framework):
    xp = xp

    def asarray(self, value: Any, like: Array = None) -> Array:
        value = unwrapped(value)
        if isinstance(value, torch.Tensor):
            return value if like is None or value.device == like.device else value.to(like.device)
        if isinstance(value, float):  # A copy from the host would break a CUDA graph's capture.
            return torch.full((), value, dtype=self.widest_type(like), device=like.device)
        # NumPy keeps Python floats in float64; PyTorch would round them to float32.
        tensor = torch.as_tensor(np.array(value))
        if tensor.dtype == torch.float64:
            tensor = tensor.to(self.widest_type(like))
        return tensor.to(like.device)

    def kind(self, array: Array) -> str:
        if array.dtype.is_floating_point or array.dtype.is_complex:
            return "f" if array.dtype in _FLOATS else "other"
        return "b" if array.dtype == torch.bool else "i"

    def host(self, array: Array, *, wait: bool = False) -> Any:
        if is_traced() or type(array) not in (torch.Tensor, torch.nn.Parameter) or array.is_meta:
            return None
        if torch._C._are_functorch_transforms_active() or not (wait or array.is_cpu):
            return None
        return as_array(array.cpu())

    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        results = portable.run(self, inputs, task)
        return results if out is None else results | {"out": out.copy_(results["out"])}

    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        raise NotImplementedError(
            "crossent's linear_* functions have first derivatives by backward() alone: "
            "no second derivatives, forward mode or torch.func"
        )

    def cast(self, value: Array, dtype: Any) -> Array:
        return value.to(dtype)

    def widest_type(self, like: Array) -> Any:
        return torch.float64 if like.device.type in ("cpu", "cuda") else torch.float32

    def class_indices(self, array: Array) -> Array:
        return torch.arange(array.shape[-1], device=array.device)

    def take(self, table: Array, indices: Array) -> Array:
        # An index without axes would be fetched to the host.
        return table[indices[None]][0]

    def detach(self, array: Array) -> Array:
        return array.detach()


ARRAYS = TorchArrays()
