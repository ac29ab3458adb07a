"""What crossent asks of a framework's arrays, beyond the array API."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from crossent.formulas.operands import Array, Holds, Operand, Values
from crossent.formulas.tile import Namespace

Host: TypeAlias = np.ndarray[Any, Any]


class Arrays(ABC):
    xp: Namespace
    index_types: tuple[Any, ...] = ()
    """The types of labels that its back ends take as they are."""

    @abstractmethod
    def adopt(self, values: Sequence[Any]) -> list[Array]:
        """A call's arguments as arrays of this framework, on one device. None stays."""

    @abstractmethod
    def kind(self, dtype: Any) -> str:
        """ "b" for booleans, "i" for integers, "f" for floats of up to 64 bits, else "other"."""

    def host(self, array: Array) -> Host:
        """The values, for an error's message."""
        return np.asarray(array)

    def static_shape(self, array: Array) -> tuple[Any, ...]:
        """The sizes, with None for those that are not known while tracing."""
        return tuple(array.shape)

    def shape(self, array: Array) -> Sequence[Any]:
        """The sizes, as tensors where they are not known while tracing."""
        return tuple(array.shape)

    def sized_like(self, name: str, array: Array, like: Array, axes: Sequence[int]) -> Array:
        """`array`, checked once it is computed to have the sizes of some axes of `like`."""
        return array

    def widest_type(self, like: Array) -> Any:
        """float64 where the device has it. Integer input is converted to this."""
        return self.xp.float64

    def precision(self, dtype: Any) -> tuple[float, float]:
        """A float type's epsilon and smallest normal number."""
        info = self.xp.finfo(dtype)
        return float(info.eps), float(info.smallest_normal)

    def labels(self, array: Array) -> Array:
        """Integers in the signed type that the portable back end indexes with."""
        return self.xp.astype(array, self.xp.int64, copy=False)

    def class_indices(self, array: Array) -> Array:
        """0, 1, ... along the last axis."""
        return self.xp.arange(array.shape[-1])

    def number(self, value: float, like: Array) -> Array:
        """A number as an array of the widest type."""
        return self.xp.asarray(value, dtype=self.widest_type(like))

    def take(self, table: Array, indices: Array) -> Array:
        return table[indices]

    def pick(self, array: Array, indices: Array) -> Array:
        """Along the last axis."""
        return self.xp.take_along_axis(array, indices, axis=-1)

    def add_at(self, array: Array, indices: Array, values: Array, *, in_place: bool) -> Array:
        """Along the last axis. An index may be repeated."""
        raise NotImplementedError

    def extremes(self, indices: Array) -> tuple[int, int] | None:
        """The lowest and the highest, if they can be read at once and nothing is being traced."""
        return None

    def put_at(self, array: Array, indices: Array, values: Array) -> None:
        """Along the last axis of a new array, for indices that have `extremes`."""
        raise NotImplementedError

    def largest(self, array: Array, count: int) -> Array:
        """Where the largest values along the last axis are, largest first."""
        raise NotImplementedError

    def total(self, values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        """A sum in the widest type."""
        return self.xp.sum(self.xp.astype(values, self.widest_type(values)), axis=axis)

    def stop_gradient(self, array: Array) -> Array:
        """`array` as a constant for every kind of differentiation."""
        return array

    def check_writable(self, out: Any, logits: Any) -> None:
        raise ValueError("out= needs NumPy arrays or PyTorch tensors; these cannot be written to")

    def working_type(self, *arrays: Array) -> Any:
        """float64 if an array is, else float32."""
        xp = self.xp
        return xp.float64 if any(array.dtype == xp.float64 for array in arrays) else xp.float32

    def result_type(self, result: Operand, inputs: Values) -> Any:
        if result.like is not None and result.like in inputs:
            return inputs[result.like].dtype
        if result.holds is Holds.REAL:
            return self.working_type(*leaders(inputs))
        if result.holds is Holds.WIDE:
            return self.widest_type(leaders(inputs)[0])
        return self.xp.bool if result.holds is Holds.FLAG else self.xp.int64


def leaders(inputs: Values) -> list[Array]:
    """The inputs that decide the type of the results. The first gives their shape and device."""
    return [value for operand, value in inputs.items() if operand.leads]


def is_number(value: Any) -> bool:
    """Whether a kernel's input is an option's value, and no array."""
    return type(value) is float or type(value) is int
