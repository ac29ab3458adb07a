"""The one program that every back end runs on a tile, worked out once for each signature."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from crossent.formulas.needs import needs, read_by
from crossent.formulas.operands import FIRST_CLASS, Array, Holds, Kind, Operand, Total
from crossent.formulas.rows import counted
from crossent.formulas.scopes import BY_CLASS, At, Row
from crossent.formulas.statistics import PeakIndex, Statistic, Sum, learn, sweep
from crossent.formulas.tile import Point, Summary


class Program(NamedTuple):
    given: frozenset[Operand]
    reads: tuple[Operand, ...]
    """Those of `given` whose values it uses."""
    sweeps: tuple[tuple[Statistic, ...], ...]
    per_row: tuple[Operand, ...]
    """The results with one value a row."""
    per_class: tuple[Operand, ...]
    """The results with one value for each class of each row."""
    lacks: tuple[Total, ...]
    """The totals that must be given before it can run."""

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return tuple(statistic for statistics in self.sweeps for statistic in statistics)

    @property
    def visits_classes(self) -> bool:
        return bool(self.per_class or self.sweeps)

    @property
    def may_fill_in_sweep(self) -> bool:
        """Whether its per-class results need nothing from its one sweep, which takes plain sums."""
        found = {operand for result in self.per_class for operand in needs(result, self.given)}
        are_plain = all(isinstance(one, Sum) and not one.is_centred for one in self.statistics)
        is_one_loop = bool(self.per_class) and len(self.sweeps) == 1 and are_plain
        return is_one_loop and found.isdisjoint(self.statistics)

    def measure(self, row: Row) -> Summary:
        """Sweep the rows, and give the per-row results."""
        for statistics in self.sweeps:
            learn(row, sweep(row, statistics))
        return {result: _if_counted(row, result, row[result]) for result in self.per_row}

    def fill(self, row: Row, point: Point) -> Summary:
        """The per-class results at a point, after `measure`."""
        at = At(row, point)
        return {result: _if_counted(row, result, at[result]) for result in self.per_class}


def _if_counted(row: Row, result: Operand, value: Array) -> Array:
    if (counts := counted(row)) is None or isinstance(result, Statistic):
        return value
    return value & counts if result.holds is Holds.FLAG else row.xp.where(counts, value, 0)


def program_for(wanted: Iterable[Operand], given: Iterable[Operand]) -> Program:
    """For results with one value a row or a class."""
    return _program_for(tuple(dict.fromkeys(wanted)), frozenset(given))


@cache
def _program_for(wanted: tuple[Operand, ...], given: frozenset[Operand]) -> Program:
    used = read_by(counted, given)
    for operand in wanted:
        is_found = isinstance(operand, Statistic) or operand in given
        used |= {operand} if is_found else needs(operand, given)
    depths: dict[Statistic, int] = {}

    def depth(statistic: Statistic) -> int:
        """The number of sweeps that must come before its own."""
        if statistic not in depths:
            depths[statistic] = 0
            own = needs(statistic, given)
            used.update(own)
            before = [depth(s) for s in own - given if isinstance(s, Statistic)]
            depths[statistic] = 0 if statistic.is_centred else 1 + max(before, default=-1)
        return depths[statistic]

    for operand in used - given:
        if isinstance(operand, Statistic):
            depth(operand)
    centred = {
        operand for operand in given if isinstance(operand, Statistic) and operand.is_centred
    }
    if centred and any(statistic.is_centred for statistic in depths):
        # Those are merged together, so one that is missing costs them all.
        return _program_for(wanted, given - centred)

    used |= {statistic.so_far for statistic in depths}
    used |= {FIRST_CLASS for statistic in depths if isinstance(statistic, PeakIndex)}
    return Program(
        given,
        tuple(sorted(used & given)),
        tuple(
            tuple(sorted(statistic for statistic in depths if depths[statistic] == level))
            for level in sorted(set(depths.values()))
        ),
        tuple(operand for operand in wanted if operand.kind is Kind.PER_ROW),
        tuple(operand for operand in wanted if operand.kind in BY_CLASS),
        tuple(sorted(operand for operand in used - given if isinstance(operand, Total))),
    )
