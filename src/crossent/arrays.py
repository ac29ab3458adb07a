"""What crossent asks of a framework's arrays, beyond the array API."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from crossent.formulas.operands import Array, Operand, Values, ValueType
from crossent.formulas.tile import Namespace

Host: TypeAlias = np.ndarray[Any, Any]
"""A NumPy array, as the errors' messages read."""


class Arrays(ABC):
    """The operations that a framework provides. The defaults use the array API, through `xp`."""

    xp: Namespace
    index_types: tuple[Any, ...] = ()
    """The integer types of labels that its back ends take without a conversion."""

    @abstractmethod
    def as_arrays(self, values: Sequence[Any]) -> list[Array]:
        """Convert a call's arguments to arrays of this framework, on one device. None stays."""

    @abstractmethod
    def kind(self, dtype: Any) -> str:
        """Return "b" for booleans, "i" for integers, "f" for floats up to 64 bits, or "other"."""

    def host(self, array: Array) -> Host:
        """Copy the values to NumPy, for an error's message."""
        return np.asarray(array)

    def static_shape(self, array: Array) -> tuple[Any, ...]:
        """The sizes, with None for those that are not known while tracing."""
        return tuple(array.shape)

    def shape(self, array: Array) -> Sequence[Any]:
        """The sizes, as tensors where they are not known while tracing."""
        return tuple(array.shape)

    def sized_like(self, name: str, array: Array, like: Array, axes: Sequence[int]) -> Array:
        """Return `array`, with a check at run time that it has the sizes of some axes of `like`.

        Only a framework that traces with unknown sizes needs this.
        """
        return array

    def widest_type(self, like: Array) -> Any:
        """float64 where the device has it. Integer input is converted to this."""
        return self.xp.float64

    def precision(self, dtype: Any) -> tuple[float, float]:
        """A float type's epsilon and smallest normal number."""
        info = self.xp.finfo(dtype)
        return float(info.eps), float(info.smallest_normal)

    def labels(self, array: Array) -> Array:
        """Convert integers to the signed type that the portable back end indexes with."""
        return self.xp.astype(array, self.xp.int64, copy=False)

    def class_indices(self, array: Array) -> Array:
        """The vector 0, 1, ..., as long as the last axis of `array`."""
        return self.xp.arange(array.shape[-1])

    def number(self, value: float, like: Array) -> Array:
        """Make a Python number an array of the widest type, on the device of `like`."""
        return self.xp.asarray(value, dtype=self.widest_type(like))

    def take(self, table: Array, indices: Array) -> Array:
        """Index a vector with an array of any shape."""
        return table[indices]

    def pick(self, array: Array, indices: Array) -> Array:
        """Gather each row's values at its own `indices`, along the last axis."""
        return self.xp.take_along_axis(array, indices, axis=-1)

    def add_at(self, array: Array, indices: Array, values: Array, *, in_place: bool) -> Array:
        """Add `values` at each row's `indices`, along the last axis. An index may be repeated."""
        raise NotImplementedError

    def extremes(self, indices: Array) -> tuple[int, int] | None:
        """The lowest and the highest index; or None while tracing, or on an accelerator."""
        return None

    def put_at(self, array: Array, indices: Array, values: Array) -> None:
        """Store `values` at each row's `indices` in a contiguous array on the host."""
        raise NotImplementedError

    def largest(self, array: Array, count: int) -> Array:
        """The indices of the `count` largest values along the last axis, largest first."""
        raise NotImplementedError

    def total(self, values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        """Sum in the widest type."""
        return self.xp.sum(self.xp.astype(values, self.widest_type(values)), axis=axis)

    def stop_gradient(self, array: Array) -> Array:
        """`array` as a constant for every kind of differentiation."""
        return array

    def check_writable(self, out: Any, logits: Any) -> None:
        """Raise `ValueError` unless `out` can take a result that is shaped like `logits`."""
        raise ValueError("out= needs NumPy arrays or PyTorch tensors; these cannot be written to")

    def working_type(self, *arrays: Array) -> Any:
        """The type to compute in: float64 if one of the arrays has it, and otherwise float32."""
        xp = self.xp
        return xp.float64 if any(array.dtype == xp.float64 for array in arrays) else xp.float32

    def result_type(self, result: Operand, inputs: Values) -> Any:
        """The type in which a kernel stores a result, given these inputs."""
        if result.like is not None and result.like in inputs:
            return inputs[result.like].dtype
        if result.value_type is ValueType.REAL:
            return self.working_type(*primary_inputs(inputs))
        if result.value_type is ValueType.WIDE:
            return self.widest_type(primary_inputs(inputs)[0])
        return self.xp.bool if result.value_type is ValueType.FLAG else self.xp.int64


def primary_inputs(inputs: Values) -> list[Array]:
    """The inputs that decide the type of the results. The first gives their shape and device."""
    return [value for operand, value in inputs.items() if operand.is_primary]


def is_number(value: Any) -> bool:
    """Whether a kernel's input is an option's value, and no array."""
    return type(value) is float or type(value) is int
