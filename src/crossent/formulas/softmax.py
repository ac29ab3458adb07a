"""Softmax and its logarithm: measures with one value a class."""

from crossent.formulas.operands import LOGITS, UNIT, Array, Kind, Measure
from crossent.formulas.scopes import Element, cached
from crossent.formulas.sides import P
from crossent.formulas.statistics import Sum


def _softmax(at: Element) -> Array:
    # The exponential's offset would not cancel exactly, and a certain class must get exactly 1.
    xp = at.xp
    row = at.row
    is_peak = P.is_peak(at)
    one = xp.astype(row.tile.count_term(is_peak, P.offset_exp(at)), row.dtype)
    return xp.where(is_peak, one * P.peak_probability(row), P.probability(at))


@cached
def _dominates(at: Element) -> Array:
    """Whether p is near 1.

    That holds for one class at most, however the probabilities were rounded.
    """
    return at[SOFTMAX] > 0.75


@cached
def _weighted_upstream(at: Element) -> Array:
    return at[SOFTMAX] * at[SOFTMAX.gradient]


# These are sum(p g) for the upstream gradient g; and sum(p g) and sum(p) without a dominant class.
_MEAN_UPSTREAM = Sum("mean_upstream", term=_weighted_upstream)
_OTHERS_UPSTREAM = Sum(
    "others_upstream", term=lambda at: at.xp.where(_dominates(at), 0.0, _weighted_upstream(at))
)
_OTHERS_PROBABILITY = Sum(
    "others_probability", term=lambda at: at.xp.where(_dominates(at), 0.0, at[SOFTMAX])
)


def _softmax_backward(at: Element) -> Array:
    """`p (g - sum(p g))`. For p near 1 that cancels, and so it is formed from the other classes."""
    upstream = at[SOFTMAX.gradient]
    near_one = upstream * at[_OTHERS_PROBABILITY] - at[_OTHERS_UPSTREAM]
    return at[SOFTMAX] * at.xp.where(_dominates(at), near_one, upstream - at[_MEAN_UPSTREAM])


SOFTMAX: Measure = Measure(
    "softmax", Kind.FULL, like=LOGITS, value=_softmax, derivatives={P.z: _softmax_backward}
)

_UPSTREAM_SUM = Sum("upstream_sum", term=lambda at: at[LOG_SOFTMAX.gradient])


def _log_softmax_backward(at: Element) -> Array:
    """`g - p sum(g)`, for the upstream gradient g."""
    return at.times(UNIT, 0.0 - P.p_minus_target(at, at[_UPSTREAM_SUM], at[LOG_SOFTMAX.gradient]))


LOG_SOFTMAX: Measure = Measure(
    "log_softmax",
    Kind.FULL,
    like=LOGITS,
    value=lambda at: at.times(UNIT, P.log_probability(at)),
    derivatives={P.z: _log_softmax_backward},
)
