"""What PyTorch is doing with the operations that run now. Its private names are all here."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from crossent.frameworks.versions import warn_of_change

_PLAIN = (torch.Tensor, torch.nn.Parameter)

try:
    _count_dispatch_modes = torch._C._len_torch_dispatch_stack
    is_jit_tracing = torch._C._is_tracing
    without_autocast: Any = torch._C._DisableAutocast
    accumulates_in_float16 = torch._C._get_cublas_allow_fp16_accumulation
    in_torch_func = torch._C._are_functorch_transforms_active
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    """Whether a tensor is a gradient of `torch.autograd.grad(is_grads_batched=True)`."""
    _is_zero: Any = torch.Tensor._is_zerotensor
    _dual: Any = forward_ad
    _dual._current_level  # noqa: B018
except AttributeError as error:
    # Every call is then taken for an export, which holds only standard operations.
    warn_of_change(torch, error)
    _count_dispatch_modes = is_jit_tracing = lambda: True
    accumulates_in_float16 = in_torch_func = lambda: False
    is_batched = _is_zero = lambda tensor: False
    without_autocast, _dual = nullcontext, SimpleNamespace(_current_level=-1)


def is_ordinary() -> bool:
    """Whether operations just run, with no tracer or transform other than autograd."""
    return not (
        _count_dispatch_modes() or is_jit_tracing() or _dual._current_level >= 0 or in_torch_func()
    )


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is under way."""
    return bool(_dual._current_level >= 0 or in_torch_func())


def is_traced() -> bool:
    """Whether operations are being recorded, so that values may not be read or acted on."""
    return bool(_count_dispatch_modes() or is_jit_tracing())


def is_exported() -> bool:
    """Whether the record will outlive this process, and so must hold standard operations."""
    return is_jit_tracing() or torch.compiler.is_exporting()


def direct_apply(function: Any) -> Any:
    """`function.apply` without its 5 us of checks for `torch.func`, whose calls never come here."""
    return super(torch.autograd.Function, function).apply


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values, as for a lazily negated or all-zero tensor."""
    return bool(tensor.is_neg() or _is_zero(tensor))


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor whose memory holds its values."""
    return (
        type(value) in _PLAIN
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or value.is_neg() or _is_zero(value))
    )


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether it is no subclass that stands for a tensor, and not on the meta device."""
    return type(tensor) in _PLAIN and not tensor.is_meta
