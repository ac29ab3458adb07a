"""Log-probabilities at a few chosen classes of each row, and that of all the others together.

The chosen logits are taken out and masked. One kernel measures what is left: its peak, and its sum
from that peak. A second is given the chosen logits as its row, and counts the others as one more
class. No sum is ever subtracted from another, so every result has all its digits.
"""

import math
from typing import NamedTuple

from crossent.formulas.arithmetic import is_finite
from crossent.formulas.measures import LOGSUMEXP, in_unit
from crossent.formulas.operands import LOGITS, UNIT, Array, Kind, Measure, Operand, ValueType
from crossent.formulas.rows import unless_out_of_range
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.sides import P
from crossent.formulas.statistics import Sum

IDS = Operand("ids", Kind.PICKS, ValueType.INDEX)
"""The chosen classes, all in range. Where `TOP_IDS` are wanted, only their number matters."""
TOP_IDS = Operand("top_ids", Kind.PICKS, ValueType.INDEX)
"""The classes with the largest logits, largest first. These are not masked."""
PICKED = Operand("picked", Kind.PICKS)
"""The logits at the chosen classes, before their transform."""


# The first kernel, on the other classes


def _log_sum(row: Row) -> Array:
    is_empty = (row[P.peak] == -math.inf) & (row[P.rest] == row[P.rest])
    return unless_out_of_range(row, row.xp.where(is_empty, 0.0, P.log_sum(row)))


# These two are used only in `transformed peak + log_sum`, so the second has the derivative of both.
PEAK = Measure("peak_logit", Kind.PER_ROW, value=lambda row: row[P.peak])
LOG_SUM = Measure(
    "log_sum",
    Kind.PER_ROW,
    value=_log_sum,
    derivatives=LOGSUMEXP.derivatives,
    gradient_bound=lambda row: 1.0,
)

_PEAKS = Sum("peak_count", term=P.is_peak)
DIFFERENTIABLE_PEAK = Measure(
    "differentiable_peak",
    Kind.PER_ROW,
    value=lambda row: row[P.peak],
    derivatives={LOGITS: lambda at: at.xp.where(P.is_peak(at), 1.0 / at[_PEAKS], 0.0)},
)
"""The peak with a derivative of its own.

The gradient of a learned temperature is measured from the peak, so its second derivatives need this
one.
"""


# The second kernel, on the chosen logits

OTHERS_PEAK = Operand("others_peak", Kind.PER_ROW)
OTHERS_DIFFERENTIABLE_PEAK = Operand("others_differentiable_peak", Kind.PER_ROW)
OTHERS_LOG_SUM = Operand("others_log_sum", Kind.PER_ROW)
OF_OTHERS = OTHERS_PEAK, OTHERS_LOG_SUM
ONE_COPY = Operand("one_copy", Kind.FULL)
"""True for exactly one copy of each id, so that a repeated id counts once in a sum."""


def _unscaled_gap(row: Row, logit: Array) -> Array:
    """A logit's distance from the chosen peak, before the scale.

    It is kept finite, as a derivative must not meet infinities. `_gap` puts a mask back.
    """
    xp = row.xp
    lowest = -float(row.xp.finfo(row.dtype).max)
    own, peak = (P.soft_cap(row, xp.where(x > lowest, x, lowest)) for x in (logit, row[P.peak]))
    return own - peak


def _gap(row: Row, logit: Array) -> Array:
    gap = P.times_scale(row, _unscaled_gap(row, logit))
    return row.xp.where(logit > -math.inf, gap, gap - math.inf)


def _others_gap(row: Row) -> Array:
    gap = _gap(row, row[OTHERS_PEAK]) + row[OTHERS_LOG_SUM]
    return row.xp.where(row[P.peak] > -math.inf, gap, gap + math.inf)


_OTHERS: Measure = Measure(
    "others_gap",
    Kind.PER_ROW,
    value=_others_gap,
    derivatives={
        OTHERS_LOG_SUM: lambda row: 1.0,
        OTHERS_PEAK: lambda row: 0.0,  # `LOG_SUM` carries its derivative.
        P.row_scale: lambda row: row.xp.where(
            is_finite(row.xp, row[_OTHERS]),
            _unscaled_gap(row, row[OTHERS_DIFFERENTIABLE_PEAK]),
            0.0,
        ),
    },
)
"""The gap that the other classes have as one class.

It is positive if they outweigh the chosen peak.
"""

_BELOW = Sum(
    "chosen_below",
    term=lambda at: at.xp.where((at[ONE_COPY] > 0.0) & ~P.is_peak(at), P.exp(at), 0.0),
)
_TIES = Sum(
    "chosen_ties",
    term=lambda at: at.row.tile.count_term((at[ONE_COPY] > 0.0) & P.is_peak(at), P.offset_exp(at)),
)


class _WholeRow(NamedTuple):
    """The whole row, measured from the chosen peak or from the others, whichever is higher."""

    chosen_gap: Array
    others_gap: Array
    log_sum: Array
    peak_probability: Array
    """That of one chosen class at the chosen peak."""
    others_probability: Array
    one_minus_top: Array
    """1 less the probability of the higher of the two."""


@cached
def _whole_row(row: Row) -> _WholeRow:
    xp, gap, below, ties = row.xp, row[_OTHERS], row[_BELOW], row[_TIES]
    others_lead = gap > 0.0
    # The gap is a rounded sum, and the exponential would magnify what that lost.
    rounding_error = (_gap(row, row[OTHERS_PEAK]) - gap) + row[OTHERS_LOG_SUM]
    rounding_error = xp.where(is_finite(xp, gap), rounding_error, 0.0)
    trailing = xp.exp(xp.where(others_lead, 0.0 - gap, gap)) * xp.where(
        others_lead, 1.0 - rounding_error, 1.0 + rounding_error
    )
    rest = xp.where(others_lead, (below + ties) * trailing, below + (ties - 1.0) + trailing)
    top_probability = 1.0 / (1.0 + rest)
    return _WholeRow(
        xp.where(others_lead, 0.0 - gap, 0.0),
        xp.where(others_lead, 0.0, gap),
        xp.log1p(rest),
        xp.where(others_lead, trailing * top_probability, top_probability),
        xp.where(others_lead, top_probability, trailing * top_probability),
        rest * top_probability,
    )


@cached
def _probability(at: Element) -> Array:
    """The probability of a chosen class. It goes to one copy of a repeated id; the rest get 0."""
    return at.xp.where(at[ONE_COPY] > 0.0, P.exp(at) * _whole_row(at.row).peak_probability, 0.0)


def _log_prob(at: Element) -> Array:
    gap = _gap(at.row, at[LOGITS])
    whole = _whole_row(at.row)
    return at.times(UNIT, (gap + whole.chosen_gap) - whole.log_sum)


@cached
def _upstream(at: Element) -> Array:
    return at.times(UNIT, at[LOG_PROBS.gradient])


_UPSTREAM = Sum("chosen_upstream", term=_upstream)
_UPSTREAM_BELOW = Sum(
    "chosen_upstream_below", term=lambda at: at.xp.where(P.is_peak(at), 0.0, _upstream(at))
)


def _log_probs_backward(at: Element) -> Array:
    """`g - p sum(g)`.

    Where p is near 1, one copy of its id gets the gradient of all the copies, formed from the other
    classes' sums.
    """
    xp = at.xp
    whole = _whole_row(at.row)
    near_one = xp.where(
        at[ONE_COPY] > 0.0, at[_UPSTREAM] * whole.one_minus_top - at[_UPSTREAM_BELOW], 0.0
    )
    dominates = P.is_peak(at) & (whole.peak_probability > 0.75)
    own = xp.where(at[LOGITS] > -math.inf, _upstream(at), 0.0)
    return xp.where(dominates, near_one, own - at[_UPSTREAM] * _probability(at))


LOG_PROBS: Measure = Measure(
    "chosen_log_probs",
    Kind.FULL,
    value=_log_prob,
    derivatives={
        P.z: _log_probs_backward,
        _OTHERS: lambda row: 0.0 - row[_UPSTREAM] * _whole_row(row).others_probability,
    },
)

LOG_REST = in_unit(
    Measure(
        "log_rest",
        Kind.PER_ROW,
        value=lambda row: _whole_row(row).others_gap - _whole_row(row).log_sum,
        derivatives={
            P.z: lambda at: 0.0 - _probability(at),
            _OTHERS: lambda row: (row[_BELOW] + row[_TIES]) * _whole_row(row).peak_probability,
        },
    )
)

TOP_LOG_PROBS = Measure(
    "top_log_probs", Kind.FULL, value=lambda at: at.times(UNIT, P.gap(at) - at[_OTHERS])
)
"""The log-probabilities of the top k. Nothing was masked, so the "others" are the whole row."""
