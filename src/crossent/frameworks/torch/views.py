"""CPU tensors as NumPy arrays and back, without a copy."""

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from crossent.core.tile import Array, Named
from crossent.kernels.cpu.variant import BFLOAT16_BITS


def as_array(tensor: torch.Tensor) -> Array:
    # `numpy()` forbids resizing a storage for good, which FSDP needs; a DLPack twin has its own.
    twin = from_dlpack(to_dlpack(tensor.detach().resolve_neg()))
    if twin.dtype == torch.bfloat16:
        return twin.view(torch.uint16).numpy().view(BFLOAT16_BITS)
    return twin.numpy()


def as_arrays(inputs: Named) -> Named:
    def convert(name: str, value: Array) -> Array:
        if isinstance(value, float):
            return value
        # The upstream gradient of a sum is one number, expanded.
        uniform = name[:2] == "d_" and value.numel() > 1 and not any(value.stride())
        return float(value[(0,) * value.ndim]) if uniform else as_array(value)

    return {name: convert(name, value) for name, value in inputs.items()}


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16_BITS:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def allocate_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty_like`, except that a broadcast tensor's twin is contiguous.

    On the CPU the memory comes from NumPy, which asks for huge pages; faulting in small ones
    takes several times as long as a kernel.
    """
    order = torch.contiguous_format if 0 in tensor.stride() else torch.preserve_format
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.numel() < 1 << 20:
        return torch.empty_like(tensor, dtype=dtype, memory_format=order)
    strides = torch.empty_like(tensor, device="meta", memory_format=order).stride()
    memory = torch.from_numpy(np.empty(tensor.numel() * dtype.itemsize, np.uint8))
    return torch.empty(0, dtype=dtype).set_(memory.untyped_storage(), 0, tensor.shape, strides)
