"""The passes over the rows that some results take.

One pass is enough unless a row's result needs a total over all rows. The gradient of a mean needs
its denominator, for example, so a first pass over the labels adds that up.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from crossent.formulas.needs import needs
from crossent.formulas.operands import Kind, Operand, Total
from crossent.formulas.program import Program, program_for


class Pass(NamedTuple):
    """One run of a program over all the rows."""

    program: Program
    totals: tuple[Total, ...]
    """What it adds up. The program's per-row results include their terms."""


class Schedule(NamedTuple):
    """At most two passes, and then the scalar results."""

    passes: tuple[Pass, ...]
    scalars: tuple[Operand, ...]
    """The results that follow from the totals."""
    reads: tuple[Operand, ...]
    """The inputs whose values are used."""

    @property
    def gathered(self) -> set[Operand]:
        """The statistics and the totals that it finds on the way."""
        return {found for one in self.passes for found in (*one.program.statistics, *one.totals)}


def schedule_for(wanted: Iterable[Operand], given: Iterable[Operand]) -> Schedule:
    """The schedule that computes the `wanted` operands from those that are `given`."""
    return _schedule_for(tuple(wanted), frozenset(given))


@cache
def _schedule_for(wanted: tuple[Operand, ...], given: frozenset[Operand]) -> Schedule:
    scalars = tuple(operand for operand in wanted if operand.kind is Kind.SCALAR)
    by_row = [operand for operand in wanted if operand not in scalars]
    uses = {s: {s} if isinstance(s, Total) else needs(s, given) for s in scalars}

    def adding(totals: set[Total], results: list[Operand], known: frozenset[Operand]) -> Pass:
        ordered = tuple(sorted(totals))
        return Pass(program_for([*results, *(t.of for t in ordered)], known), ordered)

    # The first pass adds up the totals that rows need, and the last those that only scalars need.
    first = set(program_for(by_row, given).missing_totals)
    last = {t for used in uses.values() for t in used - given - first if isinstance(t, Total)}
    passes = [adding(first, [], given)] if first else []
    passes += [adding(last, by_row, given | first)] if by_row or last else []
    reads = set().union(*uses.values(), *(one.program.reads for one in passes)) & given
    return Schedule(tuple(passes), scalars, tuple(sorted(reads)))
