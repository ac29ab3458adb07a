"""A loss as a weighted sum of measures; its reduction over the rows; and the checks of its values.

Row weights, class weights, smoothing and z-loss are coefficients of measures. The same coefficients
are the derivatives, so the loss and its gradient cannot disagree about an option.
"""

import math
from dataclasses import dataclass
from functools import cache, partial

from crossent.formulas.arithmetic import derivative_by_weight, weighted
from crossent.formulas.focal import FOCAL_FACTOR
from crossent.formulas.measures import (
    LOGSUMEXP_SQUARED,
    SOFT_SURPRISAL,
    TARGET_ABS_WEIGHT,
    TARGET_WEIGHT,
    UNIFORM_SURPRISAL,
)
from crossent.formulas.operands import (
    NORMALIZER,
    SMOOTHING,
    UNIT,
    WEIGHTS,
    Z_LOSS,
    Array,
    Formula,
    Kind,
    Measure,
    Operand,
    ValueType,
    declared_once,
    total,
)
from crossent.formulas.rows import LABEL_WEIGHT, weighs_labels
from crossent.formulas.scopes import Row, cached
from crossent.formulas.sides import P


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UnweightedLoss(Measure):
    """A row's loss before its row weight. `kernels/derivatives.py` looks for it by this type."""


@declared_once
def row_loss(
    surprisal: Measure | None, *, smoothed: bool = False, z_loss: bool = False, focal: bool = False
) -> Measure:
    """Declare the loss of one row with some options on, times the row's weight.

    `surprisal` is the cross-entropy of the target, hard or soft. It is None where label smoothing
    of 1 has left nothing of the target.
    """

    def kept(row: Row, value: Array) -> Array:
        """The share of a value that smoothing leaves to the target."""
        return value * (1.0 - row[SMOOTHING]) if smoothed else value

    coefficients: dict[Operand, Formula] = {}
    derivatives: dict[Operand, Formula] = {}
    if surprisal is not None:
        coefficients[surprisal] = lambda row: kept(
            row, row[LABEL_WEIGHT] if weighs_labels(row) else 1.0
        )
    if surprisal is not None and surprisal is not SOFT_SURPRISAL:
        derivatives[LABEL_WEIGHT] = lambda row: kept(
            row, derivative_by_weight(row.xp, row[LABEL_WEIGHT], row[surprisal])
        )
    if smoothed:
        coefficients[UNIFORM_SURPRISAL] = lambda row: row[SMOOTHING]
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
    derivatives = coefficients | derivatives
    if not focal:
        cost = UnweightedLoss(f"cost_of_{name}", Kind.PER_ROW, value=value, derivatives=derivatives)
        return _weighted(f"loss_of_{name}", cost)
    name += "_beside_z_loss" * z_loss
    plain = Measure(f"before_focal_{name}", Kind.PER_ROW, value=value, derivatives=derivatives)
    return _weighted(
        f"focal_loss_of_{name}", _with_focal_factor(f"focal_cost_of_{name}", plain, z_loss)
    )


def _with_focal_factor(name: str, plain: Measure, z_loss: bool) -> UnweightedLoss:
    """Multiply a loss by the focal factor, and then add any z-loss.

    The factor leaves the z-loss alone, as that must hold confident rows in check too.
    """

    def value(row: Row) -> Array:
        focal = row[plain] * row[FOCAL_FACTOR]
        return focal + row[LOGSUMEXP_SQUARED] * row[Z_LOSS] if z_loss else focal

    derivatives: dict[Operand, Formula] = {
        plain: lambda row: row[FOCAL_FACTOR],
        # A masked label costs inf, but its factor is a constant 1, and 0 * inf must not arise.
        FOCAL_FACTOR: lambda row: row.xp.where(row[plain] == math.inf, 0.0, row[plain]),
    }
    if z_loss:
        derivatives[LOGSUMEXP_SQUARED] = lambda row: row[Z_LOSS]
    return UnweightedLoss(name, Kind.PER_ROW, value=value, derivatives=derivatives)


def _weighted(name: str, measure: Measure) -> Measure:
    """A measure times its row's weight."""
    return Measure(
        name,
        Kind.PER_ROW,
        value=lambda row: row.times(WEIGHTS, row[measure]),
        derivatives={
            measure: lambda row: row.times(WEIGHTS, 1.0),
            WEIGHTS: lambda row: row[measure],
        },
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


def _weights_cancel(weight: Measure, row: Row) -> Array:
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
        xp, denominator = row.xp, row[divisor if divisor is NORMALIZER else total(divisor)]
        is_zero = denominator == 0.0
        found = xp.where(is_zero, 0.0, 1.0 / xp.where(is_zero, 1.0, denominator))
        if may_cancel and isinstance(divisor, Measure):
            return found * xp.where(_weights_cancel(divisor, row), math.nan, 1.0 + 0.0 * found)
        return found

    def in_result_type(row: Row, wide: Array) -> Array:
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
        f"{loss.name}_over_{'signed_' * may_cancel}{divisor.name}",
        Kind.SCALAR,
        value=lambda row: in_result_type(row, mean(row)),
        derivatives={
            loss: lambda row: in_result_type(row, reciprocal(row)),
            divisor: lambda row: in_result_type(row, -mean(row) * reciprocal(row)),
        },
    )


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
        tests.append(partial(_weights_cancel, weight))
    return Fault(
        f"fault_of_{rows}_{weight}",
        Kind.SCALAR,
        ValueType.FLAG,
        value=lambda row: tests[0](row) | tests[-1](row),  # There are one or two.
        rows=rows,
        weight=weight,
    )
