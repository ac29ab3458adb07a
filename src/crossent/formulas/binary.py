"""The binary cross-entropy of each logit, as if it stood beside a second logit of 0.

Every element is a prediction of its own. Rows are only a way to cut the array for the kernels, so
the sums of the rows add up to the loss whichever way it is cut.
"""

import math
from collections.abc import Callable

from crossent.formulas.arithmetic import is_finite, times_probability, weighted
from crossent.formulas.focal import FOCAL_GAMMA
from crossent.formulas.operands import (
    LOGITS,
    SMOOTHING,
    TARGETS,
    UNIT,
    Array,
    Formula,
    Kind,
    Measure,
    Operand,
    ValueType,
)
from crossent.formulas.reductions import SummedWeight
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.statistics import Sum

IGNORED_TARGET = Operand("ignored_target", Kind.SCALAR)
MAX_TARGET = Operand("max_target", Kind.SCALAR)
"""It is 1 where targets are checked, and not given for PyTorch's loss, which takes any number."""
FOCAL_ALPHA = Operand("focal_alpha", Kind.SCALAR)

FOCAL_SQUARE = Operand("focal_square", Kind.SCALAR)
"""In place of a `FOCAL_GAMMA` of 2, the usual one, which needs no logarithm."""

_TINY, _UPSCALE = 2.0**-40, 2.0**80


def _row_sum(name: str, term: Callable[[Element], Array]) -> Sum:
    """Declare a sum whose term need not be 0 for a masked class."""
    return Sum(name, term=lambda at: at.point.if_in_row(term(at)))


class ElementWeight:
    """A weight for each element.

    It has an operand of each kind, so that a broadcast weight is given as it is, and not expanded.
    """

    def __init__(self, name: str) -> None:
        kinds = Kind.SCALAR, Kind.PER_ROW, Kind.PER_CLASS, Kind.FULL
        self.forms = {kind: Operand(f"{name}_{kind.name.lower()}", kind) for kind in kinds}
        row_gradient = _row_sum(f"{name}_row_gradient", self._gradient)
        derivatives: dict[Operand, Formula] = {
            self.forms[Kind.PER_ROW]: lambda row: row[row_gradient],
            self.forms[Kind.PER_CLASS]: self._gradient,
            self.forms[Kind.FULL]: self._gradient,
        }
        self.each = Measure(f"each_{name}", Kind.FULL, value=self._value, derivatives=derivatives)

    def is_given(self, row: Row) -> bool:
        return any(form in row for form in self.forms.values())

    def times(self, at: Element, value: Array) -> Array:
        return value * at[self.each] if self.is_given(at.row) else value

    def _value(self, at: Element) -> Array:
        return next(at[form] for form in self.forms.values() if form in at.row)

    def _gradient(self, at: Element) -> Array:
        return at[self.each.gradient]


WEIGHT, POSITIVE_WEIGHT = ElementWeight("element_weight"), ElementWeight("positive_weight")


# Which elements count


@cached
def _is_kept(at: Element) -> Array | None:
    """Whether the target is not the ignored one. None if there is no such target."""
    return at[TARGETS] != at[IGNORED_TARGET] if IGNORED_TARGET in at.row else None


@cached
def _is_out_of_range(at: Element) -> Array:
    return (at[TARGETS] < 0.0) | (at[TARGETS] > at[MAX_TARGET])


@cached
def _is_used(at: Element) -> Array | None:
    """Whether to compute an element's loss; None if all are used.

    Weight 0 hides whatever an element holds. But a finite loss is still computed there, as it is
    the derivative with respect to that weight.
    """
    if not WEIGHT.is_given(at.row):
        return _is_kept(at)
    is_finite_loss = is_finite(at.xp, at[LOGITS]) & (at[TARGETS] >= 0.0) & (at[TARGETS] <= 1.0)
    is_used = (at[WEIGHT.each] != 0.0) | is_finite_loss
    is_kept = _is_kept(at)
    return is_used if is_kept is None else is_used & is_kept


def _only_if(at: Element, condition: Array | None, value: Array) -> Array:
    """`value` where the condition is true or is None, and otherwise 0."""
    return value if condition is None else at.xp.where(condition, value, 0.0)


# The parts of one element's loss
#
# They are written for the likelier and the rarer answer, and not for yes and no. So the only
# exponential is exp(-|z|), which cannot overflow. An element that is not used gets harmless values.


@cached
def _target(at: Element) -> Array:
    """The target. It is NaN if out of range, which is how a call that cannot raise reports that."""
    target = at[TARGETS]
    if MAX_TARGET in at.row:
        target = at.xp.where(_is_out_of_range(at), math.nan, target)
    return _only_if(at, _is_used(at), target)


@cached
def _smoothed_targets(at: Element) -> tuple[Array, Array]:
    """The target's probabilities of yes and of no, after smoothing."""
    yes = _target(at)
    no = 1.0 - _target(at)
    if SMOOTHING not in at.row:
        return yes, no
    kept = 1.0 - at[SMOOTHING]
    spread = at[SMOOTHING] * 0.5
    return yes * kept + spread, no * kept + spread


@cached
def _logit(at: Element) -> Array:
    return _only_if(at, _is_used(at), at[LOGITS])


@cached
def _is_negative(at: Element) -> Array:
    return _logit(at) < 0.0


def _select_by_sign(at: Element, if_yes: Array, if_no: Array) -> Array:
    """Choose by the logit's sign.

    Both sides have a smooth formula, so derivatives are right at 0 too, unlike those of `abs`.
    """
    return at.xp.where(_is_negative(at), if_no, if_yes)


@cached
def _margin(at: Element) -> Array:
    """`|z|`."""
    return _select_by_sign(at, _logit(at), -_logit(at))


@cached
def _odds(at: Element) -> Array:
    """`exp(-|z|)`, the odds of the rarer answer."""
    tile = at.row.tile
    peak = _zero(at.row)
    # The divisor cancels the offset that the back end adds to an exponent.
    return tile.offset_exp(-_margin(at), peak, None) * (1.0 / tile.offset_exp(peak, peak, None))


@cached
def _zero(row: Row) -> Array:
    return row.tile.ones() * 0.0


@cached
def _likelier_probability(at: Element) -> Array:
    """The probability of the likelier answer. The other's is this times the odds."""
    return 1.0 / (1.0 + _odds(at))


def _as_likely_and_rare(at: Element, yes: Array, no: Array) -> tuple[Array, Array]:
    """Reorder values for yes and no into those for the likelier and the rarer answer."""
    return _select_by_sign(at, yes, no), _select_by_sign(at, no, yes)


@cached
def _likelier_cost(at: Element) -> Array:
    """`-log p` of the likelier answer. That of the other is larger by the margin."""
    return at.row.tile.log1p_to_one(_odds(at))


@cached
def _finite_costs(at: Element) -> tuple[Array, Array]:
    """-log sigmoid(z) and -log sigmoid(-z). An infinite one is 0, as it has no derivative."""
    extra = at.xp.where(_margin(at) == math.inf, 0.0, _margin(at)) + _likelier_cost(at)
    return _select_by_sign(at, _likelier_cost(at), extra), _select_by_sign(
        at, extra, _likelier_cost(at)
    )


@cached
def _weighted_targets(at: Element) -> tuple[Array, Array]:
    yes, no = _smoothed_targets(at)
    return _as_likely_and_rare(at, POSITIVE_WEIGHT.times(at, yes), no)


@cached
def _plain_loss(at: Element) -> Array:
    """The cross-entropy, without the focal factor or the element's weight."""
    xp = at.xp
    likely, rare = _weighted_targets(at)
    # An infinite logit that is right costs nothing.
    margin = xp.where((rare == 0.0) & (_margin(at) == math.inf), 0.0, _margin(at))
    shared = _likelier_cost(at)
    return rare * margin + (
        (likely + rare) * shared if POSITIVE_WEIGHT.is_given(at.row) else shared
    )


# The focal loss


@cached
def _one_minus_p_t(at: Element) -> Array:
    """The probability of the wrong answer, with no subtraction from 1."""
    likely, rare = _as_likely_and_rare(at, *_smoothed_targets(at))
    return (rare + likely * _odds(at)) * _likelier_probability(at)


@cached
def _upscaled_one_minus_p_t(at: Element) -> tuple[Array, Array]:
    """`1 - p_t` times a power of two, without which second derivatives overflow; and that power.

    Where `1 - p_t` is 0 or subnormal, 1 stands in for it, and the power is given as 0.
    """
    xp = at.xp
    complement = _one_minus_p_t(at)
    upscale = xp.where(complement < _TINY, at.row.tile.ones() * _UPSCALE, 1.0)
    is_lost = complement < float(xp.finfo(at.row.dtype).smallest_normal)
    return xp.where(is_lost, 1.0, complement * upscale), xp.where(is_lost, 0.0, upscale)


@cached
def _focal_factor(at: Element) -> Array:
    if FOCAL_SQUARE in at.row:
        return _one_minus_p_t(at) * _one_minus_p_t(at)
    xp = at.xp
    complement, upscale = _upscaled_one_minus_p_t(at)
    logarithm = xp.log(complement) - xp.where(
        upscale > 1.0, at.row.tile.ones() * math.log(_UPSCALE), 0.0
    )
    # A logarithm may turn NaN into a number, but the plain loss is NaN there too.
    return xp.where(upscale == 0.0, 0.0, xp.exp(logarithm * at[FOCAL_GAMMA]))


@cached
def _alpha_t(at: Element) -> Array:
    yes, no = _smoothed_targets(at)
    return yes * at[FOCAL_ALPHA] + no * (1.0 - at[FOCAL_ALPHA])


def _is_focal(row: Row) -> bool:
    return FOCAL_GAMMA in row or FOCAL_SQUARE in row


def _times_focal_factor(at: Element, value: Array) -> Array:
    return value * _focal_factor(at) if _is_focal(at.row) else value


def _times_alpha_t(at: Element, finite: Array) -> Array:
    return finite * _alpha_t(at) if FOCAL_ALPHA in at.row else finite


def _with_focal_derivative(
    at: Element, plain_derivative: Array, complement_derivative: Array
) -> Array:
    """The focal loss's derivative by the product rule, from those of its two factors' parts."""
    if FOCAL_SQUARE in at.row:
        factor_derivative = _one_minus_p_t(at) * complement_derivative * at[FOCAL_SQUARE]
    elif FOCAL_GAMMA in at.row:
        complement, upscale = _upscaled_one_minus_p_t(at)
        factor_derivative = _times_focal_factor(
            at, complement_derivative * upscale / complement * at[FOCAL_GAMMA]
        )
    else:
        return plain_derivative
    return _times_focal_factor(at, plain_derivative) + times_probability(
        at.xp, factor_derivative, _plain_loss(at)
    )


# One element's loss, and its derivatives


@cached
def _unweighted_loss(at: Element) -> Array:
    loss = _times_focal_factor(at, _plain_loss(at))
    return weighted(at.xp, _alpha_t(at), loss) if FOCAL_ALPHA in at.row else loss


def _logit_derivative(at: Element) -> Array:
    """It is found for the margin, and then given the logit's sign.

    No probability is found by subtracting the other from 1.
    """
    likely, rare = _weighted_targets(at)
    odds = _odds(at)
    likelier = _likelier_probability(at)
    unweighted = _as_likely_and_rare(at, *_smoothed_targets(at))
    complement_derivative = (unweighted[1] - unweighted[0]) * odds * (likelier * likelier)
    derivative = _with_focal_derivative(
        at, (rare - likely * odds) * likelier, complement_derivative
    )
    return WEIGHT.times(at, _times_alpha_t(at, _select_by_sign(at, derivative, -derivative)))


def _target_derivative(at: Element) -> Array:
    of_yes, of_no = _finite_costs(at)
    difference = (1.0 - _odds(at)) * _likelier_probability(at)
    plain = POSITIVE_WEIGHT.times(at, of_yes) - of_no
    derivative = _times_alpha_t(
        at, _with_focal_derivative(at, plain, _select_by_sign(at, -difference, difference))
    )
    if FOCAL_ALPHA in at.row:
        derivative = derivative + _times_focal_factor(at, _plain_loss(at)) * (
            at[FOCAL_ALPHA] * 2.0 - 1.0
        )
    return WEIGHT.times(
        at, derivative * (1.0 - at[SMOOTHING]) if SMOOTHING in at.row else derivative
    )


def _positive_weight_derivative(at: Element) -> Array:
    return WEIGHT.times(
        at,
        _times_alpha_t(
            at, _times_focal_factor(at, _smoothed_targets(at)[0] * _finite_costs(at)[0])
        ),
    )


def _times_upstream(derivative: Formula) -> Formula:
    """A derivative as a full measure declares it: multiplied by the upstream gradient."""
    return lambda at: _only_if(at, _is_used(at), derivative(at) * at[_LOSS.gradient])


_LOSS: Measure = Measure(
    "binary_loss",
    Kind.FULL,
    value=lambda at: _only_if(at, _is_used(at), WEIGHT.times(at, _unweighted_loss(at))),
    derivatives={
        LOGITS: _times_upstream(_logit_derivative),
        TARGETS: _times_upstream(_target_derivative),
        WEIGHT.each: _times_upstream(_unweighted_loss),
        POSITIVE_WEIGHT.each: _times_upstream(_positive_weight_derivative),
    },
)

ELEMENT_LOSS: Measure = Measure(
    "binary_loss_in_unit",
    Kind.FULL,
    value=lambda at: at.times(UNIT, at[_LOSS]),
    derivatives={_LOSS: lambda at: at.times(UNIT, at[ELEMENT_LOSS.gradient])},
)


# What a reduction adds up

_SUMMED_LOSS = _row_sum("summed_binary_loss", lambda at: at[_LOSS])
ROW_LOSS = Measure(
    "binary_row_loss",
    Kind.PER_ROW,
    value=lambda row: row[_SUMMED_LOSS],
    derivatives={_LOSS: lambda at: 1.0},
)


@cached
def _one_if_kept(at: Element) -> Array:
    if (is_kept := _is_kept(at)) is None:
        is_kept = (at[TARGETS] == 0.0) | (at[TARGETS] != 0.0)  # Always true, even for NaN.
    return at.xp.astype(is_kept, at.row.dtype)


@cached
def _kept_weight(at: Element) -> Array:
    return at.xp.where(_one_if_kept(at) > 0.0, at[WEIGHT.each], 0.0)


def _count(row: Row) -> Array:
    if IGNORED_TARGET in row:
        return row[_KEPT]
    classes = row.tile.classes  # It is a Python integer where the shape is known.
    return row.tile.ones() * (
        row.xp.astype(classes, row.dtype) if hasattr(classes, "dtype") else classes
    )


_KEPT = _row_sum("kept_elements", _one_if_kept)
ROW_COUNT = Measure("binary_row_count", Kind.PER_ROW, value=_count)
"""What a row adds to the denominator of a mean without weights."""

_SUMMED_WEIGHT = _row_sum("kept_weight", _kept_weight)
ROW_WEIGHT = SummedWeight(
    "binary_row_weight",
    Kind.PER_ROW,
    value=lambda row: row[_SUMMED_WEIGHT],
    derivatives={WEIGHT.each: _one_if_kept},
    absolute=_row_sum("kept_weight_size", lambda at: at.xp.abs(_kept_weight(at))),
)


def _is_used_and_out_of_range(at: Element) -> Array:
    is_used = _is_used(at)
    return _is_out_of_range(at) if is_used is None else _is_out_of_range(at) & is_used


_OUT_OF_RANGE_COUNT = Sum("targets_out_of_range", term=_is_used_and_out_of_range)
TARGET_OUT_OF_RANGE = Measure(
    "has_target_out_of_range",
    Kind.PER_ROW,
    ValueType.FLAG,
    value=lambda row: row[_OUT_OF_RANGE_COUNT] > 0.0,
)
