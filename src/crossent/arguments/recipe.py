"""What a call comes to: the operands that a kernel is given, and those that it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from crossent.arguments.argument import Argument
from crossent.arrays import Host
from crossent.formulas.faults import Fault
from crossent.formulas.operands import Array, Gradient, Operand, ValueType
from crossent.kernels.linear.settings import LinearSettings

Inputs: TypeAlias = Mapping[Operand, Argument | float]


class Check(NamedTuple):
    """A check of values that the kernel makes. Where a call cannot raise, the result is NaN."""

    fault: Fault
    raise_error: Callable[[Sequence[Array], Host], None]
    """Raises the error, given a call's arrays and the rows at fault."""
    waits: bool = False
    """Whether to wait for an accelerator in order to raise."""


class Recipe(NamedTuple):
    """All that a reader has decided about a call.

    It does not depend on the framework's back end.
    """

    inputs: Inputs
    """The given operands: an `Argument` for each array, and the value of each number."""
    results: tuple[Operand, ...]
    """The wanted operands. If there are none, no kernel runs, and `finish` does all the work."""
    finish: Callable[..., Any] | None = None
    """Makes the return value from a call's arrays and its results. By default it is the first."""
    check: Check | None = None
    out: Argument | None = None
    """Where the last result goes."""
    linear: LinearSettings | None = None
    """For the `linear_*` functions, how to run the layer."""
    depends_on_row_count: bool = False
    """Whether its reader would have chosen otherwise for another number of rows."""

    @property
    def measures(self) -> tuple[Operand, ...]:
        """The results that have derivatives."""
        return tuple(result for result in self.results if result.value_type is ValueType.REAL)

    @property
    def is_differentiable(self) -> bool:
        """A call that returns gradients records nothing for autograd."""
        return bool(self.results) and not any(isinstance(one, Gradient) for one in self.results)


Reader: TypeAlias = Callable[..., Recipe]
"""Takes an `Argument` or None for each of a call's arrays, and then its options."""


def reader_named(module: str, name: str) -> Reader:
    reader: Reader = getattr(import_module(module), name)
    return reader
