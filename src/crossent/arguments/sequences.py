"""The readers of `sequence_loss`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from crossent.arguments.argument import Argument, check_shape, same_shape
from crossent.arguments.axes import Axes
from crossent.arguments.logits import read_logits, with_full_result
from crossent.arguments.losses import with_gradients
from crossent.arguments.options import Transform, read_base, read_transform, unit_of
from crossent.arguments.recipe import Recipe
from crossent.arguments.targets import read_targets, read_weights
from crossent.arguments.temperature import apply_temperature
from crossent.arguments.variables import fixed
from crossent.arrays import Arrays
from crossent.formulas.arithmetic import weighted
from crossent.formulas.losses import row_loss
from crossent.formulas.measures import SOFT_SURPRISAL, SURPRISAL, in_unit
from crossent.formulas.operands import LOGITS, Array
from crossent.formulas.reductions import HAS_WEIGHT, reduced, row_weight
from crossent.formulas.sides import P, soft_capped


class Averaging(NamedTuple):
    """How the losses of a `[batch, time]` array are reduced."""

    axes: tuple[int, ...]
    """The axes to average over."""
    by_count: bool
    """Whether to divide by the number of weights that are not 0, in place of their sum."""


def averaging_of(
    average_across_timesteps: bool,
    average_across_batch: bool,
    sum_over_timesteps: bool,
    sum_over_batch: bool,
) -> Averaging:
    """Check TensorFlow's four flags, and say what they mean together."""
    flags: dict[str, Any] = {
        "average_across_timesteps": average_across_timesteps,
        "average_across_batch": average_across_batch,
        "sum_over_timesteps": sum_over_timesteps,
        "sum_over_batch": sum_over_batch,
    }
    for name, flag in flags.items():
        if flag is not True and flag is not False and not isinstance(flag, np.bool_):
            if callable(flag):
                raise ValueError(
                    f"{name} must be True or False. TensorFlow took the loss function in this "
                    "position up to 1.13; pass it by keyword, as softmax_loss_function="
                )
            raise ValueError(f"{name} must be True or False; got {flag!r}")
    by_count = bool(sum_over_timesteps or sum_over_batch)
    if by_count and (average_across_timesteps or average_across_batch):
        chosen = " and ".join(name for name, flag in flags.items() if flag)
        raise ValueError(
            f"{chosen} cannot be combined: to use a sum_over_* flag, "
            "set average_across_timesteps=False and average_across_batch=False"
        )
    batch = (0,) if average_across_batch or sum_over_batch else ()
    time = (1,) if average_across_timesteps or sum_over_timesteps else ()
    return Averaging(batch + time, by_count)


def loss(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    averaging: Averaging,
    base: float,
    transform: Transform,
) -> Recipe:
    (axes_to_average, by_count), arrays = averaging, logits.arrays
    axes, inputs = read_logits(_checked_logits(logits), -1, transform)
    if len(axes_to_average) == 1:
        weights = _weights(axes, weights).map(partial(_normalized_weights, arrays, averaging))
    read = read_targets(axes, axes.class_count, targets, weights, may_be_soft=True)
    inputs = {**inputs, **read.inputs, **read_base(base)}
    each = row_loss(SOFT_SURPRISAL if read.are_soft else SURPRISAL)
    if len(axes_to_average) == 2:
        return Recipe(
            inputs, (reduced(each, HAS_WEIGHT if by_count else row_weight()),), None, read.check()
        )
    return Recipe(
        inputs, (in_unit(each),), lambda _, rows: _sum(arrays, axes_to_average, rows), read.check()
    )


def loss_and_gradient(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    out: Argument | None,
    *options: Any,
) -> Recipe:
    recipe = with_gradients(loss(logits, targets, weights, *options), LOGITS)
    return with_full_result(recipe, Axes.of(logits.as_float("logits"), "logits", -1), out)


def flat_rows(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    averaging: Averaging,
    base: float,
    transform: Transform,
    temperature: float | None,
) -> Recipe:
    """Gives the labels and the logits to pass to a `softmax_loss_function`. It runs no kernel."""
    axes = Axes.of(_checked_logits(logits).as_float("logits"), "logits", -1)
    arrays = logits.arrays
    inputs = apply_temperature({LOGITS: logits, **read_transform(P, transform)}, None, temperature)
    xp = arrays.xp
    numbers = {operand: fixed(value) for operand, value in inputs.items()}
    is_soft = same_shape(targets.shape, logits.shape)
    targets = targets.with_sizes_of("targets", logits, "logits", range(3 if is_soft else 2))

    def flat(array: Array, weights: Array) -> Array:
        """Rows of weight 0 become zeros, so that padding cannot upset the function."""
        counted = _is_not_zero(arrays, weights if len(array.shape) == 2 else weights[..., None])
        batch, time, *rest = arrays.shape(array)
        return xp.reshape(xp.where(counted, array, xp.zeros_like(array)), (batch * time, *rest))

    weights = _weights(axes, weights)
    labels = targets.map(flat, weights)
    rows = axes.source.map(flat, weights).map(
        lambda x: soft_capped(xp, x, numbers.get(P.inverse_cap))
    )
    rows = rows.map(lambda x: x * numbers[P.scale]) if P.scale in numbers else rows
    return Recipe({}, (), lambda values: (labels.get(values), rows.get(values)))


def given_losses(
    logits: Argument,
    losses: Argument,
    weights: Argument | None,
    averaging: Averaging,
    base: float,
    transform: Transform,
) -> Recipe:
    """Reduces what a `softmax_loss_function` returned. It runs no kernel."""
    axes = Axes.of(logits.as_float("logits"), "logits", -1)
    arrays = logits.arrays
    xp = arrays.xp
    unit = unit_of(base)
    batch, time = logits.shape[:2]
    rows = None if batch is None or time is None else batch * time
    check_shape("softmax_loss_function's result", losses.shape, (rows,), "logits", logits.shape)

    def reduce(flat: Array, weights: Array, like: Array) -> Array:
        dtype = arrays.working_type(like)
        each = xp.reshape(xp.astype(flat, dtype), arrays.shape(weights))
        normalized = xp.astype(_normalized_weights(arrays, averaging, weights) * unit, dtype)
        return _sum(arrays, averaging.axes, weighted(xp, normalized, each))

    return Recipe({}, (), losses.map(reduce, _weights(axes, weights), axes.source).get)


def _checked_logits(logits: Argument) -> Argument:
    if len(logits.shape) != 3:
        raise ValueError(f"logits must be [batch, time, classes]; got shape {logits.shape}")
    return logits


def _weights(axes: Axes, weights: Argument | None) -> Argument:
    """The weights in a float type, or ones if there are none."""
    if weights is not None:
        return read_weights(axes, weights).as_float("weights")
    ones_like = axes.source.arrays.xp.ones_like
    return axes.source.map(lambda logits: ones_like(logits[..., 0]), shape=axes.row_shape)


def _normalized_weights(arrays: Arrays, averaging: Averaging, weights: Array) -> Array:
    """Each weight divided by the denominator of its mean, or 0 where that is 0."""
    xp, (axes_to_average, by_count) = arrays.xp, averaging
    weights = xp.astype(weights, arrays.widest_type(weights))
    if not axes_to_average:
        return weights
    denominator = arrays.total(
        _is_not_zero(arrays, weights) if by_count else weights, axes_to_average
    )
    if len(axes_to_average) == 1:
        denominator = xp.expand_dims(denominator, axis=axes_to_average[0])
    is_zero = ~_is_not_zero(arrays, denominator)
    return weights * xp.where(is_zero, 0.0, 1.0 / xp.where(is_zero, 1.0, denominator))


def _sum(arrays: Arrays, axes_to_average: Sequence[int], rows: Array) -> Array:
    return (
        arrays.xp.astype(arrays.total(rows, tuple(axes_to_average)), rows.dtype)
        if axes_to_average
        else rows
    )


def _is_not_zero(arrays: Arrays, values: Array) -> Array:
    """`values != 0`. In a graph of TensorFlow 1, `!=` would compare the objects."""
    return arrays.xp.not_equal(values, arrays.xp.zeros_like(values))
