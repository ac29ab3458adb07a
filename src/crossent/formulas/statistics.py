"""Statistics: what a sweep over a row's classes gathers, and how two parts of a row merge.

A sweep takes a row in blocks, summarises each block, and merges the summaries. The same merge
serves the tiles of a layer's logits and the shards of a vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from crossent.formulas.operands import FIRST_CLASS, Array, Formula, Kind, Operand, Values, ValueType
from crossent.formulas.scopes import Element, Row
from crossent.formulas.tile import Block, Point, Summary


class Part:
    """The statistics of some of a row's classes, about to be merged with those of `other`."""

    other: "Part"

    def __init__(self, row: Row, statistics: Values, *, is_late: bool) -> None:
        self.row, self.xp, self.statistics, self.is_late = row, row.xp, statistics, is_late
        self.known: dict[Any, Array] = {}

    @property
    def later(self) -> "Part":
        """Whichever of the two parts has the later classes."""
        return self if self.is_late else self.other

    def __getitem__(self, statistic: Operand) -> Array:
        return self.statistics[statistic]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Statistic(Operand):
    """A per-row operand that is gathered from the row's classes, and whose parts can be merged."""

    kind: Kind = Kind.PER_ROW

    @property
    def is_online(self) -> bool:
        """Whether the first sweep can gather it, while the row's peak is still unknown."""
        return True

    @cached_property
    def so_far(self) -> Operand:
        """The operand for its value over earlier classes.

        A kernel that is given it carries on from there.
        """
        return Operand(f"{self.name}_so_far", Kind.PER_ROW, self.value_type)

    def merge(self, early: Part, late: Part) -> Array:
        """Its value for two parts of a row together."""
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
class PickedLogit(Statistic):
    """The logit at one class of each row. It is read directly, and takes no sweep."""

    of: Operand
    index: Formula

    def merge(self, early: Part, late: Part) -> Array:
        # The part that lacks the class has -inf.
        return late.xp.maximum(early[self], late[self])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sum(Statistic):
    """The sum of a term over the classes.

    A sum with an online rescaling rule, `rescale`, joins the first sweep. Any other gets a sweep
    after those of the statistics that its term uses.
    """

    term: Callable[[Element], Array | tuple[Array, ...]]
    """The term at one class. It may be several, each of which is summed, for `finish` to combine.
    """
    finish: Callable[..., Array] | None = None
    """Makes the statistic from the row and a block's sum of each term."""
    rescale: Callable[[Part], Array] | None = None
    """For a term that is measured from its block's peak: converts a part's sum to the peak of the
    merged row.
    """

    @property
    def is_online(self) -> bool:
        return self.rescale is not None

    def merge(self, early: Part, late: Part) -> Array:
        if self.rescale is None:
            return early[self] + late[self]
        return self.rescale(early) + self.rescale(late)


def sweep(row: Row, statistics: Sequence[Statistic]) -> Summary:
    """Gather some statistics of whole rows, in one pass over their classes."""
    tile, xp = row.tile, row.xp
    found = {s: tile.pick(s.of, s.index(row)) for s in statistics if isinstance(s, PickedLogit)}
    summary: Summary = {**found}  # type: ignore[dict-item]
    if folded := [statistic for statistic in statistics if statistic not in found]:
        summary |= tile.fold(partial(summarise, row, folded), partial(merge, row))
    for statistic in statistics:
        if isinstance(statistic, PeakIndex) and FIRST_CLASS in row:
            first = row[FIRST_CLASS]
            summary[statistic] = xp.astype(summary[statistic], xp.int64) + first
    return summary


def store_statistics(row: Row, summary: Summary) -> None:
    """Make a sweep's statistics known to a row, merged with those of any earlier classes."""
    xp = row.xp
    earlier = {s: s.so_far for s in summary if isinstance(s, Statistic)}
    if all(operand in row for operand in earlier.values()):
        found = {s: xp.astype(row[earlier[s]], summary[s].dtype) for s in earlier}
        summary = merge(row, found, summary)  # type: ignore[arg-type]
    for statistic, value in summary.items():
        is_real = statistic.value_type is ValueType.REAL
        row.known[statistic] = xp.astype(value, row.dtype, copy=False) if is_real else value


def summarise(row: Row, statistics: Sequence[Statistic], block: Block) -> Summary:
    """Gather the statistics of one block: first its peaks, and then the sums measured from them."""
    found: Summary = {s: block.max(s.of) for s in statistics if isinstance(s, Peak)}
    row = row.with_statistics(found) if found else row
    sums = [statistic for statistic in statistics if isinstance(statistic, Sum)]
    counts: dict[Sum, int] = {}

    def terms(point: Point) -> list[Array]:
        at = Element(row, point)
        flat = list[Array]()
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
    """Two parts that know each other."""
    first, second = Part(row, early, is_late=False), Part(row, late, is_late=True)
    first.other, second.other = second, first
    return first, second
