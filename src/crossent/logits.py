"""Softmax, entropy and cross-entropy of logits.

All take `logit_scale`, `softcap` and `temperature`, which turn each logit x into
`softcap * tanh(logit_scale * x / softcap) / temperature`. A logit of -inf masks its class.
"""

import math
from typing import Any

from crossent.arguments import logits as read
from crossent.arguments.axes import Axis
from crossent.arguments.losses import LossOptions, checked_normalizer
from crossent.arguments.options import Reduction, Transform
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, evaluate_into, without_autograph
from crossent.results import TokenStats


@without_autograph
def softmax(
    logits: Any,
    *,
    axis: Axis = -1,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    out: Array = None,
) -> Array:
    """Probabilities: `exp(z) / sum(exp(z))`. `out` may be `logits`.

    >>> softmax([3.0, 1.0, -3.0]).round(6)
    array([0.878878, 0.118943, 0.002179])
    """
    return evaluate_into(
        out, read.softmax, (logits,), (axis, Transform(logit_scale, softcap)), temperature
    )


@without_autograph
def log_softmax(
    logits: Any,
    *,
    axis: Axis = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    out: Array = None,
) -> Array:
    """Log-probabilities: `z - logsumexp(z)`, exact near 0 too. `out` may be `logits`.

    >>> print(f"{log_softmax([50.0, 0.0])[0]:.5e}")
    -1.92875e-22
    """
    options = axis, base, Transform(logit_scale, softcap)
    return evaluate_into(out, read.log_softmax, (logits,), options, temperature)


@without_autograph
def logsumexp(
    logits: Any,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
) -> Array:
    """`log(sum(exp(z)))` of each row.

    >>> print(f"{logsumexp([1000.0, 1000.0]):.6f}")
    1000.693147
    """
    options = axis, keepdims, base, Transform(logit_scale, softcap)
    return evaluate(read.logsumexp, (logits,), options, temperature)


@without_autograph
def softmax_entropy(
    logits: Any,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
) -> Array:
    """The entropy of each row's softmax, with no probabilities stored.

    >>> print(softmax_entropy([7.0, 7.0, -math.inf], base=2))
    1.0
    """
    options = axis, keepdims, base, Transform(logit_scale, softcap)
    return evaluate(read.softmax_entropy, (logits,), options, temperature)


@without_autograph
def token_stats(
    logits: Any,
    targets: Any,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    ignore_index: int | None = -100,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
) -> TokenStats:
    """Each row's log-probability of its label, entropy, logsumexp and argmax, in one pass.

    Ignored rows give zeros. For `ignore_index` and `shift`, see `softmax_cross_entropy`.

    >>> stats = token_stats([[0.0, 0.0], [0.0, 9.0]], [1, -100], base=2)
    >>> stats.log_prob, stats.entropy
    (array([-1.,  0.]), array([1., 0.]))
    """
    options = axis, keepdims, base, ignore_index, shift, Transform(logit_scale, softcap)
    stats: TokenStats = evaluate(read.token_stats, (logits, targets), options, temperature)
    return stats


@without_autograph
def softmax_cross_entropy(
    logits: Any,
    targets: Any,
    *,
    axis: Axis = -1,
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
) -> Array:
    """The cross-entropy loss: `-log softmax(z)[target]`, or `-sum(target * log softmax(z))`.

    Args:
        targets: Class indices, shaped like `logits` without `axis`; or distributions, shaped
            like `logits`.
        weights: One for each row. A row of weight 0 is not looked at.
        class_weights: One for each class, on that class's term.
        ignore_index: A label whose rows are not looked at, or None.
        label_smoothing: The share of the target that is spread over the unmasked classes.
        z_loss: Adds `z_loss * logsumexp(z)**2` to each row.
        focal_gamma: Multiplies a row by `(1 - p)**focal_gamma`, p being its label's probability.
        reduction: "mean" divides the sum by the total weight of the counted rows.
        normalizer: Replaces that denominator, as for gradient accumulation.
        shift: Position t predicts target t + 1, and the last position is ignored.

    >>> print(f"{softmax_cross_entropy([[3.0, 1.0, -3.0]], [0], base=2):.6f}")
    0.186265
    """
    if hasattr(type(logits), "iloc"):
        targets, class_weights = _by_label(logits, targets, class_weights, axis)
    values = logits, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    return evaluate(read.loss, values, (axis, Transform(logit_scale, softcap), loss), temperature)


@without_autograph
def softmax_cross_entropy_and_grad(
    logits: Any,
    targets: Any,
    *,
    axis: Axis = -1,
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
    out: Array = None,
) -> tuple[Array, Array]:
    """`softmax_cross_entropy` and the gradient of its sum by the logits, without autograd.

    Each row is read from memory once. The gradient goes to `out`, which may be `logits`.

    >>> loss, gradient = softmax_cross_entropy_and_grad([[0.0, 0.0]], [1])
    >>> gradient
    array([[ 0.5, -0.5]])
    """
    if hasattr(type(logits), "iloc"):
        targets, class_weights = _by_label(logits, targets, class_weights, axis)
    values = logits, targets, weights, class_weights, checked_normalizer(normalizer)
    loss = LossOptions(base, ignore_index, label_smoothing, z_loss, focal_gamma, reduction, shift)
    options = axis, Transform(logit_scale, softcap), loss
    both: tuple[Array, Array] = evaluate_into(
        out, read.loss_and_gradient, values, options, temperature
    )
    return both


def _by_label(logits: Any, targets: Any, class_weights: Any, axis: Axis) -> tuple[Any, Any]:
    """For pandas logits. Targets with fewer axes are class indices, which have no classes."""
    if getattr(targets, "ndim", None) == logits.ndim:
        targets = by_label(targets, logits, axis)
    return targets, by_label(class_weights, logits, axis)
