"""The KL divergence of two rows of logits, in one sweep.

With e = exp(gap), and d = gap - q_gap, the divergence is `mean(d) + log(sum(q_e) / sum(e))`. For
close rows those two nearly cancel, and the rounding of the sums is all that is left. So the sweep
also gathers what they leave: `sum(e * (exp(-d) - 1 + d))`, whose terms are never negative.
"""

import math

from crossent.formulas.arithmetic import SERIES_LIMIT, exp_remainder, expected
from crossent.formulas.operands import Array, Kind, Measure
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.sides import P, Q
from crossent.formulas.statistics import Part, Sum
from crossent.formulas.tile import Namespace

_CLOSE = 0.007  # A mean curvature below this keeps the logarithm within the series' limit.


def _deviance(xp: Namespace, e: Array, q_e: Array, d: Array) -> Array:
    """q_e - e + e d, where q_e = e exp(-d)."""
    close = xp.abs(d) < SERIES_LIMIT
    far = (q_e - e) + expected(xp, e, d)
    return xp.where(close, e * exp_remainder(xp, xp.where(close, d, 0.0)), far)


@once
def _difference(at: At) -> Array:
    """Finite, and past the series' limit, where p masks the class, whatever q does."""
    masked = at[P.logits] == -math.inf
    return at.xp.where(masked, -1.0, P.gap(at) - Q.gap(at))


def _cross_term(at: At) -> Array:
    # A class that only q rules out costs inf, even if its probability underflows.
    impossible = (at[P.logits] != -math.inf) & (at[Q.logits] == -math.inf)
    return at.xp.where(impossible, math.inf, expected(at.xp, P.exp(at), _difference(at)))


def _curvature_term(at: At) -> Array:
    return _deviance(at.xp, P.exp(at), Q.exp(at), _difference(at))


@once
def _mass(part: Part) -> Array:
    return part.xp.where(part[P.peak] == -math.inf, 0.0, 1.0 + part[P.rest])


def _moved_cross(part: Part) -> Array:
    xp, cross = part.xp, part[_CROSS]
    moved = cross + expected(xp, _mass(part), P.drop(part) - Q.drop(part))
    return xp.where(cross == math.inf, math.inf, expected(xp, P.shrink(part), moved))


def _moved_curvature(part: Part) -> Array:
    shrink, q_shrink = P.shrink(part), Q.shrink(part)
    of_peaks = _deviance(part.xp, shrink, q_shrink, P.drop(part) - Q.drop(part))
    moved = q_shrink * part[_CURVATURE] + expected(part.xp, _mass(part), of_peaks)
    return moved + (shrink - q_shrink) * part[_CROSS]


_CROSS = Sum("cross", term=_cross_term, move=_moved_cross)
_CURVATURE = Sum("curvature", term=_curvature_term, move=_moved_curvature)


@once
def _mean_difference(row: Row) -> Array:
    return row[_CROSS] / (1.0 + P.checked_rest(row)) + 0.0 * Q.checked_rest(row)


def _from_afar(row: Row) -> Array:
    """The divergence, within the rounding of the two sums."""
    xp, rest, q_rest = row.xp, P.checked_rest(row), Q.checked_rest(row)
    # One logarithm of the two sums' ratio errs far less than the difference of two.
    rises = q_rest >= rest
    ratio = xp.where(rises, (q_rest - rest) / (1.0 + rest), (rest - q_rest) / (1.0 + q_rest))
    log_ratio = xp.log1p(ratio)
    return _mean_difference(row) + xp.where(rises, log_ratio, -log_ratio)


def _divergence(row: Row) -> Array:
    xp, far = row.xp, _from_afar(row)
    curvature = row[_CURVATURE] / (1.0 + P.checked_rest(row))
    close = (curvature < _CLOSE) & (far < 1.0)
    growth = xp.where(close, curvature - _mean_difference(row), 0.0)  # sum(q_e) / sum(e) - 1
    divergence = xp.where(close, curvature - exp_remainder(xp, -xp.log1p(growth)), far)
    return xp.where(divergence < 0.0, 0.0, divergence)


def _slope(at: At) -> Array:
    return expected(at.xp, P.probability(at), _difference(at) - _mean_difference(at.row))


def _steepest(row: Row) -> Array:
    divergence = _from_afar(row)
    return 2.0 + 2.0 * row.xp.where(divergence < math.inf, divergence, 0.0)


DIVERGENCE: Measure = Measure(
    "divergence",
    Kind.PER_ROW,
    value=_divergence,
    slopes={P.z: _slope, Q.z: lambda at: Q.probability(at) - P.probability(at)},
    steepest=_steepest,
)
"""KL(p, q)."""
