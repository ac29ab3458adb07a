"""Measures of one row of logits, each with its statistics, its value and its derivatives.

`sides.py` defines the peak, the gap and the rest that they are written in.
"""

import math
from functools import cache

from crossent.formulas.arithmetic import derivative_by_weight, times_probability, weighted
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    LOGITS,
    TARGETS,
    UNIT,
    Array,
    Kind,
    Measure,
    Operand,
    ValueType,
)
from crossent.formulas.rows import is_label, label, unless_out_of_range
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.sides import P
from crossent.formulas.statistics import Part, PeakIndex, PickedLogit, Sum


@cache
def in_unit(nats: Measure) -> Measure:
    """The same amount of information in the unit that the caller chose, such as bits."""
    return Measure(
        f"{nats.name}_in_unit",
        Kind.PER_ROW,
        value=lambda row: row.times(UNIT, row[nats]),
        derivatives={nats: lambda row: row.times(UNIT, 1.0)},
    )


# log(sum(exp(z)))


def _logsumexp(row: Row) -> Array:
    xp, peak, rest = row.xp, row[P.peak], row[P.rest]
    capped_peak = P.times_scale(row, P.soft_cap(row, peak))
    # An infinite peak is the answer, unless the row also holds NaN, which makes `rest != rest`.
    value = xp.where((peak == math.inf) & (rest == rest), capped_peak, capped_peak + P.log_sum(row))
    value = xp.where((peak == -math.inf) & (rest == rest), -math.inf, value)
    return unless_out_of_range(row, value)


def _logsumexp_derivative(at: Element) -> Array:
    # A masked class has no gradient, even in a row that has no other.
    return at.xp.where((at[P.peak] == -math.inf) & P.is_peak(at), 0.0, P.probability(at))


LOGSUMEXP = Measure(
    "logsumexp",
    Kind.PER_ROW,
    value=_logsumexp,
    derivatives={P.z: _logsumexp_derivative},
    gradient_bound=lambda row: 1.0,
    shift_derivative=lambda row: 1.0,
)

LOGSUMEXP_SQUARED = Measure(
    "logsumexp_squared",
    Kind.PER_ROW,
    # The last term is NaN where the loss is, as in a row with an infinite peak.
    value=lambda row: row[LOGSUMEXP] * row[LOGSUMEXP] + 0.0 * P.checked_rest(row),
    derivatives={P.z: lambda at: P.probability(at) * (2.0 * at[LOGSUMEXP])},
    gradient_bound=lambda row: 2.0**17,  # Twice the largest logit that float16 could hold.
    shift_derivative=lambda row: 2.0 * row[LOGSUMEXP],
)
"""The z-loss, before its coefficient."""


# The surprisal, -log p at the label

_AT_LABEL = PickedLogit("label_logit", of=LOGITS, index=label, masked=-math.inf)


def _surprisal(row: Row) -> Array:
    capped_peak = P.soft_cap(row, row[P.peak])
    at_label = P.soft_cap(row, row[_AT_LABEL])
    return P.log_sum(row) + P.times_scale(row, capped_peak - at_label)


@cached
def _derivative_at_label(row: Row) -> Array:
    """`p - 1`. At every other class the derivative is just p."""
    logit = row[_AT_LABEL]
    return P.p_minus_target_of(row, logit, P.probability_of(row, logit), 1.0, 1.0)


SURPRISAL = Measure(
    "surprisal",
    Kind.PER_ROW,
    value=_surprisal,
    derivatives={
        P.z: lambda at: at.xp.where(is_label(at), _derivative_at_label(at.row), P.probability(at))
    },
    gradient_bound=lambda row: 1.0,
)

LOG_PROB = Measure(
    "log_prob",
    Kind.PER_ROW,
    value=lambda row: 0.0 - row[SURPRISAL],
    derivatives={SURPRISAL: lambda row: -1.0},
)


# The entropy, -sum(p log p), which is log_sum less the mean gap


def _rescaled_moment(part: Part) -> Array:
    """Each gap falls by `peak_gap`, and each exponential is multiplied by `rescale_factor`."""
    moved = part[_MOMENT] + (1.0 + part[P.rest]) * P.peak_gap(part)
    return times_probability(part.xp, P.rescale_factor(part), moved)


_MOMENT = Sum(
    "moment",
    term=lambda at: P.offset_exp(at) * P.finite_gap(at),
    finish=P.without_offset,
    rescale=_rescaled_moment,
)
"""`sum(exp(gap) * gap)`."""


@cached
def _mean_gap(row: Row) -> Array:
    """`sum(p * gap)`."""
    return row[_MOMENT] / (1.0 + P.checked_rest(row))


ENTROPY = Measure(
    "entropy",
    Kind.PER_ROW,
    value=lambda row: P.log_sum(row) - _mean_gap(row),
    derivatives={P.z: lambda at: P.probability(at) * (_mean_gap(at.row) - P.finite_gap(at))},
    gradient_bound=lambda row: 32.0,  # The entropy is at most the logarithm of the class count.
)


# The first class with the largest logit, or 0 in a row with NaN

_PEAK_INDEX = PeakIndex("peak_index", value_type=ValueType.INDEX, peak=P.peak)

ARGMAX = Measure(
    "argmax",
    Kind.PER_ROW,
    ValueType.INDEX,
    value=lambda row: row.xp.where(row[P.rest] != row[P.rest], 0, row[_PEAK_INDEX]),
)


# The cross-entropy -sum(w * t * log p) of a soft target t, with class weights w


class _SoftTarget:
    """The statistics of a soft target: `mass` is `sum(w * t)`, and `gap` is `sum(w * t * gap)`."""

    def __init__(self, name: str, target: Operand) -> None:
        self.target = target
        self.mass = Sum(f"{name}_mass", term=self.weight)
        self.gap = Sum(
            f"{name}_gap",
            term=lambda at: weighted(at.xp, self.weight(at), P.gap(at)),
            rescale=lambda part: (
                part[self.gap] + weighted(part.xp, part[self.mass], P.peak_gap(part))
            ),
        )

    @cached
    def weight(self, at: Element) -> Array:
        return at.times(CLASS_WEIGHTS, at[self.target])

    def cost(self, row: Row) -> Array:
        """The cross-entropy, from `log p = gap - log_sum`."""
        return row[self.mass] * P.log_sum(row) - row[self.gap]

    def derivative_by_weight(self, at: Element) -> Array:
        """The derivative of the cross-entropy with respect to `w * t`."""
        return derivative_by_weight(at.xp, self.weight(at), 0.0 - P.log_probability(at))


_UNMASKED = Measure(
    "unmasked",
    Kind.FULL,
    value=lambda at: at.xp.astype(at[LOGITS] != -math.inf, at.row.dtype),
)
UNMASKED_COUNT = Sum("unmasked_count", term=lambda at: at[LOGITS] != -math.inf)
_GIVEN, _UNIFORM = _SoftTarget("soft", TARGETS), _SoftTarget("spread", _UNMASKED)


def _soft_surprisal_by_targets(at: Element) -> Array:
    cost = at.xp.where(at[LOGITS] == -math.inf, 0.0, 0.0 - P.log_probability(at))
    return at.times(CLASS_WEIGHTS, cost)


SOFT_SURPRISAL = Measure(
    "soft_surprisal",
    Kind.PER_ROW,
    value=_GIVEN.cost,
    derivatives={
        P.z: lambda at: P.p_minus_target(at, at[_GIVEN.mass], _GIVEN.weight(at)),
        TARGETS: _soft_surprisal_by_targets,
        CLASS_WEIGHTS: lambda at: at[TARGETS] * _GIVEN.derivative_by_weight(at),
    },
)

TARGET_WEIGHT = Measure(
    "target_weight",
    Kind.PER_ROW,
    value=lambda row: row[_GIVEN.mass],
    derivatives={TARGETS: lambda at: at[CLASS_WEIGHTS], CLASS_WEIGHTS: lambda at: at[TARGETS]},
)
"""`sum(w * t)`, the class weight of a soft target."""
TARGET_ABS_WEIGHT = Sum("target_size", term=lambda at: at.xp.abs(_GIVEN.weight(at)))
"""`sum(|w * t|)`, which tells weights that cancel from weights that are all 0."""


def _per_unmasked(at: Element, value: Array) -> Array:
    return value * (1.0 / at[UNMASKED_COUNT])


UNIFORM_SURPRISAL = Measure(
    "spread_surprisal",
    Kind.PER_ROW,
    value=lambda row: _UNIFORM.cost(row) / row[UNMASKED_COUNT],
    derivatives={
        P.z: lambda at: _per_unmasked(
            at, at[_UNIFORM.mass] * P.probability(at) - _UNIFORM.weight(at)
        ),
        CLASS_WEIGHTS: lambda at: _per_unmasked(at, _UNIFORM.derivative_by_weight(at)),
    },
    gradient_bound=lambda row: 2.0,
)
"""The cross-entropy of a target that is uniform over the unmasked classes.

Label smoothing mixes this in.
"""
