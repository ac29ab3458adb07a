"""The cross-entropy of yes-or-no predictions: two classes, several labels, or masks."""

from __future__ import annotations

import math
from typing import Any

from crossent.arguments import binary as read
from crossent.arguments.losses import checked_normalizer
from crossent.arguments.options import Reduction, split_option
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, evaluate_into, without_autograph


@without_autograph
def sigmoid_cross_entropy(
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    base: float = math.e,
    weights: ArrayLike[ArrayT] | None = None,
    positive_weight: ArrayLike[ArrayT] | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    focal_gamma: float = 0.0,
    focal_alpha: float | None = None,
    reduction: Reduction = "mean",
    normalizer: ArrayLike[ArrayT] | None = None,
) -> ArrayT:
    """The binary cross-entropy `-t log sigmoid(z) - (1 - t) log sigmoid(-z)` of each logit z.

    Each logit answers a yes-or-no question of its own, and t is the true answer. Where exactly one
    of several classes is right, use `softmax_cross_entropy`.

    Args:
        logits: Log-odds of any shape, with no sigmoid applied: probabilities would give a wrong
            loss and no error.
        targets: Booleans, integers or shares from 0 to 1, shaped like `logits`.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.
        weights: Factors that broadcast to the logits. An element of weight 0 is left out. Unlike
            PyTorch's `weight`, they also count in a mean's denominator.
        positive_weight: A number, or an array that broadcasts to the logits. It multiplies the
            term of `t` alone, and leaves a mean's denominator as it is.
        ignore_index: A target value whose elements are left out, or None.
        label_smoothing: The share of each target that is moved to one half.
        focal_gamma: Multiplies by `(1 - p_t)**focal_gamma`, so that easy elements count less. Here
            `p_t = t p + (1 - t)(1 - p)` and `p = sigmoid(z)`.
        focal_alpha: Multiplies by `focal_alpha * t + (1 - focal_alpha) * (1 - t)`.
        reduction: "none" gives each element's loss, and "sum" their sum. "mean" divides that sum by
            the total weight of the elements that count.
        normalizer: A number that replaces the mean's denominator, such as the number of positives
            in object detection.

    Returns:
        A scalar, or for `reduction="none"` an array shaped like `logits`. The loss of 16-bit logits
        is float32.

    Raises:
        ValueError: A shape or option is wrong, a target is outside 0 to 1, or a mean's weights
            cancel to 0. On a GPU or in traced code, the last two give NaN instead.

    Example:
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
    logits: ArrayLike[ArrayT],
    targets: ArrayLike[ArrayT],
    *,
    base: float = math.e,
    weights: ArrayLike[ArrayT] | None = None,
    positive_weight: ArrayLike[ArrayT] | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    focal_gamma: float = 0.0,
    focal_alpha: float | None = None,
    reduction: Reduction = "mean",
    normalizer: ArrayLike[ArrayT] | None = None,
    out: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]:
    """`sigmoid_cross_entropy` and its gradient by the logits, in one pass and without autograd.

    Args:
        logits, targets, base, weights, positive_weight, ignore_index, label_smoothing, focal_gamma,
            focal_alpha, reduction, normalizer: As in `sigmoid_cross_entropy`.
        out: A NumPy array or PyTorch tensor like `logits`, to write the gradient to. It may be
            `logits`.

    Returns:
        The loss, and its gradient in the shape and float type of `logits`. For `reduction="none"`
        that is the gradient of the losses' sum.

    Raises:
        ValueError: As in `sigmoid_cross_entropy`, or `out` does not fit. Nothing has been written.

    Example:
        >>> loss, gradient = sigmoid_cross_entropy_and_grad([0.0, 0.0], [True, False])
        >>> gradient
        array([-0.25,  0.25])
    """
    values, number = _arrays(logits, targets, weights, positive_weight, normalizer)
    options = read.BinaryOptions(
        reduction, base, ignore_index, label_smoothing, focal_gamma, focal_alpha, number
    )
    return evaluate_into(out, read.loss_and_gradient, values, (options,), None)


def _arrays(
    logits: Any, targets: Any, weights: Any, positive_weight: Any, normalizer: Any
) -> tuple[tuple[Any, ...], float | None]:
    """Split a call's inputs into its arrays, and the positive weight if that is a number."""
    positive_weight, number = split_option(positive_weight)
    others = targets, weights, positive_weight
    # Only a data frame has classes to match by label. A Series has an element for each row.
    if hasattr(type(logits), "columns"):
        others = tuple(by_label(other, logits, -1) for other in others)
    return (logits, *others, checked_normalizer(normalizer)), number
