"""A linear layer and its loss in one step, which never holds all the logits.

The logits are `hidden @ weight.T + bias`, with `weight` shaped `[classes, hidden]`. They exist a
tile at a time, in `workspace` bytes. With `group`, a `torch.distributed` process group, `weight`
and `bias` are this rank's classes, in rank order, and all else is the same on every rank.
"""

import math
from collections.abc import Collection
from typing import Any

from crossent.arguments import layers as read
from crossent.arguments.losses import LossOptions, checked_normalizer
from crossent.arguments.options import Reduction, Transform
from crossent.formulas.operands import Array
from crossent.frameworks.dispatch import evaluate, without_autograph
from crossent.frameworks.shards import local_parts, placed_like
from crossent.results import LinearGradients, TokenStats


@without_autograph
def linear_cross_entropy(
    hidden: Any,
    weight: Any,
    targets: Any,
    *,
    bias: Any = None,
    base: float = math.e,
    weights: Any = None,
    class_weights: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: Any = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> Array:
    """`softmax_cross_entropy(hidden @ weight.T + bias, targets)`, for class indices.

    Rows that are ignored or have weight 0 cost no matrix product, except in JAX.

    >>> print(linear_cross_entropy([[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]], [0], base=2))
    1.0
    """
    layer, shard = local_parts((hidden, weight, bias), group, (targets, weights, temperature))
    values = *layer, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = workspace, shard, Transform(logit_scale, softcap), loss
    return evaluate(read.loss, values, options, temperature)


@without_autograph
def linear_cross_entropy_and_grad(
    hidden: Any,
    weight: Any,
    targets: Any,
    *,
    bias: Any = None,
    base: float = math.e,
    weights: Any = None,
    class_weights: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: Any = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
    wrt: Collection[str] = LinearGradients._fields,
) -> tuple[Array, LinearGradients]:
    """`linear_cross_entropy` and the gradients of its sum, without autograd.

    `wrt` names the gradients to compute: `["hidden"]` spares a frozen layer's matrix product.

    >>> loss, grads = linear_cross_entropy_and_grad([[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]], [0])
    >>> grads.hidden
    array([[-1. ,  0.5]])
    """
    if any(name not in LinearGradients._fields for name in wrt):
        raise ValueError(f'wrt must be a list of "hidden", "weight" and "bias"; got {wrt!r}')
    layer, shard = local_parts((hidden, weight, bias), group, (targets, weights, temperature))
    values = *layer, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = workspace, shard, Transform(logit_scale, softcap), loss, tuple(wrt)
    value, gradients = evaluate(read.loss_and_gradients, values, options, temperature)
    return value, LinearGradients(*map(placed_like, gradients, (hidden, weight, bias)))


@without_autograph
def linear_cross_entropy_and_stats(
    hidden: Any,
    weight: Any,
    targets: Any,
    *,
    bias: Any = None,
    base: float = math.e,
    weights: Any = None,
    class_weights: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: Any = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> tuple[Array, TokenStats]:
    """`linear_cross_entropy` and `linear_token_stats`, for the matrix products of the loss alone.

    Only the loss is differentiable. Rows that it does not count have statistics of 0.

    >>> loss, stats = linear_cross_entropy_and_stats([[1.0]], [[0.0], [2.0]], [1])
    >>> stats.argmax
    array([1])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (targets, weights, temperature))
    values = *layer, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = workspace, shard, Transform(logit_scale, softcap), loss
    both: tuple[Array, TokenStats] = evaluate(read.loss_and_stats, values, options, temperature)
    return both


@without_autograph
def linear_token_stats(
    hidden: Any,
    weight: Any,
    targets: Any,
    *,
    bias: Any = None,
    base: float = math.e,
    ignore_index: int | None = -100,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> TokenStats:
    """`token_stats(hidden @ weight.T + bias, targets)`: log-probabilities and entropy for RL.

    >>> linear_token_stats([[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]], [0], base=2).log_prob
    array([-1.])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (targets, temperature))
    options = workspace, shard, Transform(logit_scale, softcap), base, ignore_index, shift
    stats: TokenStats = evaluate(read.token_stats, (*layer, targets), options, temperature)
    return stats
