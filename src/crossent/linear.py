"""A model's output layer and its loss in one step, which makes the logits a tile at a time.

So a large layer's logits are never all in memory. Those of a layer that fits one tile are, and may
be kept for the backward pass.

`linear_cross_entropy` describes the arguments that every `linear_*` function shares.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from crossent.arguments import layers as read
from crossent.arguments.losses import LossOptions, checked_normalizer
from crossent.arguments.options import Reduction, Transform
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.dispatch import evaluate, without_autograph
from crossent.frameworks.shards import local_parts, placed_like
from crossent.results import LinearGradients, TokenStats


@without_autograph
def linear_cross_entropy(
    hidden: ArrayLike[ArrayT],
    weight: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    weights: ArrayLike[ArrayT] | None = None,
    class_weights: ArrayLike[ArrayT] | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: ArrayLike[ArrayT] | None = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> ArrayT:
    """`softmax_cross_entropy(hidden @ weight.T + bias, targets)`, without storing the logits.

    With a large vocabulary the logits are the largest array of a training step. Here they exist
    only one tile, a block of rows and classes, at a time. Rows that are ignored or have weight 0
    are left out of the matrix products, except in JAX and where that would take longer.

    Args:
        hidden: The input of the output layer, `[..., hidden]`.
        weight: The layer's matrix, `[classes, hidden]`, as in `torch.nn.Linear`. A Flax or Keras
            kernel must be transposed. It is not `weights`, which weighs the rows.
        targets: Integer class indices, shaped like `hidden` without its last axis.
        bias: The layer's bias, `[classes]`. An entry of -inf masks its class.
        base, weights, class_weights, ignore_index, label_smoothing, z_loss, focal_gamma, reduction,
            normalizer, shift: As in `softmax_cross_entropy`.
        logit_scale, softcap, temperature: As in `softmax`.
        workspace: How many bytes the tiles may take. The default is 120 MiB on a CPU (256 MiB in
            JAX) and 2 GiB on a GPU. Without this option, bfloat16 tiles on a CPU may also grow into
            the memory that a float32 copy of `weight` would take.
        group: A `torch.distributed` process group over which the classes are split. Each rank
            passes its own rows of `weight` and `bias`, in rank order, and the same other arguments.
            Leave it out under DDP and FSDP, where the ranks have different batches.

    Returns:
        A scalar, or for `reduction="none"` one value for each row.

    Raises:
        ValueError: As in `softmax_cross_entropy`, or the layer's shapes do not fit.
        NotImplementedError: The arrays are TensorFlow's, or PyTorch asks for a second or
            forward-mode derivative.

    Example:
        >>> hidden = [[1.0, 2.0]]
        >>> weight = [[2.0, 0.0], [0.0, 1.0]]  # Both classes get the logit 2.
        >>> print(linear_cross_entropy(hidden, weight, [0], base=2))
        1.0
    """
    layer, shard = local_parts((hidden, weight, bias), group, (targets, weights, temperature))
    values = *layer, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = workspace, shard, Transform(logit_scale, softcap), loss
    return evaluate(read.loss, values, options, temperature)


@without_autograph
def linear_cross_entropy_and_grad(
    hidden: ArrayLike[ArrayT],
    weight: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    weights: ArrayLike[ArrayT] | None = None,
    class_weights: ArrayLike[ArrayT] | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: ArrayLike[ArrayT] | None = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
    wrt: Collection[str] = LinearGradients._fields,
) -> tuple[ArrayT, LinearGradients[ArrayT]]:
    """`linear_cross_entropy` and its gradients by the layer's three inputs, without autograd.

    Args:
        hidden, weight, targets, bias, workspace, group: As in `linear_cross_entropy`.
        base, weights, class_weights, ignore_index, label_smoothing, z_loss, focal_gamma, reduction,
            normalizer, shift: As in `softmax_cross_entropy`.
        logit_scale, softcap, temperature: As in `softmax`.
        wrt: A list of the gradients to compute, of "hidden", "weight" and "bias". For a frozen
            layer, `["hidden"]` saves a matrix product.

    Returns:
        The loss, and a `LinearGradients`. For `reduction="none"` they are the gradients of the
        losses' sum.

    Raises:
        ValueError: As in `linear_cross_entropy`, or `wrt` holds another name.
        NotImplementedError: The arrays are TensorFlow's.

    Example:
        >>> hidden, weight = [[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]]
        >>> loss, grads = linear_cross_entropy_and_grad(hidden, weight, [0])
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
    hidden: ArrayLike[ArrayT],
    weight: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    weights: ArrayLike[ArrayT] | None = None,
    class_weights: ArrayLike[ArrayT] | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: ArrayLike[ArrayT] | None = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> tuple[ArrayT, TokenStats[ArrayT]]:
    """`linear_cross_entropy`, with each token's statistics for a log at no further matrix product.

    Only the loss is differentiable. To train on the statistics, use `linear_token_stats`.

    Args:
        hidden, weight, targets, bias, workspace, group: As in `linear_cross_entropy`.
        base, weights, class_weights, ignore_index, label_smoothing, z_loss, focal_gamma, reduction,
            normalizer, shift: As in `softmax_cross_entropy`.
        logit_scale, softcap, temperature: As in `softmax`.

    Returns:
        The loss, and a `TokenStats`, which has zeros in the rows that the loss leaves out.

    Raises:
        ValueError, NotImplementedError: As in `linear_cross_entropy`.

    Example:
        >>> loss, stats = linear_cross_entropy_and_stats([[1.0]], [[0.0], [2.0]], [1])
        >>> stats.argmax
        array([1])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (targets, weights, temperature))
    values = *layer, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = workspace, shard, Transform(logit_scale, softcap), loss
    return evaluate(read.loss_and_stats, values, options, temperature)


@without_autograph
def linear_token_stats(
    hidden: ArrayLike[ArrayT],
    weight: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    ignore_index: int | None = -100,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> TokenStats[ArrayT]:
    """`token_stats(hidden @ weight.T + bias, targets)`, without storing the logits.

    It gives the per-token log-probabilities and entropy that GRPO, PPO and DPO train on.

    Args:
        hidden, weight, targets, bias, workspace, group: As in `linear_cross_entropy`.
        base, ignore_index, shift: As in `softmax_cross_entropy`.
        logit_scale, softcap, temperature: As in `softmax`.

    Returns:
        A `TokenStats`, whose parts are shaped like `targets`. All but `argmax` are differentiable.
        An ignored row has zeros, so leave it out of a mean yourself.

    Raises:
        ValueError, NotImplementedError: As in `linear_cross_entropy`.

    Example:
        >>> linear_token_stats([[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]], [0], base=2).log_prob
        array([-1.])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (targets, temperature))
    options = workspace, shard, Transform(logit_scale, softcap), base, ignore_index, shift
    return evaluate(read.token_stats, (*layer, targets), options, temperature)
