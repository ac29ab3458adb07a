"""Tensors as a plan sees them: all but their values and their addresses."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from crossent.kernels.cpu.memory import dense_steps


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: torch.dtype
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    is_aligned: bool = True
    """Whether it starts at a whole vector."""
    base: "Buffer | None" = None
    """The one whose memory it has."""

    @classmethod
    def of(cls, tensor: Tensor, is_aligned: bool) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), is_aligned)

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: tuple[int, ...], like: tuple[int, ...] = ()) -> Self:
        """With its axes in the order of the steps `like`."""
        return cls(dtype, shape, tuple(dense_steps(shape, like)))

    def view(self, dtype: torch.dtype, shape: tuple[int, ...]) -> "Buffer":
        return Buffer(dtype, shape, self.steps, self.is_aligned, self.base or self)

    @cached_property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        steps = zip(self.shape, self.steps, strict=True)
        last = sum((size - 1) * step for size, step in steps)
        return self.dtype.itemsize * (last + 1) if math.prod(self.shape) else 0


class Number:
    """Stands for an option's value."""

    base = None


Described = Buffer | Number
Arguments = dict[Any, Described]
"""By `Slot`, in the order of a kernel's parameters."""
