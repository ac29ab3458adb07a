"""Measures of one row of logits: each with its statistics, its value and its slope."""

import math
from functools import cache

from crossent.formulas.arithmetic import expected, slope_by_weight, weighted
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    LOGITS,
    TARGETS,
    UNIT,
    Array,
    Holds,
    Kind,
    Measure,
    Operand,
)
from crossent.formulas.rows import is_label, label, unless_out_of_range
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.sides import P
from crossent.formulas.statistics import Part, PeakIndex, Picked, Sum


@cache
def in_unit(nats: Measure) -> Measure:
    """An amount of information, in the unit that the caller chose."""
    return Measure(
        f"{nats.name}_in_unit",
        Kind.PER_ROW,
        value=lambda row: row.times(UNIT, row[nats]),
        slopes={nats: lambda row: row.times(UNIT, 1.0)},
    )


# log(sum(exp(z)))


def _logsumexp(row: Row) -> Array:
    xp, peak, rest = row.xp, row[P.peak], row[P.rest]
    top = P.stretch(row, P.squash(row, peak))
    value = xp.where((peak == math.inf) & (rest == rest), top, top + P.log_sum(row))
    value = xp.where((peak == -math.inf) & (rest == rest), -math.inf, value)
    return unless_out_of_range(row, value)


def _logsumexp_slope(at: At) -> Array:
    # A masked class has no gradient, even in a row that has no other.
    return at.xp.where((at[P.peak] == -math.inf) & P.at_peak(at), 0.0, P.probability(at))


LOGSUMEXP = Measure(
    "logsumexp",
    Kind.PER_ROW,
    value=_logsumexp,
    slopes={P.z: _logsumexp_slope},
    steepest=lambda row: 1.0,
    drift=lambda row: 1.0,
)

LOGSUMEXP_SQUARED = Measure(
    "logsumexp_squared",
    Kind.PER_ROW,
    value=lambda row: row[LOGSUMEXP] * row[LOGSUMEXP] + 0.0 * P.checked_rest(row),
    slopes={P.z: lambda at: P.probability(at) * (2.0 * at[LOGSUMEXP])},
    steepest=lambda row: 2.0**17,  # Twice the largest logit that float16 could hold.
    drift=lambda row: 2.0 * row[LOGSUMEXP],
)


# -log p at the label

_AT_LABEL = Picked("label_logit", of=LOGITS, index=label, masked=-math.inf)


def _surprisal(row: Row) -> Array:
    top, at_label = P.squash(row, row[P.peak]), P.squash(row, row[_AT_LABEL])
    return P.log_sum(row) + P.stretch(row, top - at_label)


@once
def _slope_at_label(row: Row) -> Array:
    logit = row[_AT_LABEL]
    return P.excess_of(row, logit, P.probability_of(row, logit), 1.0, 1.0)


SURPRISAL = Measure(
    "surprisal",
    Kind.PER_ROW,
    value=_surprisal,
    slopes={P.z: lambda at: at.xp.where(is_label(at), _slope_at_label(at.row), P.probability(at))},
    steepest=lambda row: 1.0,
)

LOG_PROB = Measure(
    "log_prob",
    Kind.PER_ROW,
    value=lambda row: 0.0 - row[SURPRISAL],
    slopes={SURPRISAL: lambda row: -1.0},
)


# -sum(p log p)


def _moved_moment(part: Part) -> Array:
    moved = part[_MOMENT] + (1.0 + part[P.rest]) * P.drop(part)
    return expected(part.xp, P.shrink(part), moved)


_MOMENT = Sum(
    "moment",
    term=lambda at: P.lifted(at) * P.finite_gap(at),
    finish=P.unlifted,
    move=_moved_moment,
)


@once
def _mean_gap(row: Row) -> Array:
    return row[_MOMENT] / (1.0 + P.checked_rest(row))


ENTROPY = Measure(
    "entropy",
    Kind.PER_ROW,
    value=lambda row: P.log_sum(row) - _mean_gap(row),
    slopes={P.z: lambda at: P.probability(at) * (_mean_gap(at.row) - P.finite_gap(at))},
    steepest=lambda row: 32.0,  # The entropy is at most the logarithm of the class count.
)


# The first class with the largest logit, or 0 in a row with NaN

_PEAK_INDEX = PeakIndex("peak_index", holds=Holds.INDEX, peak=P.peak)

ARGMAX = Measure(
    "argmax",
    Kind.PER_ROW,
    Holds.INDEX,
    value=lambda row: row.xp.where(row[P.rest] != row[P.rest], 0, row[_PEAK_INDEX]),
)


# -sum(w * t * log p), for class weights w and a target t that is spread over the classes


class _SoftTarget:
    def __init__(self, name: str, target: Operand) -> None:
        self.target = target
        self.mass = Sum(f"{name}_mass", term=self.weight)
        self.gap = Sum(
            f"{name}_gap",
            term=lambda at: weighted(at.xp, self.weight(at), P.gap(at)),
            move=lambda part: part[self.gap] + weighted(part.xp, part[self.mass], P.drop(part)),
        )

    @once
    def weight(self, at: At) -> Array:
        return at.times(CLASS_WEIGHTS, at[self.target])

    def cost(self, row: Row) -> Array:
        return row[self.mass] * P.log_sum(row) - row[self.gap]

    def slope_by_weight(self, at: At) -> Array:
        return slope_by_weight(at.xp, self.weight(at), 0.0 - P.log_probability(at))


_UNMASKED = Measure(
    "unmasked",
    Kind.FULL,
    value=lambda at: at.xp.astype(at[LOGITS] != -math.inf, at.row.dtype),
)
UNMASKED_COUNT = Sum("unmasked_count", term=lambda at: at[LOGITS] != -math.inf)
_GIVEN, _SPREAD = _SoftTarget("soft", TARGETS), _SoftTarget("spread", _UNMASKED)


def _soft_surprisal_by_targets(at: At) -> Array:
    cost = at.xp.where(at[LOGITS] == -math.inf, 0.0, 0.0 - P.log_probability(at))
    return at.times(CLASS_WEIGHTS, cost)


SOFT_SURPRISAL = Measure(
    "soft_surprisal",
    Kind.PER_ROW,
    value=_GIVEN.cost,
    slopes={
        P.z: lambda at: P.excess(at, at[_GIVEN.mass], _GIVEN.weight(at)),
        TARGETS: _soft_surprisal_by_targets,
        CLASS_WEIGHTS: lambda at: at[TARGETS] * _GIVEN.slope_by_weight(at),
    },
)

TARGET_WEIGHT = Measure(
    "target_weight",
    Kind.PER_ROW,
    value=lambda row: row[_GIVEN.mass],
    slopes={TARGETS: lambda at: at[CLASS_WEIGHTS], CLASS_WEIGHTS: lambda at: at[TARGETS]},
)
"""The class weight of a soft target."""
TARGET_SIZE = Sum("target_size", term=lambda at: at.xp.abs(_GIVEN.weight(at)))


def _per_unmasked(at: At, value: Array) -> Array:
    return value * (1.0 / at[UNMASKED_COUNT])


SPREAD_SURPRISAL = Measure(
    "spread_surprisal",
    Kind.PER_ROW,
    value=lambda row: _SPREAD.cost(row) / row[UNMASKED_COUNT],
    slopes={
        P.z: lambda at: _per_unmasked(
            at, at[_SPREAD.mass] * P.probability(at) - _SPREAD.weight(at)
        ),
        CLASS_WEIGHTS: lambda at: _per_unmasked(at, _SPREAD.slope_by_weight(at)),
    },
    steepest=lambda row: 2.0,
)
"""For a target that is even over the unmasked classes: what label smoothing mixes in."""
