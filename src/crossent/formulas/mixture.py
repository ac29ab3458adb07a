"""The Jensen-Shannon divergence of two rows of logits, from their mixture m.

A second sweep sums `p log(p / m)` and `q log(q / m)`. Each logarithm is a `log1p` of the
difference of p and q, so close rows keep their digits.
"""

from crossent.formulas.operands import Array, Kind, Measure, Operand
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.sides import P, Q, Side
from crossent.formulas.statistics import Sum

P_SHARE, Q_SHARE = Operand("beta", Kind.SCALAR), Operand("one_less_beta", Kind.SCALAR)


@once
def _contrast(at: At) -> Array:
    """(p - q) / m. It is 0 where m is too small to matter, and its square would underflow."""
    xp, p, q = at.xp, P.probability(at), Q.probability(at)
    mixed = p * at[P_SHARE] + q * at[Q_SHARE]
    matters = mixed > float(xp.finfo(at.row.dtype).smallest_normal) ** 0.5
    return xp.where(matters, (p - q) / xp.where(matters, mixed, 1.0), 0.0)


@once
def _log_ratio(side: Side, at: At) -> Array:
    """log(p / m) or log(q / m); 0 where that probability is lost in m's rounding."""
    excess = _contrast(at) * at[Q_SHARE] if side is P else 0.0 - _contrast(at) * at[P_SHARE]
    return at.xp.log1p(at.xp.where(excess > -1.0, excess, 0.0))


_P_PART = Sum("p_from_mixture", term=lambda at: P.probability(at) * _log_ratio(P, at))
_Q_PART = Sum("q_from_mixture", term=lambda at: Q.probability(at) * _log_ratio(Q, at))


def _divergence(row: Row) -> Array:
    found = row[_P_PART] * row[P_SHARE] + row[_Q_PART] * row[Q_SHARE]
    return row.xp.where(found < 0.0, 0.0, found)


@once
def _spoiled(row: Row) -> Array:
    """0, or NaN if either side is."""
    return 0.0 * (row[_P_PART] + row[_Q_PART])


def _slope(side: Side, share: Operand, part: Sum, at: At) -> Array:
    return side.probability(at) * (_log_ratio(side, at) - (at[part] + _spoiled(at.row))) * at[share]


JENSEN_SHANNON = Measure(
    "jensen_shannon",
    Kind.PER_ROW,
    value=_divergence,
    slopes={
        P.z: lambda at: _slope(P, P_SHARE, _P_PART, at),
        Q.z: lambda at: _slope(Q, Q_SHARE, _Q_PART, at),
    },
    steepest=lambda row: 2.0,
)
