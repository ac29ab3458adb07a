"""The interface that all back ends share, and the running of a schedule one pass at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from crossent.formulas.operands import Array, Operand, Total, Values
from crossent.formulas.program import Program
from crossent.formulas.schedule import schedule_for

Results: TypeAlias = dict[Operand, Array]
Run: TypeAlias = Callable[[tuple[Operand, ...], Values], Results]
"""Gives the wanted operands, and perhaps others, from some inputs."""
Kernel: TypeAlias = Callable[[Values, Array], Results]
"""Gives the results that it was made for, from some inputs.

Its second argument is `out`: None, or an array that takes its one full-size result.
"""
RunRows: TypeAlias = Callable[[Program, Values], Results]
"""Runs one program over all the rows."""
Reduce: TypeAlias = Callable[[Mapping[Total, Array], tuple[Operand, ...], Values], Results]
"""Adds up the terms of some totals, and gives those and some scalars that follow from them."""


def run_in_stages(
    run_rows: RunRows, reduce: Reduce, wanted: tuple[Operand, ...], inputs: Values
) -> Results:
    """Run the schedule of `wanted`, on a back end that makes one pass over the rows at a time."""
    schedule = schedule_for(wanted, inputs)
    known = dict(inputs)
    found: Results = {}
    terms: dict[Total, Array] = {}
    for one in schedule.passes:
        if terms:
            known |= reduce(terms, (), known)
        found = run_rows(one.program, known)
        terms = {total: found[total.of] for total in one.totals}
    if schedule.scalars:
        found |= reduce(terms, schedule.scalars, known)
    return found


def compute_missing(run: Run, wanted: Iterable[Operand], inputs: Values) -> Results:
    """The inputs, with whatever they lack of `wanted`.

    No kernel may be asked for what it is given.
    """
    lacking = tuple(operand for operand in dict.fromkeys(wanted) if operand not in inputs)
    return {**inputs, **run(lacking, inputs)} if lacking else {**inputs}


def reduce_with(run: Run) -> Reduce:
    """A `Reduce` for a back end whose own kernels add up totals."""

    def reduce(
        terms: Mapping[Total, Array], scalars: tuple[Operand, ...], known: Values
    ) -> Results:
        given = {**known, **{total.of: values for total, values in terms.items()}}
        found = compute_missing(run, (*terms, *scalars), given)
        return {scalar: found[scalar] for scalar in (*terms, *scalars)}

    return reduce
