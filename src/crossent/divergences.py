"""The KL and Jensen-Shannon divergences of two softmaxes, from logits or from hidden states."""

from __future__ import annotations

import math
from typing import Any

from crossent.arguments import layers, logits
from crossent.arguments.axes import Axis
from crossent.arguments.divergences import Mixture
from crossent.arguments.options import Transform
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, without_autograph
from crossent.frameworks.shards import local_parts


@without_autograph
def softmax_kl_divergence(
    p_logits: ArrayLike[ArrayT],
    q_logits: ArrayLike[ArrayT],
    *,
    mask: ArrayLike[ArrayT] | None = None,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> ArrayT:
    """The KL divergence `sum(p log(p / q))` of each row, where p and q are the two softmaxes.

    It is not symmetric. In distillation p is the teacher and q the student, which is the other way
    round from the arguments of PyTorch's `kl_div`. Both sides are differentiable, so detach a
    teacher that should not learn.

    Args:
        p_logits: Raw scores or log-probabilities of the reference. For probabilities, use
            `kl_divergence`.
        q_logits: Those of the approximation, in the same shape.
        mask: One boolean for each row. A False row gives 0 and has no gradient, whatever it holds.
        axis: As in `softmax`.
        keepdims: Keep the class axes in the result, with size 1.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.
        p_logit_scale, q_logit_scale, p_softcap, q_softcap: Each side's own `logit_scale` and
            `softcap`, as in `softmax`.
        temperature: As in `softmax`, for both sides. The result is not multiplied by its square,
            as a distillation loss often is.

    Returns:
        One divergence for each row, with no mean taken.

    Raises:
        ValueError: The shapes differ, `mask` is not boolean, or an option is out of range.

    Example:
        >>> print(f"{softmax_kl_divergence([0.0, 0.0], [0.0, math.log(3)], base=2):.6f}")
        0.207519
    """
    transforms = Transform(p_logit_scale, p_softcap), Transform(q_logit_scale, q_softcap)
    return evaluate(
        logits.divergence,
        (p_logits, by_label(q_logits, p_logits, axis), mask),
        (axis, keepdims, base, None, *transforms),
        temperature,
    )


@without_autograph
def softmax_js_divergence(
    p_logits: ArrayLike[ArrayT],
    q_logits: ArrayLike[ArrayT],
    *,
    beta: float = 0.5,
    mask: ArrayLike[ArrayT] | None = None,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> ArrayT:
    """The Jensen-Shannon divergence of each row's two softmaxes, p and q.

    It is `beta * KL(p, m) + (1 - beta) * KL(q, m)`, for `m = beta * p + (1 - beta) * q`. Unlike the
    KL divergence it is always finite.

    Args:
        p_logits, q_logits: Raw scores or log-probabilities, in the same shape. For probabilities,
            use `js_divergence`.
        beta: The share of p in the mixture, strictly between 0 and 1. Where TRL has a `beta` of 0
            or 1, use `softmax_kl_divergence`.
        mask, axis, keepdims, base, p_logit_scale, q_logit_scale, p_softcap, q_softcap,
            temperature: As in `softmax_kl_divergence`.

    Returns:
        One divergence for each row, with no mean taken.

    Raises:
        ValueError: As in `softmax_kl_divergence`, or `beta` is out of range.

    Example:
        >>> print(softmax_js_divergence([0.0, -math.inf], [-math.inf, 0.0], base=2))
        1.0
    """
    transforms = Transform(p_logit_scale, p_softcap), Transform(q_logit_scale, q_softcap)
    return evaluate(
        logits.divergence,
        (p_logits, by_label(q_logits, p_logits, axis), mask),
        (axis, keepdims, base, Mixture(beta), *transforms),
        temperature,
    )


@without_autograph
def linear_kl_divergence(
    p_hidden: ArrayLike[ArrayT],
    p_weight: ArrayLike[ArrayT],
    q_hidden: ArrayLike[ArrayT],
    q_weight: ArrayLike[ArrayT],
    *,
    mask: ArrayLike[ArrayT] | None = None,
    p_bias: ArrayLike[ArrayT] | None = None,
    q_bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> ArrayT:
    """`softmax_kl_divergence` of two output layers' logits, without storing either.

    Each side's logits are `hidden @ weight.T + bias`. In distillation p is the teacher. The two
    need the same rows and classes, but their hidden sizes may differ.

    Args:
        p_hidden, q_hidden: The inputs of the two layers, each `[..., hidden]`.
        p_weight, q_weight: Their matrices, each `[classes, hidden]`.
        p_bias, q_bias: Their biases, each `[classes]`.
        mask, base, p_logit_scale, q_logit_scale, p_softcap, q_softcap, temperature: As in
            `softmax_kl_divergence`. Masking the padding also saves its matrix products.
        workspace, group: As in `linear_cross_entropy`.

    Returns:
        One divergence for each row, with no mean taken.

    Raises:
        ValueError: The shapes do not fit, `mask` is not boolean, or an option is out of range.
        NotImplementedError: As in `linear_cross_entropy`.

    Example:
        >>> teacher = [[1.0]], [[0.0], [0.0]]
        >>> student = [[0.0, math.log(3)]], [[1.0, 0.0], [0.0, 1.0]]
        >>> linear_kl_divergence(*teacher, *student, base=2).round(6)
        array([0.207519])
    """
    parts, shard = local_parts(
        (p_hidden, p_weight, p_bias, q_hidden, q_weight, q_bias), group, (mask, temperature)
    )
    transforms = Transform(p_logit_scale, p_softcap), Transform(q_logit_scale, q_softcap)
    return evaluate(
        layers.divergence, (*parts, mask), (workspace, shard, base, None, *transforms), temperature
    )


@without_autograph
def linear_js_divergence(
    p_hidden: ArrayLike[ArrayT],
    p_weight: ArrayLike[ArrayT],
    q_hidden: ArrayLike[ArrayT],
    q_weight: ArrayLike[ArrayT],
    *,
    beta: float = 0.5,
    mask: ArrayLike[ArrayT] | None = None,
    p_bias: ArrayLike[ArrayT] | None = None,
    q_bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> ArrayT:
    """`softmax_js_divergence` of two output layers' logits, without storing either.

    Args:
        p_hidden, p_weight, q_hidden, q_weight, mask, p_bias, q_bias, base, p_logit_scale,
            q_logit_scale, p_softcap, q_softcap, temperature, workspace, group: As in
            `linear_kl_divergence`.
        beta: The share of p in the mixture, strictly between 0 and 1.

    Returns:
        One divergence for each row, with no mean taken.

    Raises:
        ValueError: As in `linear_kl_divergence`, or `beta` is out of range.
        NotImplementedError: As in `linear_cross_entropy`.

    Example:
        >>> teacher = [[1.0]], [[0.0], [0.0]]
        >>> student = [[0.0, math.log(3)]], [[1.0, 0.0], [0.0, 1.0]]
        >>> linear_js_divergence(*teacher, *student, base=2).round(6)
        array([0.048795])
    """
    parts, shard = local_parts(
        (p_hidden, p_weight, p_bias, q_hidden, q_weight, q_bias), group, (mask, temperature)
    )
    transforms = Transform(p_logit_scale, p_softcap), Transform(q_logit_scale, q_softcap)
    return evaluate(
        layers.divergence,
        (*parts, mask),
        (workspace, shard, base, Mixture(beta), *transforms),
        temperature,
    )
