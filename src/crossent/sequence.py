"""The sequence loss of TensorFlow 1.15 and TensorFlow Addons."""

import math
from collections.abc import Callable
from typing import Any

from crossent.arguments import sequences as read
from crossent.arguments.options import Transform
from crossent.formulas.operands import Array
from crossent.frameworks.dispatch import evaluate, evaluate_into, without_autograph


@without_autograph
def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any = None,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Array] | None = None,
    name: str | None = None,
    *,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
) -> Array:
    """The weighted cross-entropy of a batch of sequences.

    Args:
        logits: `[batch, time, classes]`.
        targets: Class indices `[batch, time]`, or distributions shaped like `logits`.
        weights: `[batch, time]`; all 1 if None. A position of weight 0 is not looked at.
        average_across_timesteps: Sum over time and divide by the sum of the weights.
        average_across_batch: Likewise over the batch.
        sum_over_timesteps: Sum over time and divide by the count of weights that are not 0.
            Despite its name this is a mean. It needs both `average_*` flags off.
        sum_over_batch: Likewise over the batch.
        softmax_loss_function: Replaces the cross-entropy. It is called with the keywords
            `labels` and `logits`, batch and time flattened, and returns one loss a row.
        name: Accepted, so that calls written for TensorFlow run. It has no effect.

    >>> logits = [[[0.0, 0.0], [9.0, 0.0]]]
    >>> print(sequence_loss(logits, [[1, -1]], [[1, 0]], base=2))
    1.0
    """
    averaging = read.averaging_of(
        average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch
    )
    options = averaging, base, Transform(logit_scale, softcap)
    if softmax_loss_function is None:
        return evaluate(read.loss, (logits, targets, weights), options, temperature)
    labels, rows = evaluate(read.flat_rows, (logits, targets, weights), (*options, temperature))
    losses = softmax_loss_function(labels=labels, logits=rows)
    return evaluate(read.given_losses, (logits, losses, weights), options)


@without_autograph
def sequence_loss_and_grad(
    logits: Any,
    targets: Any,
    weights: Any = None,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Array] | None = None,
    name: str | None = None,
    *,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """`sequence_loss` and the gradient of its sum by the logits, without autograd.

    The gradient goes to `out`, which may be `logits`.

    >>> sequence_loss_and_grad([[[0.0, 0.0], [9.0, 0.0]]], [[1, -1]], [[1, 0]])[1]
    array([[[ 0.5, -0.5],
            [ 0. ,  0. ]]])
    """
    if softmax_loss_function is not None:
        raise NotImplementedError(
            "the gradient of a softmax_loss_function is not known; "
            "use sequence_loss with your framework's autograd"
        )
    averaging = read.averaging_of(
        average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch
    )
    options = averaging, base, Transform(logit_scale, softcap)
    values = logits, targets, weights
    both: tuple[Array, Array] = evaluate_into(
        out, read.loss_and_gradient, values, options, temperature
    )
    return both
