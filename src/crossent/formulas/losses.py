"""A loss as a weighted sum of measures, and its reduction.

Row weights, class weights, smoothing and z-loss are coefficients of measures. The same
coefficients are the slopes, so the loss and its gradient cannot disagree about an option.
"""

import math
from dataclasses import dataclass
from functools import cache, partial

from crossent.formulas.arithmetic import slope_by_weight, weighted
from crossent.formulas.focal import FOCAL_FACTOR
from crossent.formulas.measures import (
    LOGSUMEXP_SQUARED,
    SOFT_SURPRISAL,
    SPREAD_SURPRISAL,
    TARGET_SIZE,
    TARGET_WEIGHT,
)
from crossent.formulas.operands import (
    NORMALIZER,
    SMOOTHING,
    UNIT,
    WEIGHTS,
    Z_LOSS,
    Array,
    Formula,
    Holds,
    Kind,
    Measure,
    Operand,
    declared_once,
    total,
)
from crossent.formulas.rows import LABEL_WEIGHT, weighs_labels
from crossent.formulas.scopes import Row, once
from crossent.formulas.sides import P


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cost(Measure):
    """A row's loss before its weight."""


@declared_once
def row_loss(
    surprisal: Measure | None, *, smoothed: bool = False, z_loss: bool = False, focal: bool = False
) -> Measure:
    """`surprisal` is None if smoothing has left nothing of the target."""

    def kept(row: Row, value: Array) -> Array:
        return value * (1.0 - row[SMOOTHING]) if smoothed else value

    coefficients: dict[Operand, Formula] = {}
    slopes: dict[Operand, Formula] = {}
    if surprisal is not None:
        coefficients[surprisal] = lambda row: kept(
            row, row[LABEL_WEIGHT] if weighs_labels(row) else 1.0
        )
    if surprisal is not None and surprisal is not SOFT_SURPRISAL:
        slopes[LABEL_WEIGHT] = lambda row: kept(
            row, slope_by_weight(row.xp, row[LABEL_WEIGHT], row[surprisal])
        )
    if smoothed:
        coefficients[SPREAD_SURPRISAL] = lambda row: row[SMOOTHING]
    if z_loss and not focal:
        coefficients[LOGSUMEXP_SQUARED] = lambda row: row[Z_LOSS]

    def term(row: Row, measure: Operand) -> Array:
        if measure is surprisal and weighs_labels(row):
            # A class of weight 0 costs nothing, even where it is masked.
            return weighted(row.xp, coefficients[measure](row), row[measure])
        return row[measure] * coefficients[measure](row)

    def value(row: Row) -> Array:
        first, *others = (term(row, measure) for measure in coefficients)
        return sum(others, first)

    name = "_and_".join(measure.name for measure in coefficients)
    slopes = coefficients | slopes
    if not focal:
        cost = Cost(f"cost_of_{name}", Kind.PER_ROW, value=value, slopes=slopes)
        return _weighted(f"loss_of_{name}", cost)
    name += "_beside_z_loss" * z_loss
    plain = Measure(f"unfocused_{name}", Kind.PER_ROW, value=value, slopes=slopes)
    return _weighted(f"focal_loss_of_{name}", _focused(f"focal_cost_of_{name}", plain, z_loss))


def _focused(name: str, plain: Measure, z_loss: bool) -> Cost:
    """The factor leaves the z-loss alone, which must hold confident rows in check too."""

    def value(row: Row) -> Array:
        focal = row[plain] * row[FOCAL_FACTOR]
        return focal + row[LOGSUMEXP_SQUARED] * row[Z_LOSS] if z_loss else focal

    slopes: dict[Operand, Formula] = {
        plain: lambda row: row[FOCAL_FACTOR],
        # A masked label costs inf, and its factor is flat.
        FOCAL_FACTOR: lambda row: row.xp.where(row[plain] == math.inf, 0.0, row[plain]),
    }
    if z_loss:
        slopes[LOGSUMEXP_SQUARED] = lambda row: row[Z_LOSS]
    return Cost(name, Kind.PER_ROW, value=value, slopes=slopes)


def _weighted(name: str, measure: Measure) -> Measure:
    return Measure(
        name,
        Kind.PER_ROW,
        value=lambda row: row.times(WEIGHTS, row[measure]),
        slopes={measure: lambda row: row.times(WEIGHTS, 1.0), WEIGHTS: lambda row: row[measure]},
    )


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
    return _weighted(f"weighted_{(of_target or _ONE).name}", of_target or _ONE)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SummedWeight(Measure):
    """A row's weight that is a sum, whose terms may cancel."""

    size: Operand
    """The sum of their absolute values."""


@cache
def _size(weight: Measure) -> Measure:
    """What a row's weight would be if nothing in it were negative."""

    def value(row: Row) -> Array:
        if isinstance(weight, SummedWeight):
            return row[weight.size]
        is_a_sum = TARGET_WEIGHT in weight.slopes
        return row.xp.abs(row.times(WEIGHTS, row[TARGET_SIZE]) if is_a_sum else row[weight])

    return Measure(f"size_of_{weight.name}", Kind.PER_ROW, value=value)


def _cancel(weight: Measure, row: Row) -> Array:
    """Whether weights that are not all 0 add up to 0, or to the rounding error of their sum."""
    return row.xp.abs(row[total(weight)]) < row[total(_size(weight))] * 2.0**-50


@declared_once
def reduced(loss: Measure, by: Operand | None, *, may_cancel: bool = False) -> Measure:
    """The sum of a loss, divided by the sum of a per-row measure, by `NORMALIZER`, or by nothing.

    A denominator of 0 gives 0. With `may_cancel`, one that is 0 by cancellation gives NaN.
    """

    @once
    def reciprocal(row: Row) -> Array:
        assert by is not None
        xp, denominator = row.xp, row[by if by is NORMALIZER else total(by)]
        nothing = denominator == 0.0
        found = xp.where(nothing, 0.0, 1.0 / xp.where(nothing, 1.0, denominator))
        if may_cancel and isinstance(by, Measure):
            return found * xp.where(_cancel(by, row), math.nan, 1.0 + 0.0 * found)
        return found

    def narrowed(row: Row, wide: Array) -> Array:
        return row.times(UNIT, row.xp.astype(wide, row.dtype))

    def mean(row: Row) -> Array:
        return weighted(row.xp, reciprocal(row), row[total(loss)])

    if by is None:
        return Measure(
            f"sum_of_{loss.name}",
            Kind.SCALAR,
            value=lambda row: narrowed(row, row[total(loss)]),
            slopes={loss: lambda row: row.times(UNIT, 1.0)},
        )
    return Measure(
        f"{loss.name}_over_{'signed_' * may_cancel}{by.name}",
        Kind.SCALAR,
        value=lambda row: narrowed(row, mean(row)),
        slopes={
            loss: lambda row: narrowed(row, reciprocal(row)),
            by: lambda row: narrowed(row, -mean(row) * reciprocal(row)),
        },
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fault(Measure):
    """Whether a call should raise."""

    rows: Measure | None
    weight: Measure | None


@declared_once
def or_no_scale(flag: Measure | None) -> Measure:
    """That a row's scale is NaN, which stands for a temperature out of range; or else a flag."""

    def value(row: Row) -> Array:
        is_nan = row[P.row_scale] != row[P.row_scale]
        return is_nan if flag is None else is_nan | row[flag]

    return Measure(f"{flag}_or_no_scale", Kind.PER_ROW, Holds.FLAG, value=value)


@declared_once
def fault(rows: Measure | None, weight: Measure | None = None) -> Fault:
    """That a flag is set for a counted row, or that the rows' weights cancel."""
    tests: list[Formula] = []
    if rows is not None:
        tests.append(lambda row: row[total(rows)] > 0.0)
    if weight is not None:
        tests.append(partial(_cancel, weight))
    return Fault(
        f"fault_of_{rows}_{weight}",
        Kind.SCALAR,
        Holds.FLAG,
        value=lambda row: tests[0](row) | tests[-1](row),
        rows=rows,
        weight=weight,
    )
