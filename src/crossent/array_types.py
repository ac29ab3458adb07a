"""Annotations that tell a type checker which kind of array a function returns.

A function that takes `ArrayLike[ArrayT]` and returns `ArrayT` gives a PyTorch tensor for a PyTorch
tensor, and likewise for JAX and TensorFlow. Lists, NumPy arrays and data frames leave `ArrayT`
open, so they follow any tensor beside them, and otherwise get its default: a NumPy array.

Each framework's array is recognised by a few members that no other has. So nothing here imports a
framework, even for a type checker, and none has to be installed.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    # Before Python 3.13 only this `TypeVar` takes a default. Type checkers have it built in.
    import typing_extensions
    from numpy.typing import NDArray

    ArrayT = typing_extensions.TypeVar("ArrayT", default=NDArray[Any])
    ArrayT_co = typing_extensions.TypeVar("ArrayT_co", covariant=True, default=Any)
else:
    ArrayT = TypeVar("ArrayT")
    ArrayT_co = TypeVar("ArrayT_co", covariant=True)


# The type comes from a method's result and not from the object itself, so that a subclass such as
# `torch.nn.Parameter` gives a plain tensor.
class TorchTensor(Protocol[ArrayT_co]):
    def detach(self) -> ArrayT_co: ...


class JaxArray(Protocol[ArrayT_co]):
    @property
    def sharding(self) -> object: ...
    def __neg__(self) -> ArrayT_co: ...


class TensorFlowTensor(Protocol[ArrayT_co]):
    @property
    def op(self) -> object: ...
    def __abs__(self) -> ArrayT_co: ...


class ConvertsToNumPy(Protocol):
    """A series or data frame of pandas, Polars, Arrow or xarray."""

    def to_numpy(self) -> Any: ...


# No tensor may fit two of these members, or mypy would leave `ArrayT` open. That rules out NumPy's
# own `ArrayLike`, which anything with `__array__` fits.
ArrayLike: TypeAlias = (
    TorchTensor[ArrayT]
    | JaxArray[ArrayT]
    | TensorFlowTensor[ArrayT]
    | np.ndarray[Any, Any]
    | np.generic
    | ConvertsToNumPy
    | Sequence[Any]
    | float
)
