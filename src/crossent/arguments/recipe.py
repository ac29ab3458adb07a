"""What a call comes to: the operands that a kernel is given, and those that it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from crossent.arguments.argument import Argument
from crossent.arrays import Host
from crossent.formulas.losses import Fault
from crossent.formulas.operands import Array, Gradient, Holds, Operand
from crossent.kernels.linear.settings import LinearSettings

Inputs: TypeAlias = Mapping[Operand, Argument | float]


class Check(NamedTuple):
    """A check of values, which the kernel makes. Where a call cannot raise, the result is NaN."""

    fault: Fault
    explain: Callable[[Sequence[Array], Host], None]
    """Raises, given a call's values and the rows at fault."""
    waits: bool = False
    """Whether it is worth waiting for an accelerator."""


class Recipe(NamedTuple):
    inputs: Inputs
    results: tuple[Operand, ...]
    finish: Callable[..., Any] | None = None
    """Makes the return value from a call's values and its results. By default it is the first."""
    check: Check | None = None
    out: Argument | None = None
    """Where the last result goes."""
    linear: LinearSettings | None = None
    is_for_these_rows: bool = False
    """Whether its reader would have chosen otherwise for another number of rows."""

    @property
    def measures(self) -> tuple[Operand, ...]:
        """The results that have derivatives."""
        return tuple(result for result in self.results if result.holds is Holds.REAL)

    @property
    def is_differentiable(self) -> bool:
        """A call that returns gradients records nothing for autograd."""
        return bool(self.results) and not any(isinstance(one, Gradient) for one in self.results)


Reader: TypeAlias = Callable[..., Recipe]
"""Takes an `Argument` or None for each of a call's values, and then its options."""


def reader_named(module: str, name: str) -> Reader:
    reader: Reader = getattr(import_module(module), name)
    return reader
