"""An array argument as a reader sees it: its shape and type, but not its values."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from crossent.arrays import Arrays, Host
from crossent.formulas.operands import Array

Shape: TypeAlias = tuple[Any, ...]
"""A size is None where it is not known while tracing."""


class Argument(NamedTuple):
    """Describes an array, and knows how to get it from the arrays of any call like this one.

    A reader transforms it lazily with `map`. The steps run on each later call, through `get`.
    """

    arrays: Arrays
    shape: Shape
    dtype: Any
    get: Callable[[Sequence[Array]], Array]
    """Gives the array, from the list of a call's arrays."""

    @property
    def kind(self) -> str:
        """The kind of its type, as `Arrays.kind` gives it."""
        return self.arrays.kind(self.dtype)

    def map(self, step: Callable[..., Array], *others: "Argument", **changes: Any) -> "Argument":
        """Describe the result of `step(self, *others)`.

        Its shape and type are this argument's, unless `changes` gives others.
        """
        first = self.get
        rest = [other.get for other in others]

        def get(values: Sequence[Array]) -> Array:
            return step(first(values), *[other(values) for other in rest])

        return self._replace(get=get, **changes)

    def as_float(self, name: str) -> "Argument":
        """Convert integers and booleans to floats, and refuse other types, such as complex ones."""
        if self.kind == "other":
            raise ValueError(f"{name} must hold real numbers of at most 64 bits; got {self.dtype}")
        if self.kind == "f":
            return self
        arrays = self.arrays
        return self.map(
            lambda array: arrays.xp.astype(array, arrays.widest_type(array)),
            dtype=arrays.xp.float64,
        )

    def on_host(self, values: Sequence[Array]) -> Host:
        """Its values in a type that NumPy has, for an error's message."""
        arrays = self.arrays
        array = self.get(values)
        return arrays.host(arrays.xp.astype(array, arrays.working_type(array), copy=False))

    def with_sizes_of(
        self, name: str, source: "Argument", of: str, axes: Sequence[int]
    ) -> "Argument":
        """Check that its shape is the sizes of some `axes` of `source`.

        The error's message calls this argument `name`, and the source `of`. Sizes that are unknown
        while tracing are checked at run time.
        """
        expected = tuple(source.shape[axis] for axis in axes)
        check_shape(name, self.shape, expected, of, source.shape)
        if not any(size is None for size in (*self.shape, *expected)):
            return self
        return self.map(lambda array, like: self.arrays.sized_like(name, array, like, axes), source)

    def with_shape_of(self, name: str, source: "Argument", of: str) -> "Argument":
        """Check that it has the whole shape of `source`."""
        return self.with_sizes_of(name, source, of, range(len(source.shape)))


def describe_arguments(arrays: Arrays, values: Sequence[Array]) -> list[Argument | None]:
    """An `Argument` for each of a call's arrays, and None for each that is None."""
    return [
        None
        if array is None
        else Argument(arrays, arrays.static_shape(array), array.dtype, itemgetter(k))
        for k, array in enumerate(values)
    ]


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether two shapes may be equal. An unknown size matches any."""
    return len(left) == len(right) and all(
        a is None or b is None or a == b for a, b in zip(left, right, strict=True)
    )


def check_shape(name: str, shape: Any, expected: Any, of: str, source: Any) -> None:
    """Raise unless the argument `name` has the `expected` shape.

    The message says that the argument named `of`, whose shape is `source`, needs that.
    """
    if not same_shape(shape, expected):
        raise ValueError(
            f"shape mismatch: {name} has shape {tuple(shape)}, "
            f"but {of} of shape {tuple(source)} needs {tuple(expected)}"
        )
