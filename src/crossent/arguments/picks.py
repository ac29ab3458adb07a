"""The readers of the functions that give log-probabilities at a few classes a row."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.axes import Axes, Axis
from crossent.arguments.faults import refuse_id
from crossent.arguments.layers import hidden_axes, read_layer, read_settings
from crossent.arguments.logits import read_logits
from crossent.arguments.options import Transform, unit_of
from crossent.arguments.recipe import Check, Inputs, Recipe
from crossent.arguments.temperature import tempered
from crossent.arrays import Arrays, Host
from crossent.formulas.layers import LAYER
from crossent.formulas.losses import fault
from crossent.formulas.operands import IGNORE_INDEX, LABELS, LOGITS, Array
from crossent.formulas.picks import IDS, LOG_SUM, PEAK, PICKED, TOP_IDS
from crossent.formulas.rows import OUT_OF_RANGE
from crossent.formulas.sides import P, squashed
from crossent.formulas.softmax import LOG_SOFTMAX
from crossent.kernels import picks
from crossent.results import LogProbs, TopK


def gaps(
    logits: Argument,
    ids: Argument,
    temperatures: Argument | None,
    temperature: float | None,
    axis: Axis,
    transform: Transform,
) -> Recipe:
    """Each row as one of K + 1 logits: those at the ids, and one for all the other classes."""
    axes, inputs = read_logits(logits, axis, transform)
    inputs, rows, arrays = (
        tempered(inputs, temperatures, temperature),
        axes.last(axes.source),
        logits.arrays,
    )
    ids, facts, check = _read_ids(axes, axes.class_count, ids)
    chosen = rows.then(partial(picks.picked, arrays), ids)

    def finish(values: Sequence[Array], peak: Array, log_sum: Array) -> Array:
        return _gaps(arrays, inputs, values, chosen.get(values), peak, log_sum)

    others = rows.then(partial(picks.masked, arrays), ids)
    return Recipe({**inputs, LOGITS: others, **facts}, (PEAK, LOG_SUM), finish, check)


def layer_gaps(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    ids: Argument,
    temperatures: Argument | None,
    temperature: float | None,
    workspace: int | None,
    shard: tuple[Any, ...] | None,
    transform: Transform,
) -> Recipe:
    inputs = tempered(read_layer(LAYER, hidden, weight, bias, transform), temperatures, temperature)
    settings = read_settings(weight, workspace, shard)
    ids, facts, check = _read_ids(hidden_axes(hidden), settings.shard.all_classes, ids)
    finish = partial(_gaps, hidden.arrays, inputs)
    given = {**inputs, IDS: ids, **facts}
    return Recipe(given, (PICKED, PEAK, LOG_SUM), finish, check, linear=settings)


def log_probs(gaps: Argument, ids: Argument, base: float) -> Recipe:
    """From what `gaps` or `layer_gaps` gave."""
    arrays, xp, unit = gaps.arrays, gaps.arrays.xp, unit_of(base)
    ids = ids.then(arrays.labels)

    def once_each(gaps: Array, ids: Array) -> Array:
        order = xp.argsort(ids, axis=-1)
        ordered = arrays.pick(ids, order)
        before = xp.concat([xp.zeros_like(ids[..., :1]) - 1, ordered[..., :-1]], axis=-1)
        is_new = arrays.pick(ordered > before, xp.argsort(order, axis=-1))
        return xp.concat([xp.where(is_new, gaps[..., :-1], -math.inf), gaps[..., -1:]], axis=-1)

    @np.errstate(invalid="ignore")
    def finish(values: Sequence[Array], found: Array) -> LogProbs:
        # A repeated id was masked. It is as far from the likeliest class as its logit is.
        logits, top = gaps.get(values), xp.argmax(found, axis=-1, keepdims=True)
        again = (logits - arrays.pick(logits, top)) + arrays.pick(found, top)
        found = xp.where(found > -math.inf, found, again) * unit
        is_padding = xp.abs(ids.get(values) + 1) < 1
        return LogProbs(xp.where(is_padding, 0.0, found[..., :-1]), found[..., -1])

    return Recipe({LOGITS: gaps.then(once_each, ids)}, (LOG_SOFTMAX,), finish)


def top_k(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    temperatures: Argument | None,
    temperature: float | None,
    k: int,
    workspace: int | None,
    shard: tuple[Any, ...] | None,
    transform: Transform,
    base: float,
) -> Recipe:
    arrays, unit, settings = hidden.arrays, unit_of(base), read_settings(weight, workspace, shard)
    if not 1 <= operator.index(k) <= settings.shard.all_classes:
        raise ValueError(f"k must be from 1 to the {settings.shard.all_classes} classes; got {k}")
    given = tempered(read_layer(LAYER, hidden, weight, bias, transform), temperatures, temperature)
    inputs = {
        o: v.then(arrays.stop_gradient) if isinstance(v, Argument) else v for o, v in given.items()
    }

    def room(states: Array) -> Array:
        return arrays.xp.broadcast_to(
            arrays.xp.astype(arrays.number(0.0, states), arrays.xp.int32), (*states.shape[:-1], k)
        )

    def finish(
        values: Sequence[Array], ids: Array, top: Array, peak: Array, log_sum: Array
    ) -> TopK:
        found = _gaps(arrays, inputs, values, top, peak, log_sum)
        # The peak is among the picks, so the last gap is that of the whole row.
        return TopK(ids, (found[..., :-1] - found[..., -1:]) * unit)

    wanted = TOP_IDS, PICKED, PEAK, LOG_SUM
    return Recipe(
        {**inputs, IDS: hidden.then(room)},
        wanted,
        np.errstate(invalid="ignore")(finish),
        linear=settings,
    )


def _read_ids(axes: Axes, classes: int | None, ids: Argument) -> tuple[Argument, Inputs, Check]:
    """Kernels get one id a row as a label: one out of range if there is one, else the highest."""
    if not ids.shape or not same_shape(ids.shape[:-1], axes.row_shape) or ids.shape[-1] == 0:
        raise ValueError(
            f"shape mismatch: ids has shape {ids.shape}, but {axes.name} of shape "
            f"{axes.source.shape} needs {axes.row_shape} and then an axis of at least one id"
        )
    if ids.kind != "i":
        raise ValueError(f"ids are class indices, so they must be integers; got {ids.dtype}")
    arrays, xp, ids = ids.arrays, ids.arrays.xp, ids.then(ids.arrays.labels)

    def worst_id(ids: Array) -> Array:
        lowest, highest = (extreme(ids, axis=-1, keepdims=True) for extreme in (xp.min, xp.max))
        return xp.where(lowest < -1, lowest, highest)[..., 0]

    worst = axes.per_row("ids", ids.then(worst_id, shape=ids.shape[:-1]))

    def explain(values: Sequence[Array], bad: Host) -> None:
        refuse_id(arrays.host(worst.get(values)), bad, classes)

    facts: Inputs = {LABELS: worst, IGNORE_INDEX: -1}
    return ids, facts, Check(fault(OUT_OF_RANGE), explain)


@np.errstate(invalid="ignore", over="ignore")
def _gaps(
    arrays: Arrays,
    inputs: Inputs,
    values: Sequence[Array],
    picked: Array,
    peak: Array,
    log_sum: Array,
) -> Array:
    """The transformed picks and the `logsumexp` of the rest, less the row's largest logit."""
    xp, picked = arrays.xp, arrays.xp.astype(picked, log_sum.dtype)
    logits = xp.concat([picked, peak[..., None]], axis=-1)
    top = arrays.stop_gradient(xp.max(logits, axis=-1, keepdims=True))
    is_masked, squeeze = logits <= -math.inf, inputs.get(P.squeeze)
    gaps = squashed(xp, xp.where(is_masked, top, logits), squeeze) - squashed(xp, top, squeeze)
    scale: Any = inputs.get(P.row_scale)
    gaps = gaps * (inputs.get(P.scale, 1.0) if scale is None else scale.get(values)[..., None])
    rest = xp.concat([xp.zeros_like(picked), log_sum[..., None]], axis=-1)
    return xp.where(is_masked, -math.inf, gaps) + rest
