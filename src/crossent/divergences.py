"""The KL and Jensen-Shannon divergences of two softmaxes, from logits or from hidden states.

The two sides share `temperature`, and take the rest of the logit transform with a prefix.
"""

import math
from typing import Any

from crossent.arguments import layers, logits
from crossent.arguments.axes import Axis
from crossent.arguments.divergences import Mixture
from crossent.arguments.options import Transform
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, without_autograph
from crossent.frameworks.shards import local_parts


@without_autograph
def softmax_kl_divergence(
    p_logits: Any,
    q_logits: Any,
    *,
    mask: Any = None,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: Any = None,
) -> Array:
    """KL(softmax(p_logits), softmax(q_logits)) of each row. In distillation p is the teacher.

    A row whose `mask` is False gives 0 and has no gradient, whatever it holds.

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
    p_logits: Any,
    q_logits: Any,
    *,
    beta: float = 0.5,
    mask: Any = None,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: Any = None,
) -> Array:
    """`beta * KL(p, m) + (1 - beta) * KL(q, m)` of each row, for `m = beta * p + (1 - beta) * q`.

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
    p_hidden: Any,
    p_weight: Any,
    q_hidden: Any,
    q_weight: Any,
    *,
    mask: Any = None,
    p_bias: Any = None,
    q_bias: Any = None,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> Array:
    """`softmax_kl_divergence` of two linear layers' logits. Their hidden sizes may differ.

    >>> linear_kl_divergence([[1.0]], [[0.0], [0.0]], [[1.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]])
    array([0.])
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
    p_hidden: Any,
    p_weight: Any,
    q_hidden: Any,
    q_weight: Any,
    *,
    beta: float = 0.5,
    mask: Any = None,
    p_bias: Any = None,
    q_bias: Any = None,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> Array:
    """`softmax_js_divergence` of two linear layers' logits. Their hidden sizes may differ.

    >>> linear_js_divergence([[1.0]], [[0.0], [0.0]], [[1.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]])
    array([0.])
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
