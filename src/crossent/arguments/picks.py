"""The readers of the functions that give log-probabilities at a few classes of each row.

Such a call has several steps, each with a reader of its own. `split` or `layer_ids` reads the ids.
`others` or `layer_others` measures the classes that were not chosen. `log_probs` then gives the
results. `formulas/picks.py` explains the method.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.axes import Axes, Axis
from crossent.arguments.faults import refuse_id
from crossent.arguments.layers import hidden_axes, read_layer, read_settings
from crossent.arguments.options import Transform, read_base, read_transform
from crossent.arguments.recipe import Check, Inputs, Recipe
from crossent.arguments.temperature import apply_temperature, with_temperature_check
from crossent.arrays import Host
from crossent.formulas.faults import fault
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import IGNORE_INDEX, LABELS, LOGITS, Array, Operand
from crossent.formulas.picks import (
    DIFFERENTIABLE_PEAK,
    IDS,
    LOG_PROBS,
    LOG_REST,
    LOG_SUM,
    OF_OTHERS,
    ONE_COPY,
    OTHERS_DIFFERENTIABLE_PEAK,
    OTHERS_LOG_SUM,
    OTHERS_PEAK,
    PEAK,
    PICKED,
    TOP_IDS,
    TOP_LOG_PROBS,
)
from crossent.formulas.rows import OUT_OF_RANGE
from crossent.formulas.sides import P
from crossent.kernels import picks
from crossent.kernels.linear.settings import Shard
from crossent.results import LogProbs


def split(logits: Argument, ids: Argument, axis: Axis) -> Recipe:
    """Gives the chosen logits, the rows with those masked, and the `Ids` but for `classes`."""
    axes = Axes.of(logits.as_float("logits"), "logits", axis)
    arrays = logits.arrays
    source = axes.classes_last(axes.source)
    ids = _checked_ids(axes, ids)

    def finish(values: Sequence[Array]) -> tuple[Array, ...]:
        rows = source.get(values)
        classes, *rest_of_ids = picks.read_ids(arrays, ids.get(values), arrays.shape(rows)[-1])
        return *picks.split(arrays, rows, classes), *rest_of_ids

    return Recipe({}, (), finish)


def layer_ids(hidden: Argument, weight: Argument, ids: Argument, shard: Shard | None) -> Recipe:
    """Gives the `Ids`, checked against a layer's rows and classes."""
    read_layer(LAYER, hidden, weight, None, Transform())
    classes = read_settings(weight, None, shard).shard.all_classes
    ids = _checked_ids(hidden_axes(hidden), ids)
    return Recipe({}, (), lambda values: picks.read_ids(ids.arrays, ids.get(values), classes))


def others(
    masked: Argument,
    ids: Argument,
    label: Argument | None,
    temperatures: Argument | None,
    temperature: float | None,
    transform: Transform,
) -> Recipe:
    """Gives the peak and the log-sum of the classes that were not chosen."""
    inputs = {
        **_transformed(masked, temperatures, temperature, transform),
        **_without_padding_rows(label),
    }
    check = label and _range_check(ids, masked.shape[-1])
    return with_temperature_check(
        Recipe(inputs, _measures_of_others(inputs), _all_results, check), temperatures
    )


def layer_others(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    classes: Argument,
    ids: Argument,
    label: Argument | None,
    temperatures: Argument | None,
    temperature: float | None,
    transform: Transform,
    workspace: int | None,
    shard: Shard | None,
) -> Recipe:
    """Gives the chosen logits of a layer, and then what `others` gives."""
    inputs = apply_temperature(
        read_layer(LAYER, hidden, weight, bias, transform), temperatures, temperature
    )
    settings = read_settings(weight, workspace, shard)
    given = {**inputs, IDS: classes, **_without_padding_rows(label)}
    check = label and _range_check(ids, settings.shard.all_classes)
    recipe = Recipe(
        given, (PICKED, *_measures_of_others(inputs)), _all_results, check, linear=settings
    )
    return with_temperature_check(recipe, temperatures)


def log_probs(
    picked: Argument,
    one_copy: Argument,
    padding: Argument | None,
    label: Argument | None,
    temperatures: Argument | None,
    *arguments: Any,
) -> Recipe:
    """Gives the `LogProbs`.

    The last arguments are the results of `others`, and then the options.
    """
    *others, temperature, transform, base = arguments
    inputs = {**_transformed(picked, temperatures, temperature, transform), **read_base(base)}
    inputs |= zip((*OF_OTHERS, OTHERS_DIFFERENTIABLE_PEAK), others, strict=False)
    inputs |= {ONE_COPY: one_copy, **_without_padding_rows(label)}

    def finish(values: Sequence[Array], log_prob: Array, log_rest: Array) -> LogProbs:
        if padding is not None:  # The kernel took it for a repeat of another id.
            log_prob = picked.arrays.xp.where(padding.get(values), -math.inf, log_prob)
        return LogProbs(log_prob, log_rest)

    return Recipe(inputs, (LOG_PROBS, LOG_REST), finish)


def top_k(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    temperatures: Argument | None,
    temperature: float | None,
    transform: Transform,
    k: int,
    workspace: int | None,
    shard: Shard | None,
) -> Recipe:
    """Gives the ids and the logits of the k largest, and the whole row's peak and log-sum."""
    arrays = hidden.arrays
    settings = read_settings(weight, workspace, shard)
    if not 1 <= (k := operator.index(k)) <= settings.shard.all_classes:
        raise ValueError(f"k must be from 1 to the {settings.shard.all_classes} classes; got {k}")
    inputs = apply_temperature(
        read_layer(LAYER, hidden, weight, bias, transform), temperatures, temperature
    )

    def placeholder_ids(states: Array) -> Array:
        return arrays.xp.broadcast_to(
            arrays.xp.astype(arrays.number(0.0, states), arrays.xp.int32), (*states.shape[:-1], k)
        )

    given = {**_stop_gradients(inputs), IDS: hidden.map(placeholder_ids)}
    recipe = Recipe(given, (TOP_IDS, PICKED, PEAK, LOG_SUM), _all_results, linear=settings)
    return with_temperature_check(recipe, temperatures)


def top_log_probs(
    picked: Argument,
    peak: Argument,
    log_sum: Argument,
    temperatures: Argument | None,
    temperature: float | None,
    transform: Transform,
    base: float,
) -> Recipe:
    """Gives the log-probabilities of the logits that `top_k` has found."""
    constants = temperatures and temperatures.map(picked.arrays.stop_gradient)
    inputs = {**_transformed(picked, constants, temperature, transform), **read_base(base)}
    return Recipe({**inputs, OTHERS_PEAK: peak, OTHERS_LOG_SUM: log_sum}, (TOP_LOG_PROBS,))


def _checked_ids(axes: Axes, ids: Argument) -> Argument:
    if not ids.shape or not same_shape(ids.shape[:-1], axes.row_shape) or ids.shape[-1] == 0:
        raise ValueError(
            f"shape mismatch: ids has shape {ids.shape}, but {axes.name} of shape "
            f"{axes.source.shape} needs {axes.row_shape} and then an axis of at least one id"
        )
    if ids.kind != "i":
        raise ValueError(f"ids are class indices, so they must be integers; got {ids.dtype}")
    return ids if ids.dtype in ids.arrays.index_types[:1] else ids.map(ids.arrays.labels)


def _transformed(
    logits: Argument, temperatures: Argument | None, temperature: float | None, transform: Transform
) -> Inputs:
    return apply_temperature(
        {LOGITS: logits, **read_transform(P, transform)}, temperatures, temperature
    )


def _measures_of_others(inputs: Inputs) -> tuple[Operand, ...]:
    return (PEAK, LOG_SUM, DIFFERENTIABLE_PEAK) if P.row_scale in inputs else (PEAK, LOG_SUM)


def _without_padding_rows(label: Argument | None) -> Inputs:
    """The operands that leave out a row whose ids are all padding. Its `Ids.label` is -1."""
    return {LABELS: label, IGNORE_INDEX: -1} if label else {}


def _range_check(ids: Argument, classes: int | None) -> Check:
    def raise_error(values: Sequence[Array], bad: Host) -> None:
        found = ids.arrays.host(ids.get(values))
        refuse_id(np.where(found.min(-1) < -1, found.min(-1), found.max(-1)), bad, classes)

    return Check(fault(OUT_OF_RANGE), raise_error)


def _stop_gradients(inputs: Inputs) -> Inputs:
    return {
        o: v.map(v.arrays.stop_gradient) if isinstance(v, Argument) else v
        for o, v in inputs.items()
    }


def _all_results(values: Sequence[Array], *results: Array) -> tuple[Array, ...]:
    return results
