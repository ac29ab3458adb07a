"""What the linear functions ask of a device, and of the other processes of a group."""

from collections.abc import Callable
from typing import Any, Protocol

from crossent.arrays import Arrays
from crossent.formulas.operands import Array, Operand, Values
from crossent.kernels.stages import Kernel, Results


class Device(Protocol):
    arrays: Arrays
    is_host: bool
    """Whether its values can be read without waiting."""
    default_workspace: int
    fewest_rows: int
    """With fewer whole rows in a tile, three matrix products take longer than four."""
    small_work: int
    """The most rows x hidden x classes for which counting the rows does not pay."""
    small_depth: int
    """Up to this hidden size, a logit costs more in passes than in products."""
    rounds: bool
    """Whether a product of 16-bit factors is rounded to their type."""
    alignment: int
    """Matrix products are fastest on a multiple of so many classes."""
    temporaries: int
    """How many arrays of a tile's size `run` may hold, for each of its inputs."""

    def can_fuse(self) -> bool:
        """Whether `run` can take a bfloat16 layer in place of logits."""

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results: ...

    def kernel_for(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
        """`run`, for any inputs that have the layouts of these, with any number of rows."""

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        """The type of the factors of matrix products, and that of sums of such products."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def stand_in(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An array that takes no memory, and whose values are never read."""

    def positions(self, flags: Array, count: int) -> Array:
        """Where the `count` flags of a vector are set."""

    def read_later(self, number: Array) -> Callable[[], float]:
        """Gives a call that waits for this number, but not for what is queued in between."""

    def is_operand(self, array: Array, dtype: Any) -> bool:
        """Whether `multiply` can take the array as it is."""

    def convert(self, source: Array, out: Array) -> Array:
        """Copy `source` to `out`, and return that."""

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        """Store `left @ right` in `out`, or add it."""

    def product(self, left: Array, right: Array, dtype: Any) -> Array:
        """`left @ right` as a new array, rounded once."""

    def column_sums(self, matrix: Array) -> Array:
        """In the type of sums."""

    def linear(self, hidden: Array, weight: Array, bias: Array | None) -> Array:
        """`hidden @ weight.T + bias` as a new array, in the type that products give."""


def as_type(device: Device, array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    return device.convert(array, device.empty(array.shape, dtype))


def as_operand(device: Device, array: Array, dtype: Any) -> Array:
    """Itself if matrix products can take it, or else a copy."""
    if device.is_operand(array, dtype):
        return array
    return device.convert(array, device.empty(array.shape, dtype))


class Peers(Protocol):
    """The processes that hold the other classes."""

    def gather(self, statistics: Values) -> list[Results]:
        """Every process's statistics, in the order of their classes."""

    def add_up(self, gradient: Array) -> None:
        """Replace `gradient` with its sum over the processes."""
