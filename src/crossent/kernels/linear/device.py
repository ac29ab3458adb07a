"""What the linear functions ask of a device, and of the other processes of a group.

| `Device`          | In                             | For                     | Workspace |
|-------------------|--------------------------------|-------------------------|-----------|
| `CpuDevice`       | `kernels/cpu/products.py`      | NumPy arrays            | 120 MiB   |
| `CpuTensorDevice` | `frameworks/torch/products.py` | tensors on a CPU        | 120 MiB   |
| `CudaDevice`      | the same                       | tensors, with Triton    | 2 GiB     |
| `TensorDevice`    | the same                       | tensors anywhere else   | 2 GiB     |

JAX has a simpler loop of its own, in `frameworks/jax/linear.py`.
"""

from collections.abc import Callable
from typing import Any, Protocol

from crossent.arrays import Arrays
from crossent.formulas.operands import Array, Operand, Values
from crossent.kernels.stages import Kernel, Results


class Device(Protocol):
    """A device's matrix products and kernels, and the limits that planning reads."""

    arrays: Arrays
    is_host: bool
    """Whether it is a CPU, whose values can be read without waiting."""
    default_workspace: int
    min_rows: int
    """With fewer rows in a tile of all the classes, three products take longer than four would."""
    max_unfiltered_work: int
    """Up to this rows x hidden x classes, finding the ignored rows takes longer than it saves."""
    min_effective_hidden: int
    """In that count of work, a smaller hidden size counts as this one.

    Below it, a logit costs more in passes over memory than in products.
    """
    rounds_products: bool
    """Whether its product of 16-bit factors is rounded to their type, as PyTorch's is on a CPU."""
    alignment: int
    """Matrix products are fastest when the class count is a multiple of this."""
    temporaries: int
    """How many arrays of a tile's size `run` may hold, for each of its inputs."""

    def can_fuse(self) -> bool:
        """Whether `run` can take a bfloat16 layer in place of logits."""

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
        """Run a kernel once."""

    def kernel_for(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
        """`run`, for any inputs that have the layouts of these, with any number of rows."""

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        """The `factor_type` and the `sum_type` for some inputs.

        `requested` is autocast's type, or None.
        """

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    def placeholder(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An array that takes no memory, and whose values are never read."""

    def positions(self, flags: Array, count: int) -> Array:
        """The indices of the flags that are set in a vector. There are `count` of them."""

    def read_later(self, number: Array) -> Callable[[], float]:
        """Start copying a number to the host. The function returned waits for that copy alone."""

    def can_multiply(self, array: Array, dtype: Any) -> bool:
        """Whether `multiply` can take the array as a factor of this type, with no copy."""

    def convert(self, source: Array, out: Array) -> Array:
        """Copy `source` to `out`, and return that."""

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        """Store `left @ right` in `out`, or add it."""

    def product(self, left: Array, right: Array, dtype: Any) -> Array:
        """`left @ right` as a new array, rounded once."""

    def column_sums(self, matrix: Array) -> Array:
        """The sum of each column, in float32 or wider."""

    def linear(self, hidden: Array, weight: Array, bias: Array | None) -> Array:
        """`hidden @ weight.T + bias` as a new array, in the type that products give."""


def as_type(device: Device, array: Array, dtype: Any) -> Array:
    """The array itself if it has this type, or else a copy."""
    return array if array.dtype == dtype else copy_as(device, array, dtype)


def as_factor(device: Device, array: Array, dtype: Any) -> Array:
    """The array itself if matrix products can take it, or else a copy."""
    return array if device.can_multiply(array, dtype) else copy_as(device, array, dtype)


def copy_as(device: Device, array: Array, dtype: Any) -> Array:
    """A contiguous copy in some type."""
    return device.convert(array, device.empty(array.shape, dtype))


class Peers(Protocol):
    """The processes that hold the other classes."""

    def gather(self, statistics: Values) -> list[Results]:
        """Every process's statistics, in the order of their classes."""

    def add_up(self, gradient: Array) -> None:
        """Replace `gradient` with its sum over the processes."""
