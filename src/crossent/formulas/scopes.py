"""What a formula is given: a `Row`, or an `Element`, which is one class of a row.

Indexing either with an operand gives its value, as in `row[LABELS]` or `at[LOGITS]`. An operand
that the kernel was not given is computed on first use: a measure by its formula, and a gradient by
the chain rule. `xp` is the namespace of array functions, as in the array API.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache, wraps
from typing import Any, Self, TypeVar, cast

from crossent.formulas.operands import Array, Formula, Gradient, Kind, Measure, Operand, Values
from crossent.formulas.tile import Point, Tile

Function = TypeVar("Function", bound=Callable[..., Any])
BY_CLASS = (Kind.FULL, Kind.PER_CLASS)


class Row:
    """The rows of a tile. Each formula is written as if there were one."""

    def __init__(self, tile: Tile, given: frozenset[Operand]) -> None:
        self.tile, self.xp, self.dtype, self.given = tile, tile.xp, tile.dtype, given
        self.known: dict[Any, Array] = {}
        """The values of operands and of `cached` formulas, as far as they have been computed."""

    def __contains__(self, operand: Operand) -> bool:
        """Whether the kernel was given it."""
        return operand in self.given

    def __getitem__(self, operand: Operand) -> Array:
        if operand not in self.known:
            given = operand in self.given
            self.known[operand] = (
                self.tile.given[operand] if given else _compute(self, self, operand)
            )
        return self.known[operand]

    def get(self, option: Operand) -> Array | None:
        """The value of an option, or None if it is off."""
        return self[option] if option in self.given else None

    def times(self, factor: Operand, value: Array) -> Array:
        """Multiply `value` by the operand `factor` if that was given."""
        return value * self[factor] if factor in self else value

    def with_statistics(self, statistics: Values) -> Self:
        """The same rows, with other statistics and nothing that was derived from the old ones."""
        row = type(self)(self.tile, self.given)
        row.known.update(statistics)
        return row


class Element:
    """One class of a row. Formulas call it `at`, as in "the logit at this class"."""

    def __init__(self, row: Row, point: Point) -> None:
        self.row, self.point, self.xp = row, point, row.xp
        self.known: dict[Any, Array] = {}

    def __getitem__(self, operand: Operand) -> Array:
        if operand.kind not in BY_CLASS:
            return self.row[operand]
        if operand not in self.known:
            given = operand in self.row
            self.known[operand] = (
                self.point[operand] if given else _compute(self, self.row, operand)
            )
        return self.known[operand]

    def times(self, factor: Operand, value: Array) -> Array:
        """Multiply `value` by the operand `factor` if that was given."""
        return value * self[factor] if factor in self.row else value


def cached(formula: Function) -> Function:
    """Cache a formula's result in its last argument: a `Row`, an `Element` or a `Part`."""

    @wraps(formula)
    def remembered(*arguments: Any) -> Array:
        known = arguments[-1].known
        key = (formula, *arguments[:-1])
        if key not in known:
            known[key] = formula(*arguments)
        return known[key]

    return cast(Function, remembered)


def _compute(scope: Row | Element, row: Row, operand: Operand) -> Array:
    """Compute an operand that the kernel was not given."""
    if isinstance(operand, Measure):
        return operand.value(scope)
    if not isinstance(operand, Gradient):
        raise KeyError(f"a formula needs {operand}, which was not given")
    # This is the chain rule: a term for each measure that uses the operand.
    terms = []
    for measure, derivative in consumers(row.given)[operand.wrt].items():
        term = derivative(scope)
        # A full measure's formula has already multiplied by the upstream gradient.
        terms.append(term if measure.kind is Kind.FULL else term * row[measure.gradient])
    return sum(terms[1:], terms[0])


def differentiated(given: Iterable[Operand]) -> list[Measure]:
    """The measures whose upstream gradients are given."""
    found = [operand.wrt for operand in given if isinstance(operand, Gradient)]
    return sorted(measure for measure in found if isinstance(measure, Measure))


@cache
def consumers(given: frozenset[Operand]) -> dict[Operand, dict[Measure, Formula]]:
    """The graph of a backward pass: for each operand, the measures that use it, with their
    derivatives. It is walked back from the measures whose upstream gradients are given.
    """
    found: dict[Operand, dict[Measure, Formula]] = {}
    pending = differentiated(given)
    for measure in pending:  # The list grows as measures are found.
        for operand, derivative in measure.derivatives.items():
            if isinstance(operand, Measure) and operand not in found:
                pending.append(operand)
            found.setdefault(operand, {})[measure] = derivative
    return found


def dependencies(measures: Collection[Operand]) -> Collection[Operand]:
    """All the operands with respect to which some measures have a derivative."""
    return consumers(frozenset(measure.gradient for measure in measures)).keys()
