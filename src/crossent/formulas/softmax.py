"""Softmax and its logarithm: measures with one value a class."""

from crossent.formulas.operands import LOGITS, UNIT, Array, Kind, Measure
from crossent.formulas.scopes import At, once
from crossent.formulas.sides import P
from crossent.formulas.statistics import Sum


def _softmax(at: At) -> Array:
    # The lift would not cancel exactly, and a certain class must get exactly 1.
    xp, row, at_peak = at.xp, at.row, P.at_peak(at)
    one = xp.astype(row.tile.count_term(at_peak, P.lifted(at)), row.dtype)
    return xp.where(at_peak, one * P.peak_probability(row), P.probability(at))


@once
def _dominates(at: At) -> Array:
    """True for one class at most, however the probabilities were rounded."""
    return at[SOFTMAX] > 0.75


@once
def _pull(at: At) -> Array:
    return at[SOFTMAX] * at[SOFTMAX.gradient]


_PULL = Sum("pull", term=_pull)
_MINOR_PULL = Sum("minor_pull", term=lambda at: at.xp.where(_dominates(at), 0.0, _pull(at)))
_MINOR = Sum("minor", term=lambda at: at.xp.where(_dominates(at), 0.0, at[SOFTMAX]))


def _through_softmax(at: At) -> Array:
    """p (g - sum(p g)). For p near 1 that difference is formed from the other classes' sums."""
    upstream = at[SOFTMAX.gradient]
    near_one = upstream * at[_MINOR] - at[_MINOR_PULL]
    return at[SOFTMAX] * at.xp.where(_dominates(at), near_one, upstream - at[_PULL])


SOFTMAX: Measure = Measure(
    "softmax", Kind.FULL, like=LOGITS, value=_softmax, slopes={P.z: _through_softmax}
)

_UPSTREAM_SUM = Sum("upstream_sum", term=lambda at: at[LOG_SOFTMAX.gradient])


def _through_log_softmax(at: At) -> Array:
    return at.times(UNIT, 0.0 - P.excess(at, at[_UPSTREAM_SUM], at[LOG_SOFTMAX.gradient]))


LOG_SOFTMAX: Measure = Measure(
    "log_softmax",
    Kind.FULL,
    like=LOGITS,
    value=lambda at: at.times(UNIT, P.log_probability(at)),
    slopes={P.z: _through_log_softmax},
)
