"""The readers of the functions that give log-probabilities at a few classes a row.

A call has steps: the ids are read, the other classes are measured, and then the chosen ones.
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
from crossent.arguments.temperature import checking_temperatures, tempered
from crossent.arrays import Host
from crossent.formulas.layers import LAYER
from crossent.formulas.losses import fault
from crossent.formulas.operands import IGNORE_INDEX, LABELS, LOGITS, Array, Operand
from crossent.formulas.picks import (
    IDS,
    LOG_PROBS,
    LOG_REST,
    LOG_SUM,
    MOVING_PEAK,
    OF_OTHERS,
    ONCE,
    OTHERS_LOG_SUM,
    OTHERS_MOVING_PEAK,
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
    """The chosen logits, the rows with those masked, and the rest of the `Ids`."""
    axes, arrays = Axes.of(logits.real("logits"), "logits", axis), logits.arrays
    source, ids = axes.last(axes.source), _checked(axes, ids)

    def finish(values: Sequence[Array]) -> tuple[Array, ...]:
        rows = source.get(values)
        classes, *marks = picks.read_ids(arrays, ids.get(values), arrays.shape(rows)[-1])
        return *picks.split(arrays, rows, classes), *marks

    return Recipe({}, (), finish)


def layer_ids(hidden: Argument, weight: Argument, ids: Argument, shard: Shard | None) -> Recipe:
    read_layer(LAYER, hidden, weight, None, Transform())
    classes = read_settings(weight, None, shard).shard.all_classes
    ids = _checked(hidden_axes(hidden), ids)
    return Recipe({}, (), lambda values: picks.read_ids(ids.arrays, ids.get(values), classes))


def others(
    masked: Argument,
    ids: Argument,
    label: Argument | None,
    temperatures: Argument | None,
    temperature: float | None,
    transform: Transform,
) -> Recipe:
    inputs = {**_transformed(masked, temperatures, temperature, transform), **_counting(label)}
    check = label and _in_range(ids, masked.shape[-1])
    return checking_temperatures(Recipe(inputs, _of_others(inputs), _results, check), temperatures)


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
    inputs = tempered(read_layer(LAYER, hidden, weight, bias, transform), temperatures, temperature)
    settings = read_settings(weight, workspace, shard)
    given = {**inputs, IDS: classes, **_counting(label)}
    check = label and _in_range(ids, settings.shard.all_classes)
    recipe = Recipe(given, (PICKED, *_of_others(inputs)), _results, check, linear=settings)
    return checking_temperatures(recipe, temperatures)


def log_probs(
    picked: Argument,
    once: Argument,
    padding: Argument | None,
    label: Argument | None,
    temperatures: Argument | None,
    *arguments: Any,
) -> Recipe:
    """The last arguments are the measures of the other classes, and then the options."""
    *others, temperature, transform, base = arguments
    inputs = {**_transformed(picked, temperatures, temperature, transform), **read_base(base)}
    inputs |= zip((*OF_OTHERS, OTHERS_MOVING_PEAK), others, strict=False)
    inputs |= {ONCE: once, **_counting(label)}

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
    arrays, settings = hidden.arrays, read_settings(weight, workspace, shard)
    if not 1 <= (k := operator.index(k)) <= settings.shard.all_classes:
        raise ValueError(f"k must be from 1 to the {settings.shard.all_classes} classes; got {k}")
    inputs = tempered(read_layer(LAYER, hidden, weight, bias, transform), temperatures, temperature)

    def room(states: Array) -> Array:
        return arrays.xp.broadcast_to(
            arrays.xp.astype(arrays.number(0.0, states), arrays.xp.int32), (*states.shape[:-1], k)
        )

    given = {**_constant(inputs), IDS: hidden.then(room)}
    recipe = Recipe(given, (TOP_IDS, PICKED, PEAK, LOG_SUM), _results, linear=settings)
    return checking_temperatures(recipe, temperatures)


def top_log_probs(
    picked: Argument,
    peak: Argument,
    log_sum: Argument,
    temperatures: Argument | None,
    temperature: float | None,
    transform: Transform,
    base: float,
) -> Recipe:
    constants = temperatures and temperatures.then(picked.arrays.stop_gradient)
    inputs = {**_transformed(picked, constants, temperature, transform), **read_base(base)}
    return Recipe({**inputs, OTHERS_PEAK: peak, OTHERS_LOG_SUM: log_sum}, (TOP_LOG_PROBS,))


def _checked(axes: Axes, ids: Argument) -> Argument:
    if not ids.shape or not same_shape(ids.shape[:-1], axes.row_shape) or ids.shape[-1] == 0:
        raise ValueError(
            f"shape mismatch: ids has shape {ids.shape}, but {axes.name} of shape "
            f"{axes.source.shape} needs {axes.row_shape} and then an axis of at least one id"
        )
    if ids.kind != "i":
        raise ValueError(f"ids are class indices, so they must be integers; got {ids.dtype}")
    return ids if ids.dtype in ids.arrays.index_types[:1] else ids.then(ids.arrays.labels)


def _transformed(
    logits: Argument, temperatures: Argument | None, temperature: float | None, transform: Transform
) -> Inputs:
    return tempered({LOGITS: logits, **read_transform(P, transform)}, temperatures, temperature)


def _of_others(inputs: Inputs) -> tuple[Operand, ...]:
    return (PEAK, LOG_SUM, MOVING_PEAK) if P.row_scale in inputs else (PEAK, LOG_SUM)


def _counting(label: Argument | None) -> Inputs:
    """A row of padding alone does not count."""
    return {LABELS: label, IGNORE_INDEX: -1} if label else {}


def _in_range(ids: Argument, classes: int | None) -> Check:
    def explain(values: Sequence[Array], bad: Host) -> None:
        found = ids.arrays.host(ids.get(values))
        refuse_id(np.where(found.min(-1) < -1, found.min(-1), found.max(-1)), bad, classes)

    return Check(fault(OUT_OF_RANGE), explain)


def _constant(inputs: Inputs) -> Inputs:
    return {
        o: v.then(v.arrays.stop_gradient) if isinstance(v, Argument) else v
        for o, v in inputs.items()
    }


def _results(values: Sequence[Array], *results: Array) -> tuple[Array, ...]:
    return results
