"""The sum or the mean of a loss over the rows, and the denominators of means."""

import math
from dataclasses import dataclass
from functools import cache

from crossent.formulas.arithmetic import weighted
from crossent.formulas.losses import times_row_weight
from crossent.formulas.measures import (
    TARGET_ABS_WEIGHT,
    TARGET_WEIGHT,
)
from crossent.formulas.operands import (
    NORMALIZER,
    UNIT,
    WEIGHTS,
    Array,
    Kind,
    Measure,
    Operand,
    declared_once,
    total,
)
from crossent.formulas.scopes import Row, cached

_ONE = Measure("one", Kind.PER_ROW, value=lambda row: row.tile.ones())

HAS_WEIGHT = Measure(
    "has_weight",
    Kind.PER_ROW,
    value=lambda row: row.xp.astype(row.times(WEIGHTS, row[_ONE]) != 0.0, row.dtype),
)
"""What a row adds to a denominator that counts rows."""


@declared_once
def row_weight(of_target: Measure | None = None) -> Measure:
    """What a row adds to a mean's denominator. `of_target` is its target's class weight."""
    return times_row_weight(f"weighted_{(of_target or _ONE).name}", of_target or _ONE)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SummedWeight(Measure):
    """A row's weight that is a sum, whose terms may cancel."""

    absolute: Operand
    """The sum of the terms' absolute values."""


@cache
def _absolute_weight(weight: Measure) -> Measure:
    """What a row's weight would be if nothing in it were negative."""

    def value(row: Row) -> Array:
        if isinstance(weight, SummedWeight):
            return row[weight.absolute]
        is_a_sum = TARGET_WEIGHT in weight.derivatives
        return row.xp.abs(row.times(WEIGHTS, row[TARGET_ABS_WEIGHT]) if is_a_sum else row[weight])

    return Measure(f"size_of_{weight.name}", Kind.PER_ROW, value=value)


def weights_cancel(weight: Measure, row: Row) -> Array:
    """Whether weights that are not all 0 add up to 0, or to the rounding error of their sum."""
    return row.xp.abs(row[total(weight)]) < row[total(_absolute_weight(weight))] * 2.0**-50


@declared_once
def reduced(loss: Measure, divisor: Operand | None, *, may_cancel: bool = False) -> Measure:
    """Declare the sum of a loss over all rows, divided by `divisor`.

    `divisor` is None for a plain sum, `NORMALIZER`, or a per-row measure whose total is the
    denominator. A denominator of 0 gives 0. With `may_cancel`, one that is 0 only because weights
    of both signs cancel gives NaN.
    """

    @cached
    def reciprocal(row: Row) -> Array:
        assert divisor is not None
        xp = row.xp
        denominator = row[divisor if divisor is NORMALIZER else total(divisor)]
        is_zero = denominator == 0.0
        found = xp.where(is_zero, 0.0, 1.0 / xp.where(is_zero, 1.0, denominator))
        if may_cancel and isinstance(divisor, Measure):
            return found * xp.where(weights_cancel(divisor, row), math.nan, 1.0 + 0.0 * found)
        return found

    def in_result_type(row: Row, wide: Array) -> Array:
        """Round a total to the type of the results, and convert it from nats."""
        return row.times(UNIT, row.xp.astype(wide, row.dtype))

    def mean(row: Row) -> Array:
        return weighted(row.xp, reciprocal(row), row[total(loss)])

    if divisor is None:
        return Measure(
            f"sum_of_{loss.name}",
            Kind.SCALAR,
            value=lambda row: in_result_type(row, row[total(loss)]),
            derivatives={loss: lambda row: row.times(UNIT, 1.0)},
        )
    return Measure(
        f"{loss.name}_over_{'signed_' if may_cancel else ''}{divisor.name}",
        Kind.SCALAR,
        value=lambda row: in_result_type(row, mean(row)),
        derivatives={
            loss: lambda row: in_result_type(row, reciprocal(row)),
            divisor: lambda row: in_result_type(row, -mean(row) * reciprocal(row)),
        },
    )
