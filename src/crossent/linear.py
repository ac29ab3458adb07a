"""A linear layer and its loss in one step, which never holds all the logits.

The logits are `hidden @ weight.T + bias`, with `weight` shaped `[classes, hidden]`. They exist a
tile at a time, in `workspace` bytes. With `group`, a `torch.distributed` process group, `weight`
and `bias` are this rank's classes, in rank order, and all else is the same on every rank.
"""

import math
import operator
from collections.abc import Collection
from typing import Any

from crossent.core.checks import check_shape, real
from crossent.core.framework import Framework
from crossent.core.objective import EACH_ROW, cross_entropy_objective, kernel_upstream
from crossent.core.options import Reduction, transform_inputs, unit_of
from crossent.core.results import TOKEN_MEASURES, LinearGradients, TokenStats, in_unit
from crossent.core.targets import add_targets
from crossent.core.tile import Array, Named
from crossent.core.tiling import LinearSettings
from crossent.frameworks import adopt, without_autograph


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
    reduction: Reduction = "mean",
    normalizer: Any = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> Array:
    """`softmax_cross_entropy(hidden @ weight.T + bias, targets)`, for class indices.

    Rows that are ignored or have weight 0 cost no matrix product, except in JAX.

    >>> print(linear_cross_entropy([[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]], [0], base=2))
    1.0
    """
    framework, hidden = adopt(hidden, weight)
    inputs = _read_layer(framework, hidden, weight, bias) | transform_inputs(
        logit_scale, softcap, temperature
    )
    settings = _settings(framework, inputs, workspace, group, targets, weights)
    classes = settings.shard.all_classes
    weights = add_targets(
        framework, inputs, hidden, classes, targets, weights, ignore_index, shift, of="hidden"
    )
    objective = cross_entropy_objective(
        framework,
        inputs,
        classes,
        weights,
        class_weights,
        label_smoothing,
        z_loss,
        reduction,
        normalizer,
        unit_of(base),
    )
    if objective.axis is EACH_ROW:
        return objective.loss(framework.measure_linear(inputs, tuple(objective.terms), settings))
    upstream = kernel_upstream(framework, objective.upstream(), inputs)
    return framework.linear_loss(inputs, upstream, settings, objective.loss)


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
    reduction: Reduction = "mean",
    normalizer: Any = None,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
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
    framework, hidden = adopt(hidden, weight)
    inputs = _read_layer(framework, hidden, weight, bias) | transform_inputs(
        logit_scale, softcap, temperature
    )
    settings = _settings(framework, inputs, workspace, group, targets, weights)
    classes = settings.shard.all_classes
    weights = add_targets(
        framework, inputs, hidden, classes, targets, weights, ignore_index, shift, of="hidden"
    )
    objective = cross_entropy_objective(
        framework,
        inputs,
        classes,
        weights,
        class_weights,
        label_smoothing,
        z_loss,
        reduction,
        normalizer,
        unit_of(base),
    )
    inputs |= kernel_upstream(framework, objective.upstream(), inputs)
    wanted = tuple(name for name in LinearGradients._fields if name in wrt and name in inputs)
    results = framework.run_linear(inputs, tuple(objective.terms), wanted, settings)
    gradients = [
        framework.placed_like(results[f"{name}_gradient"], given) if name in wanted else None
        for name, given in zip(LinearGradients._fields, (hidden, weight, bias), strict=True)
    ]
    return framework.detach(objective.loss(results)), LinearGradients(*gradients)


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
    temperature: float | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> TokenStats:
    """`token_stats(hidden @ weight.T + bias, targets)`: log-probabilities and entropy for RL.

    >>> linear_token_stats([[1.0, 2.0]], [[2.0, 0.0], [0.0, 1.0]], [0], base=2).log_prob
    array([-1.])
    """
    framework, hidden = adopt(hidden, weight)
    inputs = _read_layer(framework, hidden, weight, bias) | transform_inputs(
        logit_scale, softcap, temperature
    )
    settings = _settings(framework, inputs, workspace, group, targets)
    unit, classes = unit_of(base), settings.shard.all_classes
    add_targets(framework, inputs, hidden, classes, targets, None, ignore_index, shift, of="hidden")
    return TokenStats.of(
        framework, framework.measure_linear(inputs, TOKEN_MEASURES, settings), unit
    )


@without_autograph
def linear_kl_divergence(
    p_hidden: Any,
    p_weight: Any,
    q_hidden: Any,
    q_weight: Any,
    *,
    p_bias: Any = None,
    q_bias: Any = None,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: float | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> Array:
    """`softmax_kl_divergence` of two linear layers' logits. Their hidden sizes may differ.

    >>> linear_kl_divergence([[1.0]], [[0.0], [0.0]], [[1.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]])
    array([0.])
    """
    framework, p_hidden = adopt(p_hidden, p_weight, q_hidden, q_weight)
    p = _read_layer(framework, p_hidden, p_weight, p_bias, "p_")
    q = _read_layer(framework, framework.asarray(q_hidden, p_hidden), q_weight, q_bias, "q_")
    rows, width = p_hidden.shape[:-1], q["hidden"].shape[-1]
    check_shape("q_hidden", q["hidden"], (*rows, width), "p_hidden", p_hidden)
    check_shape("q_weight", q["weight"], (p["weight"].shape[0], width), "p_weight", p["weight"])
    inputs = p | {f"q_{name}": value for name, value in q.items()}
    inputs |= transform_inputs(p_logit_scale, p_softcap, temperature, "p_")
    inputs |= transform_inputs(q_logit_scale, q_softcap, temperature, "q_")
    unit, settings = unit_of(base), _settings(framework, inputs, workspace, group)
    measures = framework.measure_linear(inputs, ("divergence",), settings)
    return in_unit(framework, measures["divergence"], unit)


def _read_layer(
    framework: Framework, hidden: Array, weight: Any, bias: Any, prefix: str = ""
) -> Named:
    given = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    layer = {
        name: real(framework, prefix + name, framework.asarray(value, hidden))
        for name, value in given.items()
    }
    weight = layer["weight"]
    if len(weight.shape) != 2 or not hidden.shape or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"shape mismatch: {prefix}hidden has shape {tuple(hidden.shape)} and {prefix}weight "
            f"has shape {tuple(weight.shape)}; they must be [..., hidden] and [classes, hidden]"
        )
    if bias is not None:
        check_shape(prefix + "bias", layer["bias"], weight.shape[:1], prefix + "weight", weight)
    return layer


def _settings(
    framework: Framework, inputs: Named, workspace: int | None, group: Any, *replicated: Any
) -> LinearSettings:
    if workspace is not None and operator.index(workspace) < 1:
        raise ValueError(f"workspace must be a positive number of bytes; got {workspace}")
    shard = framework.shard(group, inputs, replicated)
    if not shard.all_classes:
        raise ValueError(f"weight of shape {tuple(inputs['weight'].shape)} has no classes")
    return LinearSettings(shard, workspace)
