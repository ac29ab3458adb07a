"""Arrays in the processor's memory, which kernels read where they lie."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from crossent.arrays import Arrays
from crossent.formulas.operands import Array

Layout: TypeAlias = tuple[Any, ...]
"""An array's type, shape and strides, in whatever form is quickest to get."""


class Storable(Arrays):
    """What it takes to match a kernel to some arrays, which need not exist yet."""

    @abstractmethod
    def stored(self, dtype: Any) -> tuple[str, int]:
        """NumPy's name for a type, and its size."""

    @abstractmethod
    def byte_strides(self, array: Array) -> tuple[int, ...] | None:
        """The strides in bytes, or None if the array is not in this machine's byte order."""

    @abstractmethod
    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: Any
    ) -> Callable[[], Array]:
        """A function that makes empty arrays with these strides, which count elements."""


class Memory(Storable):
    """What it also takes to call that kernel from Python."""

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @staticmethod
    @abstractmethod
    def address(array: Array) -> int: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        """A new array in row-major order."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """A copy in row-major order, and in this machine's byte order."""
