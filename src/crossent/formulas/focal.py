"""The focal factor `(1 - p)**gamma`, for the probability p of the label."""

import math

from crossent.formulas.arithmetic import SERIES_LIMIT, exp_remainder, is_double
from crossent.formulas.measures import SURPRISAL
from crossent.formulas.operands import Array, Kind, Measure, Operand
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.sides import P

FOCAL_GAMMA = Operand("focal_gamma", Kind.SCALAR)


@cached
def _p(row: Row) -> Array:
    return row.xp.exp(-row[SURPRISAL])


@cached
def _one_minus_p(row: Row) -> Array:
    """`1 - p`. Where p is near 1 it comes from the series of `1 - exp(-surprisal)`."""
    xp = row.xp
    is_small = row[SURPRISAL] < SERIES_LIMIT
    small = xp.where(is_small, row[SURPRISAL], 0.0)
    return xp.where(is_small, small - exp_remainder(xp, small), 1.0 - _p(row))


@cached
def _upscale(row: Row) -> tuple[Array, Array]:
    """A power of two that brings a tiny `1 - p` near 1, and the logarithm of that power.

    A framework that differentiates a quotient squares the divisor, which would underflow without
    it.
    """
    xp = row.xp
    ones = row.tile.ones()
    max_exponent = 1023 if is_double(xp, ones) else 127
    factor = ones
    log_factor = 0.0 * ones
    for below, exponent in (
        (max_exponent // 4, max_exponent // 2),
        (3 * max_exponent // 4, max_exponent),
    ):
        is_tiny = _one_minus_p(row) < 2.0**-below
        factor = xp.where(is_tiny, 2.0**exponent, factor)
        log_factor = xp.where(is_tiny, exponent * math.log(2), log_factor)
    return factor, log_factor


@cached
def _upscaled_one_minus_p(row: Row) -> Array:
    """`1 - p` times that power. Where p is 1, a harmless 1 stands in for it."""
    return row.xp.where(_one_minus_p(row) > 0.0, _one_minus_p(row) * _upscale(row)[0], 1.0)


def _factor(row: Row) -> Array:
    logarithm = row.xp.log(_upscaled_one_minus_p(row)) - _upscale(row)[1]
    return row.xp.where(
        _one_minus_p(row) > 0.0, row.xp.exp(logarithm * row[FOCAL_GAMMA]), _one_minus_p(row)
    )


def _derivative(at: Element) -> Array:
    """`gamma * (1 - p)**gamma * p` times the surprisal's derivative over `1 - p`."""
    # The quotient is at most 1, however near 1 p is.
    relative = SURPRISAL.derivatives[P.z](at) * _upscale(at.row)[0] / _upscaled_one_minus_p(at.row)
    return relative * (at[FOCAL_FACTOR] * _p(at.row) * at[FOCAL_GAMMA])


FOCAL_FACTOR: Measure = Measure(
    "focal_factor",
    Kind.PER_ROW,
    value=_factor,
    derivatives={P.z: _derivative},
    gradient_bound=lambda row: row[FOCAL_GAMMA],
)
