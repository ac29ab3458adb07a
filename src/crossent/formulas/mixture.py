"""The Jensen-Shannon divergence of two rows of logits, from their mixture m.

A second sweep sums `p log(p / m)` and `q log(q / m)`. Each logarithm is a `log1p` of the
difference of p and q, so close rows keep their digits.
"""

from crossent.formulas.operands import Array, Kind, Measure, Operand
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.sides import P, Q, Side
from crossent.formulas.statistics import Sum

BETA, ONE_MINUS_BETA = Operand("beta", Kind.SCALAR), Operand("one_minus_beta", Kind.SCALAR)


@cached
def _relative_difference(at: Element) -> Array:
    """(p - q) / m. It is 0 where m is too small to matter, and its square would underflow."""
    xp = at.xp
    p = P.probability(at)
    q = Q.probability(at)
    mixed = p * at[BETA] + q * at[ONE_MINUS_BETA]
    matters = mixed > float(xp.finfo(at.row.dtype).smallest_normal) ** 0.5
    return xp.where(matters, (p - q) / xp.where(matters, mixed, 1.0), 0.0)


@cached
def _log_ratio(side: Side, at: Element) -> Array:
    """log(p / m) or log(q / m); 0 where that probability is lost in m's rounding."""
    excess = (
        _relative_difference(at) * at[ONE_MINUS_BETA]
        if side is P
        else 0.0 - _relative_difference(at) * at[BETA]
    )
    return at.xp.log1p(at.xp.where(excess > -1.0, excess, 0.0))


_P_DIVERGENCE = Sum("p_from_mixture", term=lambda at: P.probability(at) * _log_ratio(P, at))
_Q_DIVERGENCE = Sum("q_from_mixture", term=lambda at: Q.probability(at) * _log_ratio(Q, at))


def _divergence(row: Row) -> Array:
    found = row[_P_DIVERGENCE] * row[BETA] + row[_Q_DIVERGENCE] * row[ONE_MINUS_BETA]
    return row.xp.where(found < 0.0, 0.0, found)


@cached
def _nan_if_either_is(row: Row) -> Array:
    """NaN if either row has no answer, and otherwise 0."""
    return 0.0 * (row[_P_DIVERGENCE] + row[_Q_DIVERGENCE])


def _derivative(side: Side, weight: Operand, divergence: Sum, at: Element) -> Array:
    return (
        side.probability(at)
        * (_log_ratio(side, at) - (at[divergence] + _nan_if_either_is(at.row)))
        * at[weight]
    )


JENSEN_SHANNON = Measure(
    "jensen_shannon",
    Kind.PER_ROW,
    value=_divergence,
    derivatives={
        P.z: lambda at: _derivative(P, BETA, _P_DIVERGENCE, at),
        Q.z: lambda at: _derivative(Q, ONE_MINUS_BETA, _Q_DIVERGENCE, at),
    },
    gradient_bound=lambda row: 2.0,
)
