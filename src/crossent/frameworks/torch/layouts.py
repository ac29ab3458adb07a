"""The layouts of tensors, as keys of cached plans. Every kernel's tensors pass through here."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from crossent.frameworks.engine import rows_pattern
from crossent.frameworks.torch import modes


def describe(tensors: Iterable[Any], first: Tensor) -> list[Any] | None:
    """The signature of some tensors; or None unless each is plain and on the device of `first`.

    It refuses a tensor that reaches past its storage, as a weight does that FSDP has freed.
    """
    if not modes.is_plain(first):
        return None
    device = first.device
    rows = first.shape[:-1]
    axes = len(rows)
    found = [device, rows_pattern(rows)]
    for tensor in tensors:
        if tensor is None:
            found.append(None)
            continue
        if tensor is not first and not (modes.is_plain(tensor) and tensor.device == device):
            return None
        shape, strides = tensor.shape, None
        if tensor.is_contiguous():
            length = tensor.nbytes
        else:
            strides = tensor.stride()
            steps = zip(shape, strides, strict=True)
            length = tensor.itemsize * (1 + sum([(size - 1) * step for size, step in steps]))
        stored = tensor.untyped_storage().nbytes()
        if length and stored < length + tensor.storage_offset() * tensor.itemsize:
            raise ValueError(
                f"a tensor of shape {tuple(shape)} has no memory for its values, as its storage "
                f"holds {stored} bytes. Under FSDP, call crossent in the forward method of the "
                "module that owns the weight"
            )
        # The upstream gradient of a sum is one number, expanded over any number of rows.
        takes_any_rows = strides is None or (tensor is not first and not any(strides))
        if takes_any_rows and shape[:axes] == rows:
            found += tensor.dtype, tensor.requires_grad, True, shape[axes:], strides
        else:
            found += tensor.dtype, tensor.requires_grad, False, shape, strides
    return found


def check_storage(values: Iterable[Any]) -> None:
    """Make only the check of `describe`, for a call whose plan is not cached."""
    for value in values:
        if isinstance(value, Tensor):
            describe([value], value)
