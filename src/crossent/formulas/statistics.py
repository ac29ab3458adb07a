"""Statistics: what a sweep over a row's classes gathers, and how two parts of a row merge.

One rule serves blocks in a kernel, tiles of a matrix product and shards of a vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from crossent.formulas.operands import FIRST_CLASS, Array, Formula, Holds, Kind, Operand, Values
from crossent.formulas.scopes import At, Row
from crossent.formulas.tile import Block, Point, Summary


class Part:
    """The statistics of some of a row's classes, about to be merged with those of `other`."""

    other: "Part"

    def __init__(self, row: Row, statistics: Values, *, late: bool) -> None:
        self.row, self.xp, self.statistics, self.late = row, row.xp, statistics, late
        self.known: dict[Any, Array] = {}

    def __getitem__(self, statistic: Operand) -> Array:
        return self.statistics[statistic]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Statistic(Operand):
    kind: Kind = Kind.PER_ROW

    @property
    def is_centred(self) -> bool:
        """Whether it belongs to the first sweep, in which each block has a peak of its own."""
        return True

    @cached_property
    def so_far(self) -> Operand:
        """Its value for the classes before those that a kernel is given."""
        return Operand(f"{self.name}_so_far", Kind.PER_ROW, self.holds)

    def merge(self, early: Part, late: Part) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Peak(Statistic):
    """The largest value of a full input."""

    of: Operand

    def merge(self, early: Part, late: Part) -> Array:
        return late.xp.where(late[self] > early[self], late[self], early[self])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PeakIndex(Statistic):
    """The first class that holds the peak."""

    peak: Peak

    def find(self, row: Row, block: Block) -> Array:
        return block.first(lambda point: point[self.peak.of] == row[self.peak])

    def merge(self, early: Part, late: Part) -> Array:
        # A GPU's parts interleave, so of two equal peaks either may come first.
        tied = (late[self.peak] == early[self.peak]) & (late[self] < early[self])
        return late.xp.where((late[self.peak] > early[self.peak]) | tied, late[self], early[self])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Picked(Statistic):
    """The logit at one class of each row, which takes no sweep."""

    of: Operand
    index: Formula

    def merge(self, early: Part, late: Part) -> Array:
        return late.xp.maximum(early[self], late[self])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sum(Statistic):
    """The sum of a term over the classes. If the term uses other sums, it gets a later sweep."""

    term: Callable[[At], Array | tuple[Array, ...]]
    finish: Callable[..., Array] | None = None
    """Makes the statistic from the row and a block's sum of each term."""
    move: Callable[[Part], Array] | None = None
    """For a term that is measured from its block's peak: a part's sum, measured from the row's."""

    @property
    def is_centred(self) -> bool:
        return self.move is not None

    def merge(self, early: Part, late: Part) -> Array:
        if self.move is None:
            return early[self] + late[self]
        return self.move(early) + self.move(late)


def sweep(row: Row, statistics: Sequence[Statistic]) -> Summary:
    """Some statistics of whole rows, from one pass over their classes."""
    tile, xp = row.tile, row.xp
    found = {s: tile.pick(s.of, s.index(row)) for s in statistics if isinstance(s, Picked)}
    summary: Summary = {**found}  # type: ignore[dict-item]
    if folded := [statistic for statistic in statistics if statistic not in found]:
        summary |= tile.fold(partial(summarise, row, folded), partial(merge, row))
    for statistic in statistics:
        if isinstance(statistic, PeakIndex) and FIRST_CLASS in row:
            first = row[FIRST_CLASS]
            summary[statistic] = xp.astype(summary[statistic], xp.int64) + first
    return summary


def learn(row: Row, summary: Summary) -> None:
    """Give a row the statistics of a sweep, merged with those of any earlier classes."""
    xp, earlier = row.xp, {s: s.so_far for s in summary if isinstance(s, Statistic)}
    if all(operand in row for operand in earlier.values()):
        found = {s: xp.astype(row[earlier[s]], summary[s].dtype) for s in earlier}
        summary = merge(row, found, summary)  # type: ignore[arg-type]
    for statistic, value in summary.items():
        is_real = statistic.holds is Holds.REAL
        row.known[statistic] = xp.astype(value, row.dtype, copy=False) if is_real else value


def summarise(row: Row, statistics: Sequence[Statistic], block: Block) -> Summary:
    found: Summary = {s: block.max(s.of) for s in statistics if isinstance(s, Peak)}
    row = row.knowing(found) if found else row
    sums = [statistic for statistic in statistics if isinstance(statistic, Sum)]
    counts: dict[Sum, int] = {}

    def terms(point: Point) -> list[Array]:
        at, flat = At(row, point), list[Array]()
        for statistic in sums:
            own = statistic.term(at)
            own = own if isinstance(own, tuple) else (own,)
            counts[statistic] = len(own)
            flat += own
        return flat

    totals = iter(block.sum(terms) if sums else ())
    for statistic in sums:
        own = [next(totals) for _ in range(counts[statistic])]
        found[statistic] = own[0] if statistic.finish is None else statistic.finish(row, *own)
    return found | {s: s.find(row, block) for s in statistics if isinstance(s, PeakIndex)}


def merge(row: Row, early: Values, late: Values) -> Summary:
    """The statistics of two parts of each row together."""
    parts = pair(row, early, late)
    return {s: s.merge(*parts) for s in late if isinstance(s, Statistic)}


def pair(row: Row, early: Values, late: Values) -> tuple[Part, Part]:
    first, second = Part(row, early, late=False), Part(row, late, late=True)
    first.other, second.other = second, first
    return first, second
