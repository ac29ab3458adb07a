"""Softmax, entropy and cross-entropy of logits, the raw scores that a model gives to classes.

A row is one set of logits, with a value for each class. `softmax` describes the options that all
these functions share.
"""

from __future__ import annotations

import math
from typing import Any

from crossent.arguments import logits as read
from crossent.arguments.axes import Axis
from crossent.arguments.losses import LossOptions, checked_normalizer
from crossent.arguments.options import Reduction, Transform
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, evaluate_into, without_autograph
from crossent.results import TokenStats


@without_autograph
def softmax(
    logits: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Turn logits into probabilities: `exp(z) / sum(exp(z))`.

    With the options, each logit x first becomes
    `z = softcap * tanh(logit_scale * x / softcap) / temperature`. Each of the three is a number
    from 1e-18 to 1e18, or None to leave its step out.

    Args:
        logits: Scores of any size. A logit of -inf masks its class, which gets probability 0.
        axis: The axis of the classes. A tuple joins several axes, and None joins all. The default
            is the last, where SciPy's is all.
        logit_scale: Multiplies the logits.
        softcap: Keeps the scaled logits smoothly between `-softcap` and `softcap`.
        temperature: Divides the logits last, so that above 1 it evens the probabilities out. It
            may also be an array, of one value or of one for each row, and can then be learned.
        out: A NumPy array or PyTorch tensor of the result's shape and type, to write it to. It may
            be `logits`. Autograd does not follow it.

    Returns:
        Probabilities in the shape and float type of `logits`. A row that holds NaN or +inf, or
        only -inf, is NaN.

    Raises:
        ValueError: There are no classes on `axis`, an option is out of range, or `out` does not
            fit.

    Example:
        >>> softmax([3.0, 1.0, -3.0]).round(6)
        array([0.878878, 0.118943, 0.002179])
        >>> softmax([3.0, 1.0, -math.inf], temperature=2).round(6)
        array([0.731059, 0.268941, 0.      ])
    """
    return evaluate_into(
        out, read.softmax, (logits,), (axis, Transform(logit_scale, softcap)), temperature
    )


@without_autograph
def log_softmax(
    logits: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Turn logits into log-probabilities: `z - logsumexp(z)`.

    Unlike `log(softmax(z))`, it keeps its digits for probabilities near 0 and near 1.

    Args:
        logits, axis, logit_scale, softcap, temperature, out: As in `softmax`.
        base: The base of the logarithm. The softmax itself always uses e.

    Returns:
        Log-probabilities in the shape and float type of `logits`. A masked class has -inf.

    Raises:
        ValueError: As in `softmax`.

    Example:
        >>> print(f"{log_softmax([50.0, 0.0])[0]:.5e}")
        -1.92875e-22
    """
    options = axis, base, Transform(logit_scale, softcap)
    return evaluate_into(out, read.log_softmax, (logits,), options, temperature)


@without_autograph
def logsumexp(
    logits: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> ArrayT:
    """The logarithm of the softmax's denominator, `log(sum(exp(z)))`, without overflow.

    Args:
        logits, axis, logit_scale, softcap, temperature: As in `softmax`.
        keepdims: Keep the class axes in the result, with size 1.
        base: The base of the logarithm. The exponentials always use e.

    Returns:
        One value for each row: the shape of `logits` without `axis`. A row with no classes, or
        with only masked ones, gives -inf.

    Raises:
        ValueError: `axis` or another option is out of range.

    Example:
        >>> print(f"{logsumexp([1000.0, 1000.0]):.6f}")
        1000.693147
    """
    options = axis, keepdims, base, Transform(logit_scale, softcap)
    return evaluate(read.logsumexp, (logits,), options, temperature)


@without_autograph
def softmax_entropy(
    logits: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> ArrayT:
    """The entropy of each row's softmax, `entropy(softmax(z))`, with no probabilities stored.

    Args:
        logits: Raw scores or log-probabilities. Probabilities would give a wrong answer and no
            error; for those, use `entropy`.
        axis, logit_scale, softcap, temperature: As in `softmax`.
        keepdims: Keep the class axes in the result, with size 1.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.

    Returns:
        One entropy for each row: the shape of `logits` without `axis`.

    Raises:
        ValueError: There are no classes on `axis`, or an option is out of range.

    Example:
        >>> print(softmax_entropy([7.0, 7.0, -math.inf], base=2))
        1.0
    """
    options = axis, keepdims, base, Transform(logit_scale, softcap)
    return evaluate(read.softmax_entropy, (logits,), options, temperature)


@without_autograph
def token_stats(
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    ignore_index: int | None = -100,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> TokenStats[ArrayT]:
    """Each row's log-probability of its label, entropy, logsumexp and argmax, in one pass.

    These are what reinforcement learning and a training log need of each token.

    Args:
        logits, axis, base, ignore_index, shift: As in `softmax_cross_entropy`.
        targets: Class indices, shaped like `logits` without `axis`.
        keepdims: Keep the class axes in the results, with size 1.
        logit_scale, softcap, temperature: As in `softmax`.

    Returns:
        A `TokenStats`, whose parts have one value for each row. All but `argmax` are
        differentiable. An ignored row has zeros, so leave it out of a mean yourself.

    Raises:
        ValueError: A label is out of range, as in `softmax_cross_entropy`, or a shape or option is
            wrong.

    Example:
        >>> stats = token_stats([[0.0, 0.0], [0.0, 9.0]], [1, -100], base=2)
        >>> stats.log_prob, stats.entropy
        (array([-1.,  0.]), array([1., 0.]))
    """
    options = axis, keepdims, base, ignore_index, shift, Transform(logit_scale, softcap)
    return evaluate(read.token_stats, (logits, targets), options, temperature)


@without_autograph
def softmax_cross_entropy(
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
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
) -> ArrayT:
    """The loss of a classifier or language model: `-log softmax(z)[target]`, averaged over rows.

    For a target that is a distribution, a row's loss is `-sum(target * log softmax(z))`. Where each
    class is a yes-or-no question of its own, use `sigmoid_cross_entropy`.

    Args:
        logits: The model's raw scores, with no softmax applied: probabilities would give a wrong
            loss and no error. A logit of -inf masks its class.
        targets: Integer class indices, shaped like `logits` without `axis`. Or distributions, such
            as one-hot rows, shaped like `logits`.
        axis: The axis of the classes. The default is the last, where PyTorch's is 1. A tuple joins
            several axes, and None joins all.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.
        weights: One factor for each row. A row of weight 0 is left out, whatever it holds.
        class_weights: One factor for each class. This, and not `weights`, is PyTorch's `weight`.
        ignore_index: A label whose rows are left out, such as padding. None leaves out no label.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the
            classes that are not masked.
        z_loss: Adds `z_loss * logsumexp(z)**2` to each row, which keeps logits from drifting.
        focal_gamma: Multiplies a row's loss by `(1 - p)**focal_gamma`, where p is the probability
            of its label, so that easy rows count less. It needs class indices.
        reduction: "none" gives each row's loss, and "sum" their sum. "mean" divides that sum by the
            total weight of the rows that count, which without any weights is their number.
        normalizer: A number that replaces the mean's denominator. With gradient accumulation, pass
            the number of tokens in all the batches of a step.
        shift: Make position t predict target t + 1, as a causal language model does, and leave the
            last position out. Weights move with their targets.
        logit_scale, softcap, temperature: As in `softmax`.

    Returns:
        A scalar, or for `reduction="none"` one value for each row. A mean of no rows is 0. The loss
        of 16-bit logits is float32.

    Raises:
        ValueError: A shape or option is wrong, a label is out of range, or a mean's weights cancel
            to 0. On a GPU or in traced code, the last two give NaN instead.

    Example:
        >>> logits = [[3.0, 1.0, -3.0], [0.0, 0.0, 0.0]]
        >>> softmax_cross_entropy(logits, [0, 2], reduction="none").round(6)
        array([0.129109, 1.098612])
        >>> print(f"{softmax_cross_entropy(logits, [0, -100]):.6f}")
        0.129109
    """
    if hasattr(type(logits), "iloc"):  # The logits are a pandas object.
        targets, class_weights = _by_label(logits, targets, class_weights, axis)
    values = logits, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    return evaluate(read.loss, values, (axis, Transform(logit_scale, softcap), loss), temperature)


@without_autograph
def softmax_cross_entropy_and_grad(
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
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
    out: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]:
    """`softmax_cross_entropy` and its gradient by the logits, in one pass and without autograd.

    Use it with NumPy, or in a backward pass of your own. Under autograd, call
    `softmax_cross_entropy`, since nothing can be differentiated through this function.

    Args:
        logits, targets, axis, base, weights, class_weights, ignore_index, label_smoothing, z_loss,
            focal_gamma, reduction, normalizer, shift: As in `softmax_cross_entropy`.
        logit_scale, softcap, temperature: As in `softmax`.
        out: A NumPy array or PyTorch tensor like `logits`, to write the gradient to. It may be
            `logits`.

    Returns:
        The loss, and its gradient in the shape and float type of `logits`. For `reduction="none"`
        that is the gradient of the losses' sum.

    Raises:
        ValueError: As in `softmax_cross_entropy`, or `out` does not fit. Nothing has been written.

    Example:
        >>> loss, gradient = softmax_cross_entropy_and_grad([[0.0, 0.0]], [1])
        >>> gradient
        array([[ 0.5, -0.5]])
    """
    if hasattr(type(logits), "iloc"):  # The logits are a pandas object.
        targets, class_weights = _by_label(logits, targets, class_weights, axis)
    values = logits, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = axis, Transform(logit_scale, softcap), loss
    return evaluate_into(out, read.loss_and_gradient, values, options, temperature)


def _by_label(logits: Any, targets: Any, class_weights: Any, axis: Axis) -> tuple[Any, Any]:
    """Put pandas targets and class weights in the order of the classes of pandas logits."""
    # Targets with fewer axes than the logits are class indices, and have no classes to reorder.
    if getattr(targets, "ndim", None) == logits.ndim:
        targets = by_label(targets, logits, axis)
    return targets, by_label(class_weights, logits, axis)
