"""CPU tensors as NumPy arrays and back, without a copy."""

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from crossent.formulas.operands import Array

BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])
"""How to pass bfloat16 without ml_dtypes."""


def as_array(value: Array) -> Array:
    """A number stays one."""
    if not isinstance(value, torch.Tensor):
        return value
    # `numpy()` forbids resizing a storage for good, which FSDP needs; a DLPack twin has its own.
    twin = from_dlpack(to_dlpack(value.detach()))
    if twin.dtype == torch.bfloat16:
        return twin.view(torch.uint16).numpy().view(BFLOAT16_BITS)
    return twin.numpy()


def as_tensor(value: Array) -> Array:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == BFLOAT16_BITS:
        return torch.from_numpy(value.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(value)
