"""The KL divergence of two rows of logits, in one sweep.

With e = exp(gap), and d = gap - q_gap, the divergence is `mean(d) + log(sum(q_e) / sum(e))`. For
close rows those two nearly cancel, and the rounding of the sums is all that is left. So the sweep
also gathers what they leave: `sum(e * (exp(-d) - 1 + d))`, whose terms are never negative.
"""

import math

from crossent.formulas.arithmetic import SERIES_LIMIT, exp_remainder, times_probability
from crossent.formulas.operands import Array, Kind, Measure
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.sides import P, Q
from crossent.formulas.statistics import Part, Sum
from crossent.formulas.tile import Namespace

_CLOSE = 0.007  # A mean curvature below this keeps the logarithm within the series' limit.


def _deviance(xp: Namespace, e: Array, q_e: Array, d: Array) -> Array:
    """`q_e - e + e d`, where `q_e = e exp(-d)`. For a small d it comes from a series."""
    close = xp.abs(d) < SERIES_LIMIT
    direct = (q_e - e) + times_probability(xp, e, d)
    return xp.where(close, e * exp_remainder(xp, xp.where(close, d, 0.0)), direct)


@cached
def _difference(at: Element) -> Array:
    """d. Where p masks the class it is -1, whatever q does: finite, and past the series' limit."""
    masked = at[P.logits] == -math.inf
    return at.xp.where(masked, -1.0, P.gap(at) - Q.gap(at))


def _cross_term(at: Element) -> Array:
    # A class that only q rules out costs inf, even if its probability underflows.
    impossible = (at[P.logits] != -math.inf) & (at[Q.logits] == -math.inf)
    return at.xp.where(impossible, math.inf, times_probability(at.xp, P.exp(at), _difference(at)))


def _curvature_term(at: Element) -> Array:
    return _deviance(at.xp, P.exp(at), Q.exp(at), _difference(at))


@cached
def _mass(part: Part) -> Array:
    """`sum(e)` over a part, which is 0 if all its classes are masked."""
    return part.xp.where(part[P.peak] == -math.inf, 0.0, 1.0 + part[P.rest])


def _rescaled_cross(part: Part) -> Array:
    xp, cross = part.xp, part[_CROSS]
    moved = cross + times_probability(xp, _mass(part), P.peak_gap(part) - Q.peak_gap(part))
    return xp.where(
        cross == math.inf, math.inf, times_probability(xp, P.rescale_factor(part), moved)
    )


def _rescaled_curvature(part: Part) -> Array:
    rescale_factor, q_rescale_factor = P.rescale_factor(part), Q.rescale_factor(part)
    of_peaks = _deviance(
        part.xp, rescale_factor, q_rescale_factor, P.peak_gap(part) - Q.peak_gap(part)
    )
    moved = q_rescale_factor * part[_CURVATURE] + times_probability(part.xp, _mass(part), of_peaks)
    return moved + (rescale_factor - q_rescale_factor) * part[_CROSS]


_CROSS = Sum("cross", term=_cross_term, rescale=_rescaled_cross)
"""`sum(e * d)`."""
_CURVATURE = Sum("curvature", term=_curvature_term, rescale=_rescaled_curvature)
"""`sum(e * (exp(-d) - 1 + d))`."""


@cached
def _mean_difference(row: Row) -> Array:
    """The mean of d under p. It is NaN if either row has no answer."""
    return row[_CROSS] / (1.0 + P.checked_rest(row)) + 0.0 * Q.checked_rest(row)


def _direct_divergence(row: Row) -> Array:
    """The divergence by its plain formula, which is exact to the rounding of the two sums."""
    xp = row.xp
    rest = P.checked_rest(row)
    q_rest = Q.checked_rest(row)
    # One logarithm of the two sums' ratio errs far less than the difference of two.
    rises = q_rest >= rest
    ratio = xp.where(rises, (q_rest - rest) / (1.0 + rest), (rest - q_rest) / (1.0 + q_rest))
    log_ratio = xp.log1p(ratio)
    return _mean_difference(row) + xp.where(rises, log_ratio, -log_ratio)


def _divergence(row: Row) -> Array:
    """From the curvature where the rows are close, and otherwise by the plain formula."""
    xp = row.xp
    direct = _direct_divergence(row)
    curvature = row[_CURVATURE] / (1.0 + P.checked_rest(row))
    close = (curvature < _CLOSE) & (direct < 1.0)
    growth = xp.where(close, curvature - _mean_difference(row), 0.0)  # sum(q_e) / sum(e) - 1
    divergence = xp.where(close, curvature - exp_remainder(xp, -xp.log1p(growth)), direct)
    return xp.where(divergence < 0.0, 0.0, divergence)


def _derivative(at: Element) -> Array:
    return times_probability(at.xp, P.probability(at), _difference(at) - _mean_difference(at.row))


def _gradient_bound(row: Row) -> Array:
    divergence = _direct_divergence(row)
    return 2.0 + 2.0 * row.xp.where(divergence < math.inf, divergence, 0.0)


DIVERGENCE: Measure = Measure(
    "divergence",
    Kind.PER_ROW,
    value=_divergence,
    derivatives={P.z: _derivative, Q.z: lambda at: Q.probability(at) - P.probability(at)},
    gradient_bound=_gradient_bound,
)
"""KL(p, q)."""
