"""Arrays in the processor's memory, which kernels read where they lie."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from crossent.arrays import Arrays
from crossent.formulas.operands import Array

Layout: TypeAlias = tuple[Any, ...]
"""An array's type, shape and strides, in whatever form is quickest to get."""


class Storable(Arrays):
    """What it takes to fit a kernel to some arrays, which need not exist yet."""

    @abstractmethod
    def stored(self, dtype: Any) -> tuple[str, int]:
        """NumPy's name for a type, and its size."""

    @abstractmethod
    def byte_strides(self, array: Array) -> tuple[int, ...] | None:
        """None if it is not in this machine's byte order."""

    @abstractmethod
    def allocator(
        self, shape: Sequence[int], steps: Sequence[int], dtype: Any
    ) -> Callable[[], Array]:
        """Makes empty arrays. `steps` are their strides, in elements."""


class Memory(Storable):
    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @staticmethod
    @abstractmethod
    def address(array: Array) -> int: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        """In row-major order."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """In row-major order, and this machine's byte order."""


def dense_steps(shape: Sequence[int], like: Sequence[int] = ()) -> tuple[int, ...]:
    """Strides with no gaps, in the order of the strides `like` unless one of those is 0."""
    order = list(range(len(shape)))
    if like and all(stride or size == 1 for stride, size in zip(like, shape, strict=True)):
        long = [axis for axis in order if shape[axis] != 1]
        ranked = iter(sorted(long, key=lambda axis: -abs(like[axis])))
        order = [next(ranked) if axis in long else axis for axis in order]
    steps, step = [0] * len(shape), 1
    for axis in reversed(order):
        steps[axis], step = step, step * max(shape[axis], 1)
    return tuple(steps)
