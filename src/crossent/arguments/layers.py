"""The readers of the `linear_*` functions, which take hidden states and a weight."""

import operator
from collections.abc import Sequence
from typing import Any

from crossent.arguments.argument import Argument, check_shape
from crossent.arguments.axes import Axes
from crossent.arguments.divergences import Mixture, check_vocabularies, read_divergence
from crossent.arguments.logits import TOKEN_STATS
from crossent.arguments.losses import LossOptions, read_loss, with_gradients
from crossent.arguments.options import Transform, read_base, read_transform
from crossent.arguments.recipe import Inputs, Recipe
from crossent.arguments.targets import read_targets
from crossent.formulas.layers import LAYER, Q_LAYER, Layer
from crossent.formulas.measures import in_unit
from crossent.formulas.operands import Array
from crossent.kernels.linear.settings import LinearSettings, Shard
from crossent.results import TokenStats


def loss(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    targets: Argument,
    weights: Argument | None,
    class_weights: Argument | None,
    normalizer: Argument | None,
    workspace: int | None,
    shard: Shard | None,
    transform: Transform,
    options: LossOptions,
) -> Recipe:
    inputs = read_layer(LAYER, hidden, weight, bias, transform)
    settings = read_settings(weight, workspace, shard)
    arguments = settings.shard.all_classes, targets, weights, class_weights, normalizer
    recipe = read_loss(hidden_axes(hidden), *arguments, options, may_be_soft=False)
    return recipe._replace(inputs={**inputs, **recipe.inputs}, linear=settings)


def loss_and_gradients(*arguments: Any) -> Recipe:
    """Takes the arguments of `loss`, and then the names of the parts whose gradients are wanted."""
    *of_loss, names = arguments
    recipe = loss(*of_loss)
    wrt = [part for part in LAYER.parts if part.name in names and part in recipe.inputs]

    def finish(values: Sequence[Array], value: Array, *gradients: Array) -> Any:
        found = dict(zip(wrt, gradients, strict=True))
        return value, tuple(map(found.get, LAYER.parts))

    return with_gradients(recipe, *wrt)._replace(finish=finish)


def loss_and_stats(*arguments: Any) -> Recipe:
    """Takes the arguments of `loss`, and gives the tokens' statistics beside the loss."""
    recipe = loss(*arguments)
    arrays = arguments[0].arrays

    def finish(values: Sequence[Array], value: Array, *stats: Array) -> tuple[Array, TokenStats]:
        return value, TokenStats(*map(arrays.stop_gradient, stats))

    return recipe._replace(results=(*recipe.results, *TOKEN_STATS), finish=finish)


def token_stats(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    targets: Argument,
    workspace: int | None,
    shard: Shard | None,
    transform: Transform,
    base: float,
    ignore_index: int | None,
    shift: bool,
) -> Recipe:
    inputs = read_layer(LAYER, hidden, weight, bias, transform)
    settings = read_settings(weight, workspace, shard)
    classes = settings.shard.all_classes
    labels = read_targets(hidden_axes(hidden), classes, targets, None, ignore_index, shift)
    return Recipe(
        {**inputs, **labels.inputs, **read_base(base)},
        TOKEN_STATS,
        lambda _, *results: TokenStats(*results),
        labels.check(),
        linear=settings,
    )


def divergence(
    p_hidden: Argument,
    p_weight: Argument,
    p_bias: Argument | None,
    q_hidden: Argument,
    q_weight: Argument,
    q_bias: Argument | None,
    mask: Argument | None,
    workspace: int | None,
    shard: Shard | None,
    base: float,
    mixture: Mixture | None,
    p_transform: Transform,
    q_transform: Transform,
) -> Recipe:
    p = read_layer(LAYER, p_hidden, p_weight, p_bias, p_transform, "p_")
    q = read_layer(Q_LAYER, q_hidden, q_weight, q_bias, q_transform, "q_")
    rows = p_hidden.shape[:-1]
    width = q_hidden.shape[-1]
    check_shape("q_hidden", q_hidden.shape, (*rows, width), "p_hidden", p_hidden.shape)
    check_vocabularies("weight", p_weight, q_weight, 0)
    measure, options = read_divergence(hidden_axes(p_hidden), mask, mixture, "linear_kl_divergence")
    settings = read_settings(p_weight, workspace, shard)
    return Recipe({**p, **q, **options, **read_base(base)}, (in_unit(measure),), linear=settings)


def hidden_axes(hidden: Argument) -> Axes:
    """The rows of hidden states are those of their logits."""
    return Axes.of(hidden, "hidden", -1, may_be_empty=True)


def read_layer(
    layer: Layer,
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    transform: Transform,
    prefix: str = "",
) -> Inputs:
    """Check the shapes of one layer, and give its operands.

    `prefix` starts the arguments' names.
    """
    parts = {
        layer.hidden: hidden.as_float(prefix + "hidden"),
        layer.weight: weight.as_float(prefix + "weight"),
    }
    if len(weight.shape) != 2 or not hidden.shape or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"shape mismatch: {prefix}hidden has shape {hidden.shape} and {prefix}weight "
            f"has shape {weight.shape}; they must be [..., hidden] and [classes, hidden]"
        )
    if bias is not None:
        parts[layer.bias] = bias.as_float(prefix + "bias").with_sizes_of(
            prefix + "bias", weight, prefix + "weight", [0]
        )
    return {**parts, **read_transform(layer.side, transform, prefix)}


def read_settings(weight: Argument, workspace: int | None, shard: Shard | None) -> LinearSettings:
    """Check the workspace. `shard` is None unless the vocabulary is split over processes."""
    if workspace is not None and operator.index(workspace) < 1:
        raise ValueError(f"workspace must be a positive number of bytes; got {workspace}")
    settings = LinearSettings(shard or Shard.whole(weight.shape[0]), workspace)
    if settings.shard.all_classes == 0:
        raise ValueError(f"weight of shape {weight.shape} has no classes")
    return settings
