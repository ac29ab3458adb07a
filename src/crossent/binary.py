"""The cross-entropy of yes-or-no predictions: two classes, several labels, or masks."""

import math
from typing import Any

from crossent.arguments import binary as read
from crossent.arguments.losses import checked_normalizer
from crossent.arguments.options import Reduction, split_option
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, evaluate_into, without_autograph


@without_autograph
def sigmoid_cross_entropy(
    logits: Any,
    targets: Any,
    *,
    base: float = math.e,
    weights: Any = None,
    positive_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    focal_gamma: float = 0.0,
    focal_alpha: float | None = None,
    reduction: Reduction = "mean",
    normalizer: Any = None,
) -> Array:
    """The binary cross-entropy `-t log sigmoid(z) - (1 - t) log sigmoid(-z)` of each logit z.

    Each logit answers a yes-or-no question of its own. Where exactly one of several classes is
    right, use `softmax_cross_entropy`.

    Args:
        logits: Log-odds of any shape, and not probabilities.
        targets: Booleans, integers or shares from 0 to 1, shaped like `logits`.
        base: The base of the logarithm: 2 gives bits.
        weights: Broadcast to the logits. An element of weight 0 is not looked at.
        positive_weight: A number, or an array that broadcasts to the logits. It multiplies the
            term of `t` alone, and leaves a mean's denominator as it is.
        ignore_index: A target whose elements are not looked at, or None.
        label_smoothing: The share of each target that is moved to one half.
        focal_gamma: Multiplies by `(1 - p_t)**focal_gamma`, with `p_t = t p + (1 - t)(1 - p)`.
        focal_alpha: Multiplies by `focal_alpha * t + (1 - focal_alpha) * (1 - t)`.
        reduction: "mean" divides the sum by the total weight of the counted elements; "sum" or
            "none".
        normalizer: Replaces that denominator, such as by the number of positives in detection.

    Returns:
        The loss, which has the logits' shape if `reduction` is "none". That of 16-bit logits is
        float32.

    Raises:
        ValueError: If a target is outside 0 to 1, or a shape does not fit. On a GPU or while
            tracing, such a target gives NaN.

    >>> print(f"{sigmoid_cross_entropy([2.0, -1.0, 0.5], [1, 0, 0]):.6f}")
    0.471422
    """
    values, number = _arrays(logits, targets, weights, positive_weight, normalizer)
    options = read.BinaryOptions(
        reduction, base, ignore_index, label_smoothing, focal_gamma, focal_alpha, number
    )
    return evaluate(read.loss, values, (options,))


@without_autograph
def sigmoid_cross_entropy_and_grad(
    logits: Any,
    targets: Any,
    *,
    base: float = math.e,
    weights: Any = None,
    positive_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    focal_gamma: float = 0.0,
    focal_alpha: float | None = None,
    reduction: Reduction = "mean",
    normalizer: Any = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """`sigmoid_cross_entropy` and the gradient of its sum by the logits, without autograd.

    Args:
        logits, targets, base, weights, positive_weight, ignore_index, label_smoothing, focal_gamma,
            focal_alpha, reduction, normalizer: As for `sigmoid_cross_entropy`.
        out: An array like `logits` that takes the gradient. It may be `logits`.

    Returns:
        The loss, and the gradient in the logits' shape and type.

    Raises:
        ValueError: As `sigmoid_cross_entropy` does, before anything is written.

    >>> loss, gradient = sigmoid_cross_entropy_and_grad([0.0, 0.0], [True, False])
    >>> gradient
    array([-0.25,  0.25])
    """
    values, number = _arrays(logits, targets, weights, positive_weight, normalizer)
    options = read.BinaryOptions(
        reduction, base, ignore_index, label_smoothing, focal_gamma, focal_alpha, number
    )
    both: tuple[Array, Array] = evaluate_into(out, read.loss_and_gradient, values, (options,), None)
    return both


def _arrays(
    logits: Any, targets: Any, weights: Any, positive_weight: Any, normalizer: Any
) -> tuple[tuple[Any, ...], float | None]:
    """A call's arrays, and the positive weight if it is a number."""
    positive_weight, number = split_option(positive_weight)
    others = targets, weights, positive_weight
    if hasattr(type(logits), "columns"):  # A Series has an element for each row, and no classes.
        others = tuple(by_label(other, logits, -1) for other in others)
    return (logits, *others, checked_normalizer(normalizer)), number
