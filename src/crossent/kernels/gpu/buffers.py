"""Tensors as a plan sees them: all but their values and their addresses."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from crossent.kernels.sizes import dense_strides


@dataclass(frozen=True, eq=False)
class Buffer:
    """The description of a tensor. Buffers compare by identity."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_aligned: bool = True
    """Whether it starts at a whole vector."""
    base: "Buffer | None" = None
    """The buffer whose memory this one is a view of."""

    @classmethod
    def of(cls, tensor: Tensor, is_aligned: bool) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), is_aligned)

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: tuple[int, ...], like: tuple[int, ...] = ()) -> Self:
        """A buffer with no gaps, whose axes lie in the order of the strides `like`."""
        return cls(dtype, shape, tuple(dense_strides(shape, like)))

    def view(self, dtype: torch.dtype, shape: tuple[int, ...]) -> "Buffer":
        return Buffer(dtype, shape, self.strides, self.is_aligned, self.base or self)

    @cached_property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        strides = zip(self.shape, self.strides, strict=True)
        last = sum((size - 1) * step for size, step in strides)
        return self.dtype.itemsize * (last + 1) if math.prod(self.shape) else 0


class Number:
    """Stands for an option's value."""

    base = None


Description = Buffer | Number
Arguments = dict[Any, Description]
"""A kernel's arguments by `Slot`, in the order of its parameters."""
