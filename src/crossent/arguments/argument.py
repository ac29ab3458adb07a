"""An array argument as it is read: its shape and type, and how to get it from a call's values.

Reading touches no array. So it is done once for all calls with the same signature.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from crossent.arrays import Arrays, Host
from crossent.formulas.operands import Array

Shape: TypeAlias = tuple[Any, ...]
"""A size is None where it is not known while tracing."""


class Argument(NamedTuple):
    arrays: Arrays
    shape: Shape
    dtype: Any
    get: Callable[[Sequence[Array]], Array]

    @property
    def kind(self) -> str:
        return self.arrays.kind(self.dtype)

    def then(self, step: Callable[..., Array], *others: "Argument", **changes: Any) -> "Argument":
        """`step(self, *others)`, whose shape and type are this one's unless they are given."""
        first, rest = self.get, [other.get for other in others]

        def get(values: Sequence[Array]) -> Array:
            return step(first(values), *[other(values) for other in rest])

        return self._replace(get=get, **changes)

    def real(self, name: str) -> "Argument":
        """In a float type."""
        if self.kind == "other":
            raise ValueError(f"{name} must hold real numbers of at most 64 bits; got {self.dtype}")
        if self.kind == "f":
            return self
        arrays = self.arrays
        return self.then(
            lambda array: arrays.xp.astype(array, arrays.widest_type(array)),
            dtype=arrays.xp.float64,
        )

    def on_host(self, values: Sequence[Array]) -> Host:
        """Its values in a type that NumPy has, for an error's message."""
        arrays, array = self.arrays, self.get(values)
        return arrays.host(arrays.xp.astype(array, arrays.working_type(array), copy=False))

    def sized(self, name: str, source: "Argument", of: str, axes: Sequence[int]) -> "Argument":
        """Checked to have the sizes of some axes of `source`, the argument named `of`."""
        expected = tuple(source.shape[axis] for axis in axes)
        check_shape(name, self.shape, expected, of, source.shape)
        if not any(size is None for size in (*self.shape, *expected)):
            return self
        return self.then(
            lambda array, like: self.arrays.sized_like(name, array, like, axes), source
        )

    def shaped_like(self, name: str, source: "Argument", of: str) -> "Argument":
        return self.sized(name, source, of, range(len(source.shape)))


def arguments_of(arrays: Arrays, values: Sequence[Array]) -> list[Argument | None]:
    return [
        None
        if array is None
        else Argument(arrays, arrays.static_shape(array), array.dtype, itemgetter(k))
        for k, array in enumerate(values)
    ]


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(
        a is None or b is None or a == b for a, b in zip(left, right, strict=True)
    )


def check_shape(name: str, shape: Any, expected: Any, of: str, source: Any) -> None:
    if not same_shape(shape, expected):
        raise ValueError(
            f"shape mismatch: {name} has shape {tuple(shape)}, "
            f"but {of} of shape {tuple(source)} needs {tuple(expected)}"
        )
