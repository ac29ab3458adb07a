"""The focal factor `(1 - p)**gamma`, for the probability p of the label."""

from crossent.formulas.arithmetic import SERIES_LIMIT, exp_remainder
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
def _miss_or_one(row: Row) -> Array:
    return row.xp.where(_miss(row) > 0.0, _miss(row), 1.0)


def _factor(row: Row) -> Array:
    power = row.xp.exp(row.xp.log(_miss_or_one(row)) * row[FOCAL_GAMMA])
    return row.xp.where(_miss(row) > 0.0, power, _miss(row))


def _slope(at: At) -> Array:
    # The quotient is at most 1, however near 1 p is.
    relative = SURPRISAL.slopes[P.z](at) / _miss_or_one(at.row)
    return relative * (at[FOCAL_FACTOR] * _hit(at.row) * at[FOCAL_GAMMA])


FOCAL_FACTOR: Measure = Measure(
    "focal_factor",
    Kind.PER_ROW,
    value=_factor,
    slopes={P.z: _slope},
    steepest=lambda row: row[FOCAL_GAMMA],
)
