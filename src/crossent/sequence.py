"""The sequence loss of TensorFlow 1.15 and TensorFlow Addons."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from crossent.arguments import sequences as read
from crossent.arguments.options import Transform
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.dispatch import evaluate, evaluate_into, without_autograph


@without_autograph
def sequence_loss(
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    weights: ArrayLike[ArrayT] | None = None,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Any] | None = None,
    name: str | None = None,
    *,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> ArrayT:
    """The weighted cross-entropy of a batch of sequences, as `tfa.seq2seq.sequence_loss` gave it.

    By default it is `sum(weights * losses) / sum(weights)`, where `losses` holds each position's
    cross-entropy. The four flags choose the axes and the denominator. New code may prefer
    `softmax_cross_entropy`, which also takes sequences and has more options.

    Args:
        logits: Raw scores, `[batch, time, classes]`, with no softmax applied.
        targets: Class indices, `[batch, time]`, or distributions shaped like `logits`.
        weights: One factor for each position, `[batch, time]`; all 1 if None. There is no
            `ignore_index`, so give padding weight 0, and it is left out whatever it holds.
        average_across_timesteps: Sum over time, and divide by the sum of the weights.
        average_across_batch: The same over the batch.
        sum_over_timesteps: Sum over time, and divide by the number of weights that are not 0.
            Despite its name this is a mean. It needs both `average_*` flags to be False.
        sum_over_batch: The same over the batch.
        softmax_loss_function: Replaces the cross-entropy. It is called with the keywords `labels`
            and `logits`, with batch and time joined into one axis, and returns a loss in nats for
            each row.
        name: Has no effect. It is accepted so that calls written for TensorFlow run.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.
        logit_scale, softcap, temperature: As in `softmax`. With a `softmax_loss_function`, the
            temperature must be a number.

    Returns:
        The loss, with the axes that no flag names: a scalar, `[batch]`, `[time]` or
        `[batch, time]`. It is 0 where its denominator is 0.

    Raises:
        ValueError: The flags cannot be combined, a shape is wrong, or a label is out of range. On
            a GPU or in traced code, such a label gives NaN instead.

    Example:
        >>> logits = [[[0.0, 0.0], [9.0, 0.0]]]
        >>> print(sequence_loss(logits, targets=[[1, -1]], weights=[[1, 0]], base=2))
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
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    weights: ArrayLike[ArrayT] | None = None,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Any] | None = None,
    name: str | None = None,
    *,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    out: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]:
    """`sequence_loss` and its gradient by the logits, in one pass and without autograd.

    Args:
        logits, targets, weights, average_across_timesteps, average_across_batch,
            sum_over_timesteps, sum_over_batch, name, base: As in `sequence_loss`.
        softmax_loss_function: Must be None, as the gradient of such a function is not known.
        logit_scale, softcap, temperature: As in `softmax`.
        out: A NumPy array or PyTorch tensor like `logits`, to write the gradient to. It may be
            `logits`.

    Returns:
        The loss, and the gradient of its sum in the shape and float type of `logits`.

    Raises:
        ValueError: As in `sequence_loss`, or `out` does not fit.
        NotImplementedError: A `softmax_loss_function` is given.

    Example:
        >>> logits = [[[0.0, 0.0], [9.0, 0.0]]]
        >>> loss, gradient = sequence_loss_and_grad(logits, [[1, -1]], [[1, 0]])
        >>> gradient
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
    return evaluate_into(out, read.loss_and_gradient, values, options, temperature)
