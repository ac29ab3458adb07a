"""What the public functions ask of an array framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from crossent.core.tile import Array, Named, Namespace, Task
from crossent.core.tiling import LinearSettings, Shard

if TYPE_CHECKING:
    from crossent.core.objective import Objective


class Framework(ABC):
    """Conversions, the choice of back end, and automatic differentiation.

    Methods that are not abstract suit a framework that needs no rule to differentiate them.
    """

    xp: Namespace

    @abstractmethod
    def asarray(self, value: Any, like: Array = None) -> Array:
        """`value` as an array of this framework, on the device of `like` if that is given."""

    @abstractmethod
    def kind(self, array: Array) -> str:
        """ "b" for booleans, "i" for integers, "f" for floats of up to 64 bits, else "other"."""

    @abstractmethod
    def host(self, array: Array, *, wait: bool = False) -> np.ndarray[Any, Any] | None:
        """The values, for a check. None while tracing, and on an accelerator unless `wait`."""

    @abstractmethod
    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        """Run a kernel (see `core.tile`), with no regard for automatic differentiation."""

    @abstractmethod
    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        """As `run`, on `hidden`, `weight` and `bias` (or their `q_` twins) in place of logits.

        The gradient by each input in `gradients` comes back as `<name>_gradient`.
        """

    def measure(self, inputs: Named, measures: tuple[str, ...]) -> Named:
        """Measures of logits or of probabilities, differentiable."""
        return self.run(inputs, Task(measures))

    def loss(self, inputs: Named, objective: "Objective") -> Array:
        """An objective on logits, differentiable."""
        return objective.loss(self.measure(inputs, tuple(objective.terms)))

    def fill(self, inputs: Named, formula: str, out: Array = None) -> Array:
        """`softmax` or `log_softmax`, differentiable."""
        return self.run(inputs, Task(fill=formula), out)["out"]

    def measure_linear(
        self, inputs: Named, measures: tuple[str, ...], settings: LinearSettings
    ) -> Named:
        """Measures of a linear layer's logits, differentiable."""
        return self.run_linear(inputs, measures, (), settings)

    def linear_loss(
        self,
        inputs: Named,
        upstream: Named,
        settings: LinearSettings,
        loss: Callable[[Named], Array],
    ) -> Array:
        """`loss(measures)`, a scalar whose gradients by the measures are the inputs `upstream`.

        Knowing them now lets a framework form the layer's gradients in the forward pass.
        """
        return loss(self.measure_linear(inputs, tuple([name[2:] for name in upstream]), settings))

    def shard(self, group: Any, inputs: Named, replicated: tuple[Any, ...]) -> Shard:
        """Where this process's rows of `weight` lie among all classes.

        Distributed arrays in `inputs` are replaced with their local parts. `replicated` are
        further arguments that must be the same in every process.
        """
        if group is not None:
            raise ValueError("group needs PyTorch tensors")
        return Shard.whole(inputs["weight"].shape[0])

    def placed_like(self, gradient: Array, given: Any) -> Array:
        """Undo for a gradient what `shard` did to the input `given`."""
        return gradient

    def total(self, values: Array, axis: int | None = None) -> Array:
        """A sum of per-row values, in the widest type."""
        return self.xp.sum(self.xp.astype(values, self.widest_type(values)), axis=axis)

    def cast(self, value: Array, dtype: Any) -> Array:
        return self.xp.astype(value, dtype)

    def result_type(self, *arrays: Array) -> Any:
        """float64 if an array is, else float32."""
        xp = self.xp
        return xp.float64 if any(array.dtype == xp.float64 for array in arrays) else xp.float32

    def widest_type(self, like: Array) -> Any:
        """float64 where the device has it. Integer input is converted to this."""
        return self.xp.float64

    def precision(self, array: Array) -> tuple[float, float]:
        """A float type's epsilon and smallest normal number."""
        info = self.xp.finfo(array.dtype)
        return float(info.eps), float(info.smallest_normal)

    def labels(self, array: Array) -> Array:
        """Integers in the signed type that kernels index with."""
        return array if array.dtype == self.xp.int64 else self.xp.astype(array, self.xp.int64)

    def class_indices(self, array: Array) -> Array:
        """0, 1, ... along the last axis."""
        return self.xp.arange(array.shape[-1])

    def count_rows(self, array: Array, axes: int) -> Array | float:
        """The product of the first `axes` sizes."""
        return float(math.prod(array.shape[:axes]))

    def sized_like(self, name: str, array: Array, like: Array, axes: Sequence[int]) -> Array:
        """`array`, which must have the sizes of some axes of `like`.

        A framework that traces with unknown sizes checks here that they match once it runs.
        """
        return array

    def take(self, table: Array, indices: Array) -> Array:
        return table[indices]

    def spread(self, value: Array, like: Array) -> Array:
        """`value` broadcast to the shape of `like`."""
        return self.xp.broadcast_to(value, like.shape)

    def flatten_rows(self, array: Array) -> Array:
        """`array` with its first two axes made one."""
        return self.xp.reshape(array, (-1, *array.shape[2:]))

    def reshape_like(self, array: Array, like: Array) -> Array:
        return self.xp.reshape(array, like.shape)

    def detach(self, array: Array) -> Array:
        """`array` with no record for automatic differentiation, where arrays carry one."""
        return array

    def stop_gradient(self, array: Array) -> Array:
        """`array` as a constant for every kind of differentiation."""
        return self.detach(array)

    def check_writable(self, out: Array, logits: Array) -> None:
        raise ValueError("out= needs NumPy arrays or PyTorch tensors; these cannot be written to")
