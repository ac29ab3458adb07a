"""The work on one tile: which sweeps over the classes some results need, and in what order.

Every back end runs this one program. It is worked out once for each set of given and wanted
operands.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from crossent.formulas.needs import needs, read_by
from crossent.formulas.operands import FIRST_CLASS, Array, Kind, Operand, Total, ValueType
from crossent.formulas.rows import counted
from crossent.formulas.scopes import BY_CLASS, Element, Row
from crossent.formulas.statistics import PeakIndex, Statistic, Sum, store_statistics, sweep
from crossent.formulas.tile import Point, Summary


class Program(NamedTuple):
    """Sweeps that gather statistics, then the per-row results, then the per-class results."""

    given: frozenset[Operand]
    reads: tuple[Operand, ...]
    """Those of `given` whose values it uses."""
    sweeps: tuple[tuple[Statistic, ...], ...]
    """The statistics that each sweep gathers."""
    per_row: tuple[Operand, ...]
    """The results with one value a row."""
    per_class: tuple[Operand, ...]
    """The results with one value for each class of each row."""
    missing_totals: tuple[Total, ...]
    """The totals over all rows that an earlier pass must find before this program can run."""

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return tuple(statistic for statistics in self.sweeps for statistic in statistics)

    @property
    def visits_classes(self) -> bool:
        """False for a program that reads only per-row inputs, as a count of the labels does."""
        return bool(self.per_class or self.sweeps)

    @property
    def may_write_in_sweep(self) -> bool:
        """Whether the per-class results can be written in the loop of its one sweep.

        They can if they need none of its statistics, and those are plain sums.
        """
        found = {operand for result in self.per_class for operand in needs(result, self.given)}
        are_plain = all(isinstance(one, Sum) and not one.is_online for one in self.statistics)
        is_one_loop = bool(self.per_class) and len(self.sweeps) == 1 and are_plain
        return is_one_loop and found.isdisjoint(self.statistics)

    def per_row_results(self, row: Row) -> Summary:
        """Run the sweeps, and give the per-row results."""
        for statistics in self.sweeps:
            store_statistics(row, sweep(row, statistics))
        return {result: _if_counted(row, result, row[result]) for result in self.per_row}

    def per_class_results(self, row: Row, point: Point) -> Summary:
        """The per-class results at a point. Call `per_row_results` first, for the statistics."""
        at = Element(row, point)
        return {result: _if_counted(row, result, at[result]) for result in self.per_class}


def _if_counted(row: Row, result: Operand, value: Array) -> Array:
    """A result's value, or 0 in a row that does not count."""
    if (counts := counted(row)) is None or isinstance(result, Statistic):
        return value
    return value & counts if result.value_type is ValueType.FLAG else row.xp.where(counts, value, 0)


def program_for(wanted: Iterable[Operand], given: Iterable[Operand]) -> Program:
    """The program for results that have one value for each row or for each class."""
    return _program_for(tuple(dict.fromkeys(wanted)), frozenset(given))


@cache
def _program_for(wanted: tuple[Operand, ...], given: frozenset[Operand]) -> Program:
    used = read_by(counted, given)
    for operand in wanted:
        is_found = isinstance(operand, Statistic) or operand in given
        used |= {operand} if is_found else needs(operand, given)
    depths: dict[Statistic, int] = {}

    def depth(statistic: Statistic) -> int:
        """The number of sweeps that must come before a statistic's own. It adds to `used` too."""
        if statistic not in depths:
            depths[statistic] = 0  # Online statistics may use each other when they merge.
            own = needs(statistic, given)
            used.update(own)
            before = [depth(s) for s in own - given if isinstance(s, Statistic)]
            depths[statistic] = 0 if statistic.is_online else 1 + max(before, default=-1)
        return depths[statistic]

    for operand in used - given:
        if isinstance(operand, Statistic):
            depth(operand)
    given_online = {
        operand for operand in given if isinstance(operand, Statistic) and operand.is_online
    }
    if given_online and any(statistic.is_online for statistic in depths):
        # Online statistics are merged together, so if one is missing, all are gathered again.
        return _program_for(wanted, given - given_online)

    used |= {statistic.so_far for statistic in depths}
    used |= {FIRST_CLASS for statistic in depths if isinstance(statistic, PeakIndex)}
    return Program(
        given=given,
        reads=tuple(sorted(used & given)),
        sweeps=tuple(
            tuple(sorted(statistic for statistic in depths if depths[statistic] == level))
            for level in sorted(set(depths.values()))
        ),
        per_row=tuple(operand for operand in wanted if operand.kind is Kind.PER_ROW),
        per_class=tuple(operand for operand in wanted if operand.kind in BY_CLASS),
        missing_totals=tuple(sorted(one for one in used - given if isinstance(one, Total))),
    )
