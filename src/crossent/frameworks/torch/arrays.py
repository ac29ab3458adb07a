"""Tensors through the array API, and as memory for the CPU kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor

from crossent.arrays import Host
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import leaf_types, not_dense, to_numpy, unwrapped
from crossent.frameworks.torch import modes
from crossent.kernels.cpu import pages
from crossent.kernels.cpu.memory import Layout, Memory

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CPU = torch.device("cpu")
_PARALLEL_SUM = 32_768  # From this size on, PyTorch's threads share a sum of all elements.


class TorchArrays(Memory):
    xp = xp
    index_types = (torch.int64, torch.int32)

    def as_arrays(self, values: Sequence[Any]) -> list[Array]:
        values = [_stacked(unwrapped(value)) for value in values]
        like = next(value for value in values if isinstance(value, Tensor))
        return [None if value is None else self._tensor(value, like) for value in values]

    def _tensor(self, value: Any, like: Tensor) -> Array:
        if isinstance(value, Tensor):
            if value.is_nested or value.layout is not torch.strided:
                raise not_dense("nested" if value.is_nested else "sparse")
            value = value.clone() if modes.is_lazy(value) else value
            return value if value.device == like.device else value.to(like.device)
        if isinstance(value, float):
            return self.number(value, like)
        # NumPy keeps Python floats in float64; PyTorch would round them to float32.
        tensor = torch.as_tensor(np.array(to_numpy(value)), device=_CPU)
        if tensor.dtype == torch.float64:
            tensor = tensor.to(self.widest_type(like))
        return tensor.to(like.device)

    def kind(self, dtype: Any) -> str:
        if dtype.is_floating_point or dtype.is_complex:
            return "f" if dtype in _FLOATS else "other"
        return "b" if dtype == torch.bool else "i"

    def host(self, array: Array) -> Host:
        # `numpy()` would forbid resizing the storage for good.
        return np.asarray(array.detach().to(_CPU, copy=True).numpy())

    def widest_type(self, like: Array) -> Any:
        return torch.float64 if like.device.type in ("cpu", "cuda") else torch.float32

    def class_indices(self, array: Array) -> Array:
        return torch.arange(array.shape[-1], device=array.device)

    def number(self, value: float, like: Array) -> Array:
        # A copy from the host would break a CUDA graph's capture.
        return torch.full((), value, dtype=self.widest_type(like), device=like.device)

    def pick(self, array: Array, indices: Array) -> Array:
        # `take_along_dim` would fix an exported program's sizes.
        return array.gather(-1, indices)

    def add_at(self, array: Array, indices: Array, values: Array, *, in_place: bool) -> Array:
        if not in_place and _is_on_host(array) and array.nbytes >= pages.MIN_BYTES:
            array = _on_huge_pages(array.new_empty(array.shape)).copy_(array)
            in_place = True
        if in_place and array.itemsize == 2 and _is_on_host(array):
            # For 16 bits on a CPU, `scatter_add_` makes a float32 copy of the whole array.
            rows = (
                torch.arange(size).view(-1, *[1] * (array.ndim - 1 - axis))
                for axis, size in enumerate(array.shape[:-1])
            )
            return array.index_put_((*rows, indices), values, accumulate=True)
        return (array.scatter_add_ if in_place else array.scatter_add)(-1, indices, values)

    def extremes(self, indices: Array) -> tuple[int, int] | None:
        if not _is_on_host(indices) or not indices.numel():
            return None
        lowest, highest = indices.aminmax()
        return lowest.item(), highest.item()

    def put_at(self, array: Array, indices: Array, values: Array) -> None:
        array.scatter_(-1, indices, values.expand_as(indices))

    def largest(self, array: Array, count: int) -> Array:
        if _is_on_host(array):
            from crossent.kernels.cpu import top_k  # LLVM is slow to import.

            if (found := top_k.largest(self, array, count)) is not None:
                return found
        return array.topk(count).indices

    def total(self, values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        dtype = self.widest_type(values)
        found = values.to(dtype) if axis == () else values.sum(axis, dtype=dtype)
        if not modes.is_traced() and found.numel() == 1 and values.numel() >= _PARALLEL_SUM:
            # This order does not depend on the thread count.
            return values.flatten().cumsum(0, dtype=dtype)[-1].reshape(found.shape)
        return found

    def stop_gradient(self, array: Array) -> Array:
        return array.detach()

    def check_writable(self, out: Any, logits: Any) -> None:
        device = logits.device if isinstance(logits, Tensor) else _CPU
        if not isinstance(out, Tensor) or out.device != device or modes.is_lazy(out):
            raise ValueError(f"out must be a tensor on {device}, like the logits")
        strides = out.stride()
        if 0 in strides and any(n > 1 and s == 0 for n, s in zip(out.shape, strides, strict=True)):
            raise ValueError("out is an expanded tensor, whose elements share memory")

    def stored(self, dtype: Any) -> tuple[str, int]:
        return str(dtype).removeprefix("torch."), dtype.itemsize

    def layout(self, array: Array) -> Layout:
        return array.dtype, array.shape, array.stride()

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(map(array.itemsize.__mul__, array.stride()))

    address = staticmethod(Tensor.data_ptr)  # type: ignore[assignment]

    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: Any
    ) -> Callable[[], Array]:
        allocate = partial(torch.empty_strided, shape, strides, dtype=dtype, device=_CPU)
        if prod(shape) * dtype.itemsize < pages.MIN_BYTES:
            return allocate
        return lambda: _on_huge_pages(allocate())

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        tensor = torch.empty(size=shape, dtype=dtype, device=_CPU)  # The keyword halves the time.
        return _on_huge_pages(tensor) if tensor.nbytes >= pages.MIN_BYTES else tensor

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=torch.contiguous_format)


def _stacked(value: Any) -> Any:
    """Stack a list that holds tensors into one tensor, which keeps their gradients."""
    if not isinstance(value, list | tuple):
        return value
    if not any(issubclass(kind, Tensor) for kind in leaf_types(value)):
        return value
    return torch.stack(ARRAYS.as_arrays(value))


def dense(tensor: Any) -> Any:
    """A tensor with its values in its memory, where it was sparse or lazy. None stays."""
    if tensor is None:
        return None
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.clone() if modes.is_lazy(tensor) else tensor


def _is_on_host(tensor: Tensor) -> bool:
    """Whether it is a real tensor on the CPU, and nothing is being traced or transformed."""
    return tensor.is_cpu and modes.is_ordinary() and modes.has_memory(tensor)


def _on_huge_pages(tensor: Tensor) -> Tensor:
    pages.request(tensor.data_ptr(), tensor.nbytes)
    return tensor


def allocate_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`torch.empty_like`, except that the result for a broadcast tensor is contiguous."""
    order = torch.contiguous_format if 0 in tensor.stride() else torch.preserve_format
    return torch.empty_like(tensor, dtype=dtype, memory_format=order)


ARRAYS = TorchArrays()
