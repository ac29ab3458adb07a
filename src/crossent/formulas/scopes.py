"""What a formula is given: a `Row`, or one class of it, `At`. Indexing either gives an operand."""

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
        return self[option] if option in self.given else None

    def times(self, factor: Operand, value: Array) -> Array:
        """`value` times an operand that is 1 unless it is given."""
        return value * self[factor] if factor in self else value

    def knowing(self, statistics: Values) -> Self:
        """The same rows, with other statistics and nothing that was derived from the old ones."""
        row = type(self)(self.tile, self.given)
        row.known.update(statistics)
        return row


class At:
    """One class of a row."""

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
        return value * self[factor] if factor in self.row else value


def once(formula: Function) -> Function:
    """Remember a formula's result in its last argument, a `Row` or an `At`."""

    @wraps(formula)
    def remembered(*arguments: Any) -> Array:
        known, key = arguments[-1].known, (formula, *arguments[:-1])
        if key not in known:
            known[key] = formula(*arguments)
        return known[key]

    return cast(Function, remembered)


def _compute(scope: Row | At, row: Row, operand: Operand) -> Array:
    if isinstance(operand, Measure):
        return operand.value(scope)
    if not isinstance(operand, Gradient):
        raise KeyError(f"a formula needs {operand}, which was not given")
    # The chain rule, back from the measures whose gradients are given.
    first, *others = (
        slope(scope) if measure.kind is Kind.FULL else slope(scope) * row[measure.gradient]
        for measure, slope in users(row.given)[operand.by].items()
    )
    return sum(others, first)


def differentiated(given: Iterable[Operand]) -> list[Measure]:
    """The measures whose upstream gradients are given."""
    found = [operand.by for operand in given if isinstance(operand, Gradient)]
    return sorted(measure for measure in found if isinstance(measure, Measure))


@cache
def users(given: frozenset[Operand]) -> dict[Operand, dict[Measure, Formula]]:
    """For each operand that the differentiated measures depend on, its users and their slopes."""
    found: dict[Operand, dict[Measure, Formula]] = {}
    pending = differentiated(given)
    for measure in pending:
        for operand, slope in measure.slopes.items():
            if isinstance(operand, Measure) and operand not in found:
                pending.append(operand)
            found.setdefault(operand, {})[measure] = slope
    return found


def reached(measures: Collection[Operand]) -> Collection[Operand]:
    """The operands by which some measures have a derivative."""
    return users(frozenset(measure.gradient for measure in measures)).keys()
