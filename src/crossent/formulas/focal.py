"""The focal factor `(1 - p)**gamma`, for the probability p of the label."""

import math

from crossent.formulas.arithmetic import SERIES_LIMIT, exp_remainder, is_double
from crossent.formulas.measures import SURPRISAL
from crossent.formulas.operands import Array, Kind, Measure, Operand
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.sides import P

FOCAL_GAMMA = Operand("focal_gamma", Kind.SCALAR)


@once
def _hit(row: Row) -> Array:
    return row.xp.exp(-row[SURPRISAL])


@once
def _miss(row: Row) -> Array:
    """1 - p, with its digits where p is near 1."""
    xp, is_small = row.xp, row[SURPRISAL] < SERIES_LIMIT
    small = xp.where(is_small, row[SURPRISAL], 0.0)
    return xp.where(is_small, small - exp_remainder(xp, small), 1.0 - _hit(row))


@once
def _boost(row: Row) -> tuple[Array, Array]:
    """A power of two that brings 1 - p within reach of 1, and its logarithm.

    A framework that differentiates a quotient squares the divisor, which would underflow.
    """
    xp, ones = row.xp, row.tile.ones()
    top = 1023 if is_double(xp, ones) else 127
    boost, log_boost = ones, 0.0 * ones
    for below, exponent in (top // 4, top // 2), (3 * top // 4, top):
        is_tiny = _miss(row) < 2.0**-below
        boost = xp.where(is_tiny, 2.0**exponent, boost)
        log_boost = xp.where(is_tiny, exponent * math.log(2), log_boost)
    return boost, log_boost


@once
def _boosted_miss(row: Row) -> Array:
    """1 where p is 1."""
    return row.xp.where(_miss(row) > 0.0, _miss(row) * _boost(row)[0], 1.0)


def _factor(row: Row) -> Array:
    log_miss = row.xp.log(_boosted_miss(row)) - _boost(row)[1]
    return row.xp.where(_miss(row) > 0.0, row.xp.exp(log_miss * row[FOCAL_GAMMA]), _miss(row))


def _slope(at: At) -> Array:
    # The quotient is at most 1, however near 1 p is.
    relative = SURPRISAL.slopes[P.z](at) * _boost(at.row)[0] / _boosted_miss(at.row)
    return relative * (at[FOCAL_FACTOR] * _hit(at.row) * at[FOCAL_GAMMA])


FOCAL_FACTOR: Measure = Measure(
    "focal_factor",
    Kind.PER_ROW,
    value=_factor,
    slopes={P.z: _slope},
    steepest=lambda row: row[FOCAL_GAMMA],
)
