"""What all back ends have in common: they are asked for some operands, and given others."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from crossent.formulas.operands import Array, Operand, Total, Values
from crossent.formulas.program import Program
from crossent.formulas.schedule import schedule_for

Results: TypeAlias = dict[Operand, Array]
Run: TypeAlias = Callable[[tuple[Operand, ...], Values], Results]
"""Gives the wanted operands, and perhaps others, from some inputs."""
Kernel: TypeAlias = Callable[[Values, Array], Results]
"""Gives what it was made for. Its second argument is None, or takes its one full-size result."""
RunRows: TypeAlias = Callable[[Program, Values], Results]
Reduce: TypeAlias = Callable[[Mapping[Total, Array], tuple[Operand, ...], Values], Results]
"""Adds up the terms of some totals, and gives those and some scalars that follow from them."""

_MOST_PLANS = 4096


def run_in_stages(
    run_rows: RunRows, reduce: Reduce, wanted: tuple[Operand, ...], inputs: Values
) -> Results:
    """For a back end that makes one pass over the rows at a time."""
    schedule, known = schedule_for(wanted, inputs), dict(inputs)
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


def complete(run: Run, wanted: Iterable[Operand], inputs: Values) -> Results:
    """The inputs, and what they lack of `wanted`. A kernel cannot be asked for what it is given."""
    lacking = tuple(operand for operand in dict.fromkeys(wanted) if operand not in inputs)
    return {**inputs, **run(lacking, inputs)} if lacking else {**inputs}


def reduce_with(run: Run) -> Reduce:
    """For a back end whose kernels add up totals."""

    def reduce(
        terms: Mapping[Total, Array], scalars: tuple[Operand, ...], known: Values
    ) -> Results:
        given = {**known, **{total.of: values for total, values in terms.items()}}
        found = complete(run, (*terms, *scalars), given)
        return {scalar: found[scalar] for scalar in (*terms, *scalars)}

    return reduce


def remember(plans: dict[Any, Any], key: Any, plan: Any) -> None:
    """A program whose shapes never repeat must not fill its memory with plans."""
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
