"""A few chosen classes of each row, and all the others as one.

The chosen logits are taken out and masked. One kernel measures what is left: its peak, and its sum
above that peak. A second is given the chosen logits as its row, and counts the others as one more
class. No sum is ever subtracted from another, so every result has all its digits.
"""

import math
from typing import NamedTuple

from crossent.formulas.arithmetic import is_finite
from crossent.formulas.measures import LOGSUMEXP, in_unit
from crossent.formulas.operands import LOGITS, UNIT, Array, Holds, Kind, Measure, Operand
from crossent.formulas.rows import unless_out_of_range
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.sides import P
from crossent.formulas.statistics import Sum

IDS = Operand("ids", Kind.PICKS, Holds.INDEX)
"""Each is one of the classes. Where `TOP_IDS` are wanted, only their number counts."""
TOP_IDS = Operand("top_ids", Kind.PICKS, Holds.INDEX)
"""The classes with the largest logits, largest first. These are not masked."""
PICKED = Operand("picked", Kind.PICKS)
"""The logits there, before their transform."""


# The first kernel, on the other classes


def _log_sum(row: Row) -> Array:
    is_empty = (row[P.peak] == -math.inf) & (row[P.rest] == row[P.rest])
    return unless_out_of_range(row, row.xp.where(is_empty, 0.0, P.log_sum(row)))


# They are used only in `transformed peak + log_sum`, so the second carries the slope of both.
PEAK = Measure("peak_logit", Kind.PER_ROW, value=lambda row: row[P.peak])
LOG_SUM = Measure(
    "log_sum", Kind.PER_ROW, value=_log_sum, slopes=LOGSUMEXP.slopes, steepest=lambda row: 1.0
)

_PEAKS = Sum("peak_count", term=P.at_peak)
MOVING_PEAK = Measure(
    "moving_peak",
    Kind.PER_ROW,
    value=lambda row: row[P.peak],
    slopes={LOGITS: lambda at: at.xp.where(P.at_peak(at), 1.0 / at[_PEAKS], 0.0)},
)
"""For a slope by the temperature, which is measured from the peak and may be differentiated."""


# The second kernel, on the chosen logits

OTHERS_PEAK = Operand("others_peak", Kind.PER_ROW)
OTHERS_MOVING_PEAK = Operand("others_moving_peak", Kind.PER_ROW)
OTHERS_LOG_SUM = Operand("others_log_sum", Kind.PER_ROW)
OF_OTHERS = OTHERS_PEAK, OTHERS_LOG_SUM
ONCE = Operand("once", Kind.FULL)
"""True for one of the copies of each id."""


def _above_peak(row: Row, logit: Array) -> Array:
    """Before the scale. Masks are put back after it, as a derivative must not meet infinities."""
    xp, lowest = row.xp, -float(row.xp.finfo(row.dtype).max)
    own, top = (P.squash(row, xp.where(x > lowest, x, lowest)) for x in (logit, row[P.peak]))
    return own - top


def _gap(row: Row, logit: Array) -> Array:
    gap = P.stretch(row, _above_peak(row, logit))
    return row.xp.where(logit > -math.inf, gap, gap - math.inf)


def _others_gap(row: Row) -> Array:
    gap = _gap(row, row[OTHERS_PEAK]) + row[OTHERS_LOG_SUM]
    return row.xp.where(row[P.peak] > -math.inf, gap, gap + math.inf)


_OTHERS: Measure = Measure(
    "others_gap",
    Kind.PER_ROW,
    value=_others_gap,
    slopes={
        OTHERS_LOG_SUM: lambda row: 1.0,
        OTHERS_PEAK: lambda row: 0.0,  # `LOG_SUM` carries its slope.
        P.row_scale: lambda row: row.xp.where(
            is_finite(row.xp, row[_OTHERS]), _above_peak(row, row[OTHERS_MOVING_PEAK]), 0.0
        ),
    },
)
"""The gap that the other classes have as one. It is positive where they lead."""

_BELOW = Sum(
    "chosen_below", term=lambda at: at.xp.where((at[ONCE] > 0.0) & ~P.at_peak(at), P.exp(at), 0.0)
)
_TIES = Sum(
    "chosen_ties",
    term=lambda at: at.row.tile.count_term((at[ONCE] > 0.0) & P.at_peak(at), P.lifted(at)),
)


class _Whole(NamedTuple):
    """The whole row, seen from the chosen peak or from the others, whichever leads."""

    chosen_gap: Array
    others_gap: Array
    log_sum: Array
    peak_probability: Array
    """Of one chosen class at the peak."""
    others_probability: Array
    doubt: Array
    """1 less the leader's probability."""


@once
def _whole(row: Row) -> _Whole:
    xp, gap, below, ties = row.xp, row[_OTHERS], row[_BELOW], row[_TIES]
    leads = gap > 0.0
    # The gap is a rounded sum, and the exponential would magnify what that lost.
    lost = (_gap(row, row[OTHERS_PEAK]) - gap) + row[OTHERS_LOG_SUM]
    lost = xp.where(is_finite(xp, gap), lost, 0.0)
    trailing = xp.exp(xp.where(leads, 0.0 - gap, gap)) * xp.where(leads, 1.0 - lost, 1.0 + lost)
    rest = xp.where(leads, (below + ties) * trailing, below + (ties - 1.0) + trailing)
    share = 1.0 / (1.0 + rest)
    return _Whole(
        xp.where(leads, 0.0 - gap, 0.0),
        xp.where(leads, 0.0, gap),
        xp.log1p(rest),
        xp.where(leads, trailing * share, share),
        xp.where(leads, share, trailing * share),
        rest * share,
    )


@once
def _probability(at: At) -> Array:
    """It goes to one copy of a repeated id."""
    return at.xp.where(at[ONCE] > 0.0, P.exp(at) * _whole(at.row).peak_probability, 0.0)


def _log_prob(at: At) -> Array:
    gap, whole = _gap(at.row, at[LOGITS]), _whole(at.row)
    return at.times(UNIT, (gap + whole.chosen_gap) - whole.log_sum)


@once
def _upstream(at: At) -> Array:
    return at.times(UNIT, at[LOG_PROBS.gradient])


_UPSTREAM = Sum("chosen_upstream", term=_upstream)
_UPSTREAM_BELOW = Sum(
    "chosen_upstream_below", term=lambda at: at.xp.where(P.at_peak(at), 0.0, _upstream(at))
)


def _through_log_probs(at: At) -> Array:
    """Where p is near 1, one copy gets the gradient of all, formed from the other classes' sums."""
    xp, whole = at.xp, _whole(at.row)
    near_one = xp.where(at[ONCE] > 0.0, at[_UPSTREAM] * whole.doubt - at[_UPSTREAM_BELOW], 0.0)
    dominates = P.at_peak(at) & (whole.peak_probability > 0.75)
    own = xp.where(at[LOGITS] > -math.inf, _upstream(at), 0.0)
    return xp.where(dominates, near_one, own - at[_UPSTREAM] * _probability(at))


LOG_PROBS: Measure = Measure(
    "chosen_log_probs",
    Kind.FULL,
    value=_log_prob,
    slopes={
        P.z: _through_log_probs,
        _OTHERS: lambda row: 0.0 - row[_UPSTREAM] * _whole(row).others_probability,
    },
)

LOG_REST = in_unit(
    Measure(
        "log_rest",
        Kind.PER_ROW,
        value=lambda row: _whole(row).others_gap - _whole(row).log_sum,
        slopes={
            P.z: lambda at: 0.0 - _probability(at),
            _OTHERS: lambda row: (row[_BELOW] + row[_TIES]) * _whole(row).peak_probability,
        },
    )
)

TOP_LOG_PROBS = Measure(
    "top_log_probs", Kind.FULL, value=lambda at: at.times(UNIT, P.gap(at) - at[_OTHERS])
)
"""Where nothing was masked, so that the "others" are the whole row."""
