"""The checks of values that kernels make as they go. `arguments/faults.py` has their messages."""

from dataclasses import dataclass
from functools import partial

from crossent.formulas.operands import (
    Array,
    Formula,
    Kind,
    Measure,
    ValueType,
    declared_once,
    total,
)
from crossent.formulas.reductions import weights_cancel
from crossent.formulas.scopes import Row
from crossent.formulas.sides import P


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fault(Measure):
    """A flag that a kernel sets when the values of its inputs are bad, so that the call raises."""

    rows: Measure | None
    """The per-row flag that says which rows are bad, if rows are checked."""
    weight: Measure | None
    """The per-row weight whose total must not cancel, if that is checked."""


@declared_once
def or_bad_temperature(flag: Measure | None) -> Measure:
    """Extend a per-row flag to rows with a temperature out of range, whose scale is NaN."""

    def value(row: Row) -> Array:
        is_nan = row[P.row_scale] != row[P.row_scale]
        return is_nan if flag is None else is_nan | row[flag]

    return Measure(f"{flag}_or_bad_temperature", Kind.PER_ROW, ValueType.FLAG, value=value)


@declared_once
def fault(rows: Measure | None, weight: Measure | None = None) -> Fault:
    """Declare the fault that `rows` is set for a counted row, or that `weight` cancels."""
    tests: list[Formula] = []
    if rows is not None:
        tests.append(lambda row: row[total(rows)] > 0.0)
    if weight is not None:
        tests.append(partial(weights_cancel, weight))
    return Fault(
        f"fault_of_{rows}_{weight}",
        Kind.SCALAR,
        ValueType.FLAG,
        value=lambda row: tests[0](row) | tests[-1](row),  # There are one or two.
        rows=rows,
        weight=weight,
    )
