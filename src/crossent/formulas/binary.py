"""The binary cross-entropy of each logit, as if it stood beside a second logit of 0.

Every element is a prediction of its own. Rows are only a way to cut the array for the kernels, so
the sums of the rows add up to the loss whichever way it is cut.
"""

import math
from collections.abc import Callable

from crossent.formulas.arithmetic import expected, is_finite, weighted
from crossent.formulas.focal import FOCAL_GAMMA
from crossent.formulas.losses import SummedWeight
from crossent.formulas.operands import (
    LOGITS,
    SMOOTHING,
    TARGETS,
    UNIT,
    Array,
    Formula,
    Holds,
    Kind,
    Measure,
    Operand,
)
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.statistics import Sum

IGNORED_TARGET = Operand("ignored_target", Kind.SCALAR)
LARGEST_TARGET = Operand("largest_target", Kind.SCALAR)
"""1, where targets are checked. PyTorch's loss takes any number."""
FOCAL_ALPHA = Operand("focal_alpha", Kind.SCALAR)

FOCAL_SQUARE = Operand("focal_square", Kind.SCALAR)
"""In place of a `FOCAL_GAMMA` of 2, the usual one, which needs no logarithm."""

_TINY, _BOOST = 2.0**-40, 2.0**80


def _row_sum(name: str, term: Callable[[At], Array]) -> Sum:
    return Sum(name, term=lambda at: at.point.if_in_row(term(at)))


class Factor:
    """A weight for each element, given in the kind of operand that needs no expanding."""

    def __init__(self, name: str) -> None:
        kinds = Kind.SCALAR, Kind.PER_ROW, Kind.PER_CLASS, Kind.FULL
        self.forms = {kind: Operand(f"{name}_{kind.name.lower()}", kind) for kind in kinds}
        row_gradient = _row_sum(f"{name}_row_gradient", self._gradient)
        slopes: dict[Operand, Formula] = {
            self.forms[Kind.PER_ROW]: lambda row: row[row_gradient],
            self.forms[Kind.PER_CLASS]: self._gradient,
            self.forms[Kind.FULL]: self._gradient,
        }
        self.each = Measure(f"each_{name}", Kind.FULL, value=self._value, slopes=slopes)

    def is_given(self, row: Row) -> bool:
        return any(form in row for form in self.forms.values())

    def times(self, at: At, value: Array) -> Array:
        return value * at[self.each] if self.is_given(at.row) else value

    def _value(self, at: At) -> Array:
        return next(at[form] for form in self.forms.values() if form in at.row)

    def _gradient(self, at: At) -> Array:
        return at[self.each.gradient]


WEIGHT, POSITIVE_WEIGHT = Factor("element_weight"), Factor("positive_weight")


# Which elements count


@once
def _is_kept(at: At) -> Array | None:
    """Whether the target is not the ignored one. None if there is no such target."""
    return at[TARGETS] != at[IGNORED_TARGET] if IGNORED_TARGET in at.row else None


@once
def _is_stray(at: At) -> Array:
    return (at[TARGETS] < 0.0) | (at[TARGETS] > at[LARGEST_TARGET])


@once
def _is_used(at: At) -> Array | None:
    """Weight 0 hides whatever an element holds, but a finite loss is the derivative by it."""
    if not WEIGHT.is_given(at.row):
        return _is_kept(at)
    is_sound = is_finite(at.xp, at[LOGITS]) & (at[TARGETS] >= 0.0) & (at[TARGETS] <= 1.0)
    is_used, is_kept = (at[WEIGHT.each] != 0.0) | is_sound, _is_kept(at)
    return is_used if is_kept is None else is_used & is_kept


def _only_if(at: At, condition: Array | None, value: Array) -> Array:
    return value if condition is None else at.xp.where(condition, value, 0.0)


# The parts of one element's loss. An element that is not used gets harmless values.


@once
def _target(at: At) -> Array:
    """NaN if it is out of range, for the calls that cannot raise."""
    target = at[TARGETS]
    if LARGEST_TARGET in at.row:
        target = at.xp.where(_is_stray(at), math.nan, target)
    return _only_if(at, _is_used(at), target)


@once
def _shares(at: At) -> tuple[Array, Array]:
    """The target's shares of yes and of no, after smoothing."""
    yes, no = _target(at), 1.0 - _target(at)
    if SMOOTHING not in at.row:
        return yes, no
    kept, spread = 1.0 - at[SMOOTHING], at[SMOOTHING] * 0.5
    return yes * kept + spread, no * kept + spread


@once
def _logit(at: At) -> Array:
    return _only_if(at, _is_used(at), at[LOGITS])


@once
def _says_no(at: At) -> Array:
    return _logit(at) < 0.0


def _by_sign(at: At, if_yes: Array, if_no: Array) -> Array:
    """Both sides of 0 have a smooth formula, so derivatives are right at 0 too, unlike `abs`'s."""
    return at.xp.where(_says_no(at), if_no, if_yes)


@once
def _margin(at: At) -> Array:
    return _by_sign(at, _logit(at), -_logit(at))


@once
def _odds(at: At) -> Array:
    """exp(-|z|): those of the less likely answer."""
    tile = at.row.tile
    top = _zero(at.row)
    return tile.exp(-_margin(at), top, None) * (1.0 / tile.exp(top, top, None))


@once
def _zero(row: Row) -> Array:
    return row.tile.ones() * 0.0


@once
def _likelier(at: At) -> Array:
    """The probability of the likelier answer. The other's is this times the odds."""
    return 1.0 / (1.0 + _odds(at))


def _sided(at: At, yes: Array, no: Array) -> tuple[Array, Array]:
    """Shares of yes and of no, as those of the likelier and of the rarer answer."""
    return _by_sign(at, yes, no), _by_sign(at, no, yes)


@once
def _shared_cost(at: At) -> Array:
    """What the likelier answer costs. The other costs the margin more."""
    return at.row.tile.log1p_to_one(_odds(at))


@once
def _finite_costs(at: At) -> tuple[Array, Array]:
    """-log sigmoid(z) and -log sigmoid(-z). An infinite one is 0, as it has no derivative."""
    extra = at.xp.where(_margin(at) == math.inf, 0.0, _margin(at)) + _shared_cost(at)
    return _by_sign(at, _shared_cost(at), extra), _by_sign(at, extra, _shared_cost(at))


@once
def _weighted_shares(at: At) -> tuple[Array, Array]:
    yes, no = _shares(at)
    return _sided(at, POSITIVE_WEIGHT.times(at, yes), no)


@once
def _plain_loss(at: At) -> Array:
    xp, (likely, rare) = at.xp, _weighted_shares(at)
    # An infinite logit that is right costs nothing.
    margin = xp.where((rare == 0.0) & (_margin(at) == math.inf), 0.0, _margin(at))
    shared = _shared_cost(at)
    return rare * margin + (
        (likely + rare) * shared if POSITIVE_WEIGHT.is_given(at.row) else shared
    )


# The focal loss


@once
def _miss(at: At) -> Array:
    """1 - p_t."""
    likely, rare = _sided(at, *_shares(at))
    return (rare + likely * _odds(at)) * _likelier(at)


@once
def _boosted_miss(at: At) -> tuple[Array, Array]:
    """The miss times a boost, without which second derivatives overflow, and that boost.

    Where the miss is 0 or subnormal, 1 stands in for it, and the boost is 0.
    """
    xp, miss = at.xp, _miss(at)
    boost = xp.where(miss < _TINY, at.row.tile.ones() * _BOOST, 1.0)
    is_lost = miss < float(xp.finfo(at.row.dtype).smallest_normal)
    return xp.where(is_lost, 1.0, miss * boost), xp.where(is_lost, 0.0, boost)


@once
def _focal_factor(at: At) -> Array:
    if FOCAL_SQUARE in at.row:
        return _miss(at) * _miss(at)
    xp, (miss, boost) = at.xp, _boosted_miss(at)
    logarithm = xp.log(miss) - xp.where(boost > 1.0, at.row.tile.ones() * math.log(_BOOST), 0.0)
    # A logarithm may turn NaN into a number, but the plain loss is NaN there too.
    return xp.where(boost == 0.0, 0.0, xp.exp(logarithm * at[FOCAL_GAMMA]))


@once
def _balance(at: At) -> Array:
    yes, no = _shares(at)
    return yes * at[FOCAL_ALPHA] + no * (1.0 - at[FOCAL_ALPHA])


def _is_focal(row: Row) -> bool:
    return FOCAL_GAMMA in row or FOCAL_SQUARE in row


def _focused(at: At, value: Array) -> Array:
    return value * _focal_factor(at) if _is_focal(at.row) else value


def _balanced(at: At, finite: Array) -> Array:
    return finite * _balance(at) if FOCAL_ALPHA in at.row else finite


def _with_focal_slope(at: At, plain_slope: Array, miss_slope: Array) -> Array:
    """The derivative of the focused loss, from those of the plain loss and of the miss."""
    if FOCAL_SQUARE in at.row:
        factor_slope = _miss(at) * miss_slope * at[FOCAL_SQUARE]
    elif FOCAL_GAMMA in at.row:
        miss, boost = _boosted_miss(at)
        factor_slope = _focused(at, miss_slope * boost / miss * at[FOCAL_GAMMA])
    else:
        return plain_slope
    return _focused(at, plain_slope) + expected(at.xp, factor_slope, _plain_loss(at))


# One element's loss, and its derivatives


@once
def _unweighted_loss(at: At) -> Array:
    loss = _focused(at, _plain_loss(at))
    return weighted(at.xp, _balance(at), loss) if FOCAL_ALPHA in at.row else loss


def _by_logit(at: At) -> Array:
    """First by the margin. No probability is found by subtracting the other from 1."""
    (likely, rare), odds, likelier = _weighted_shares(at), _odds(at), _likelier(at)
    unweighted = _sided(at, *_shares(at))
    miss_slope = (unweighted[1] - unweighted[0]) * odds * (likelier * likelier)
    slope = _with_focal_slope(at, (rare - likely * odds) * likelier, miss_slope)
    return WEIGHT.times(at, _balanced(at, _by_sign(at, slope, -slope)))


def _by_target(at: At) -> Array:
    (of_yes, of_no), gap = _finite_costs(at), (1.0 - _odds(at)) * _likelier(at)
    plain = POSITIVE_WEIGHT.times(at, of_yes) - of_no
    slope = _balanced(at, _with_focal_slope(at, plain, _by_sign(at, -gap, gap)))
    if FOCAL_ALPHA in at.row:
        slope = slope + _focused(at, _plain_loss(at)) * (at[FOCAL_ALPHA] * 2.0 - 1.0)
    return WEIGHT.times(at, slope * (1.0 - at[SMOOTHING]) if SMOOTHING in at.row else slope)


def _by_positive_weight(at: At) -> Array:
    return WEIGHT.times(at, _balanced(at, _focused(at, _shares(at)[0] * _finite_costs(at)[0])))


def _pulled_back(slope: Formula) -> Formula:
    return lambda at: _only_if(at, _is_used(at), slope(at) * at[_LOSS.gradient])


_LOSS: Measure = Measure(
    "binary_loss",
    Kind.FULL,
    value=lambda at: _only_if(at, _is_used(at), WEIGHT.times(at, _unweighted_loss(at))),
    slopes={
        LOGITS: _pulled_back(_by_logit),
        TARGETS: _pulled_back(_by_target),
        WEIGHT.each: _pulled_back(_unweighted_loss),
        POSITIVE_WEIGHT.each: _pulled_back(_by_positive_weight),
    },
)

ELEMENT_LOSS: Measure = Measure(
    "binary_loss_in_unit",
    Kind.FULL,
    value=lambda at: at.times(UNIT, at[_LOSS]),
    slopes={_LOSS: lambda at: at.times(UNIT, at[ELEMENT_LOSS.gradient])},
)


# What a reduction adds up

_SUMMED_LOSS = _row_sum("summed_binary_loss", lambda at: at[_LOSS])
ROW_LOSS = Measure(
    "binary_row_loss",
    Kind.PER_ROW,
    value=lambda row: row[_SUMMED_LOSS],
    slopes={_LOSS: lambda at: 1.0},
)


@once
def _one_if_kept(at: At) -> Array:
    if (is_kept := _is_kept(at)) is None:
        is_kept = (at[TARGETS] == 0.0) | (at[TARGETS] != 0.0)  # True, in the targets' shape.
    return at.xp.astype(is_kept, at.row.dtype)


@once
def _kept_weight(at: At) -> Array:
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
    slopes={WEIGHT.each: _one_if_kept},
    size=_row_sum("kept_weight_size", lambda at: at.xp.abs(_kept_weight(at))),
)


def _counts_as_stray(at: At) -> Array:
    is_used = _is_used(at)
    return _is_stray(at) if is_used is None else _is_stray(at) & is_used


_STRAYS = Sum("stray_targets", term=_counts_as_stray)
STRAY_TARGET = Measure(
    "has_stray_target", Kind.PER_ROW, Holds.FLAG, value=lambda row: row[_STRAYS] > 0.0
)
