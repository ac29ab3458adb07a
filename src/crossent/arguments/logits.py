"""The readers of the functions of logits."""

import math
from collections.abc import Sequence
from typing import Any

from crossent.arguments.argument import Argument, check_shape
from crossent.arguments.axes import Axes, Axis
from crossent.arguments.divergences import Mixture, check_vocabularies, read_divergence
from crossent.arguments.losses import LossOptions, read_loss, with_gradients
from crossent.arguments.options import Transform, read_base, read_transform
from crossent.arguments.recipe import Inputs, Recipe
from crossent.arguments.targets import read_targets
from crossent.formulas.measures import ARGMAX, ENTROPY, LOG_PROB, LOGSUMEXP, in_unit
from crossent.formulas.operands import LOGITS, Q_LOGITS, TARGETS, Array, Measure
from crossent.formulas.sides import P, Q
from crossent.formulas.softmax import LOG_SOFTMAX, SOFTMAX
from crossent.results import TokenStats

TOKEN_STATS = (in_unit(LOG_PROB), in_unit(ENTROPY), in_unit(LOGSUMEXP), ARGMAX)


def softmax(logits: Argument, out: Argument | None, axis: Axis, transform: Transform) -> Recipe:
    axes, inputs = read_logits(logits, axis, transform)
    return with_full_result(Recipe(inputs, (SOFTMAX,)), axes, out)


def log_softmax(
    logits: Argument, out: Argument | None, axis: Axis, base: float, transform: Transform
) -> Recipe:
    axes, inputs = read_logits(logits, axis, transform)
    return with_full_result(Recipe({**inputs, **read_base(base)}, (LOG_SOFTMAX,)), axes, out)


def logsumexp(
    logits: Argument, axis: Axis, keepdims: bool, base: float, transform: Transform
) -> Recipe:
    axes = Axes.of(logits.as_float("logits"), "logits", axis, may_be_empty=True)
    rows = axes.classes_last(axes.source)
    xp = logits.arrays.xp
    if axes.class_count == 0:  # Kernels need a class, and a masked one gives the same.
        rows = rows.map(lambda empty: xp.sum(empty, axis=-1, keepdims=True) - math.inf)
    inputs: Inputs = {LOGITS: rows, **read_transform(P, transform)}
    return per_row_recipe(LOGSUMEXP, inputs, axes, keepdims, base)


def softmax_entropy(
    logits: Argument, axis: Axis, keepdims: bool, base: float, transform: Transform
) -> Recipe:
    axes, inputs = read_logits(logits, axis, transform)
    return per_row_recipe(ENTROPY, inputs, axes, keepdims, base)


def divergence(
    p_logits: Argument,
    q_logits: Argument,
    mask: Argument | None,
    axis: Axis,
    keepdims: bool,
    base: float,
    mixture: Mixture | None,
    p_transform: Transform,
    q_transform: Transform,
) -> Recipe:
    axes = Axes.of(p_logits.as_float("p_logits"), "p_logits", axis)
    if len(p_logits.shape) == len(q_logits.shape) and len(axes.classes) == 1:
        check_vocabularies("logits", p_logits, q_logits, axes.classes[0])
    q_logits = q_logits.with_shape_of("q_logits", p_logits, "p_logits").as_float("q_logits")
    measure, options = read_divergence(axes, mask, mixture, "softmax_kl_divergence")
    inputs: Inputs = {
        LOGITS: axes.classes_last(axes.source),
        Q_LOGITS: axes.classes_last(q_logits),
        **read_transform(P, p_transform, "p_"),
        **read_transform(Q, q_transform, "q_"),
        **options,
    }
    return per_row_recipe(measure, inputs, axes, keepdims, base)


def token_stats(
    logits: Argument,
    targets: Argument,
    axis: Axis,
    keepdims: bool,
    base: float,
    ignore_index: int | None,
    shift: bool,
    transform: Transform,
) -> Recipe:
    axes, inputs = read_logits(logits, axis, transform)
    labels = read_targets(axes, axes.class_count, targets, None, ignore_index, shift)

    def finish(values: Sequence[Array], *results: Array) -> TokenStats:
        return TokenStats(
            *[axes.keep_dims(values, one) for one in results] if keepdims else results
        )

    return Recipe(
        {**inputs, **labels.inputs, **read_base(base)}, TOKEN_STATS, finish, labels.check()
    )


def loss(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    class_weights: Argument | None,
    normalizer: Argument | None,
    axis: Axis,
    transform: Transform,
    options: LossOptions,
) -> Recipe:
    axes, inputs = read_logits(logits, axis, transform)
    arguments = targets, weights, class_weights, normalizer
    recipe = read_loss(axes, axes.class_count, *arguments, options, may_be_soft=True)
    if TARGETS in recipe.inputs and not options.follows_pytorch and axes.class_count == 1:
        raise ValueError(
            f"logits of shape {logits.shape} have one class, whose softmax is always 1. For "
            "yes-or-no targets, use sigmoid_cross_entropy(logits, targets)"
        )
    return recipe._replace(inputs={**inputs, **recipe.inputs})


def loss_and_gradient(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    class_weights: Argument | None,
    normalizer: Argument | None,
    out: Argument | None,
    axis: Axis,
    transform: Transform,
    options: LossOptions,
) -> Recipe:
    recipe = loss(logits, targets, weights, class_weights, normalizer, axis, transform, options)
    recipe = with_gradients(recipe, LOGITS)
    return with_full_result(recipe, read_logits(logits, axis, transform)[0], out)


def read_logits(logits: Argument, axis: Axis, transform: Transform) -> tuple[Axes, Inputs]:
    """The logits' axes, and the operands of the logits and their transform."""
    axes = Axes.of(logits.as_float("logits"), "logits", axis)
    return axes, {LOGITS: axes.classes_last(axes.source), **read_transform(P, transform)}


def per_row_recipe(
    nats: Measure, inputs: Inputs, axes: Axes, keepdims: bool, base: float
) -> Recipe:
    """The recipe of a measure that has one value for each row, converted from nats to `base`."""
    return Recipe(
        {**inputs, **read_base(base)}, (in_unit(nats),), axes.keep_dims if keepdims else None
    )


def check_out(out: Argument, logits: Argument) -> None:
    check_shape("out", out.shape, logits.shape, "logits", logits.shape)
    if out.dtype != logits.dtype:
        raise ValueError(f"out has type {out.dtype}, but the result has type {logits.dtype}")


def with_full_result(recipe: Recipe, axes: Axes, out: Argument | None) -> Recipe:
    """Add `out` and the class axis to a recipe whose last result has the shape of the logits.

    Any result before that one is a loss, which the recipe's own `finish` still gets.
    """
    if out is not None:
        check_out(out, axes.source)
    # Joining several axes may take a copy, which the kernel would then write to.
    is_direct = out is not None and len(axes.classes) == 1

    def finish(values: Sequence[Array], *results: Array) -> Any:
        *losses, full = results
        full = axes.restore(values, full)
        if out is not None and not is_direct:
            out.get(values)[...] = full
        if recipe.finish is not None:
            return recipe.finish(values, *losses), full
        return (*losses, full) if losses else full

    is_plain = axes.is_last and len(recipe.results) == 1
    target = axes.classes_last(out) if out is not None and is_direct else None
    return recipe._replace(finish=None if is_plain else finish, out=target)
