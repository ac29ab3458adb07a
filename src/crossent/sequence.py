"""The sequence loss of TensorFlow 1.15 and TensorFlow Addons."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from crossent.core.checks import check_shape, real, same_shape
from crossent.core.framework import Framework
from crossent.core.objective import EACH_ROW, Objective, share
from crossent.core.options import unit_of
from crossent.core.targets import add_targets
from crossent.core.tile import Array, Named
from crossent.core.transform import Transform
from crossent.frameworks import without_autograph
from crossent.logits import loss_and_gradient, read_logits

FLAGS = (
    "average_across_timesteps",
    "average_across_batch",
    "sum_over_timesteps",
    "sum_over_batch",
)
_AXES = {(True, True): None, (True, False): 1, (False, True): 0, (False, False): EACH_ROW}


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
    temperature: float | None = None,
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
    flags = (average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch)
    framework, logits, inputs = read_logits(logits, -1, logit_scale, softcap, temperature, targets)
    if softmax_loss_function is None:
        objective = _objective(framework, inputs, targets, weights, flags, base)
        return framework.loss(inputs, objective)

    transform = Transform.of(inputs)
    transformed = transform.stretch(transform.squash(framework.xp, logits))
    return _custom_loss(
        framework, transformed, targets, weights, flags, base, softmax_loss_function
    )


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
    temperature: float | None = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """`sequence_loss` and the gradient of its sum by the logits, without autograd.

    The gradient goes to `out`, which may be `logits`.

    >>> sequence_loss_and_grad([[[0.0, 0.0], [9.0, 0.0]]], [[1, -1]], [[1, 0]])[1]
    array([[[ 0.5, -0.5],
            [ 0. ,  0. ]]])
    """
    flags = (average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch)
    if softmax_loss_function is not None:
        raise NotImplementedError(
            "the gradient of a softmax_loss_function is not known; "
            "use sequence_loss with your framework's autograd"
        )
    framework, logits, inputs = read_logits(logits, -1, logit_scale, softcap, temperature, targets)
    objective = _objective(framework, inputs, targets, weights, flags, base)
    return loss_and_gradient(objective, logits, inputs, -1, out)


def check_flags(flags: tuple[Any, ...]) -> None:
    for name, flag in zip(FLAGS, flags, strict=True):
        if callable(flag):
            raise ValueError(
                f"{name} must be True or False. TensorFlow took the loss function in this "
                "position up to 1.13; pass it by keyword, as softmax_loss_function="
            )
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"{name} must be True or False; got {flag!r}")
    if any(flags[:2]) and any(flags[2:]):
        chosen = " and ".join(name for name, flag in zip(FLAGS, flags, strict=True) if flag)
        raise ValueError(
            f"{chosen} cannot be combined: to use a sum_over_* flag, "
            "set average_across_timesteps=False and average_across_batch=False"
        )


def _objective(
    framework: Framework,
    inputs: Named,
    targets: Any,
    weights: Any,
    flags: tuple[Any, ...],
    base: float,
) -> Objective:
    """Adds the targets to `inputs`."""
    logits = inputs["logits"]
    weights = _read_weights(framework, logits, weights)
    weights = add_targets(framework, inputs, logits, logits.shape[-1], targets, weights, soft=True)
    measure = "surprisal" if "labels" in inputs else "soft_surprisal"
    return _reduce(framework, measure, weights, flags, base)


def _read_weights(framework: Framework, logits: Array, weights: Any) -> Array:
    if len(logits.shape) != 3:
        raise ValueError(f"logits must be [batch, time, classes]; got shape {tuple(logits.shape)}")
    if weights is None:
        return framework.xp.ones_like(logits[..., 0], dtype=framework.result_type(logits))
    weights = real(framework, "weights", framework.asarray(weights, logits))
    check_shape("weights", weights, logits.shape[:2], "logits", logits)
    return framework.sized_like("weights", weights, logits, [0, 1])


def _reduce(
    framework: Framework, measure: str, weights: Array, flags: tuple[Any, ...], base: float
) -> Objective:
    check_flags(flags)
    by_count = any(flags[2:])
    over_time, over_batch = flags[2:] if by_count else flags[:2]
    axis, factor = _AXES[bool(over_time), bool(over_batch)], unit_of(base)
    if not isinstance(axis, str):
        factor = share(
            framework, factor, framework.total(weights != 0 if by_count else weights, axis)
        )
    return Objective(framework, {measure: weights}, axis, factor)


def _custom_loss(
    framework: Framework,
    logits: Array,
    targets: Any,
    weights: Any,
    flags: tuple[Any, ...],
    base: float,
    function: Callable[..., Array],
) -> Array:
    xp, weights = framework.xp, _read_weights(framework, logits, weights)
    objective = _reduce(framework, "custom", weights, flags, base)
    targets = framework.asarray(targets, logits)
    if not same_shape(targets.shape, logits.shape):
        check_shape("targets", targets, logits.shape[:2], "logits", logits)
    targets = framework.sized_like("targets", targets, logits, range(len(targets.shape)))

    def flat(array: Array) -> Array:
        """Rows of weight 0 become zeros, so that padding cannot upset the function."""
        counted = weights != 0 if len(array.shape) == 2 else weights[..., None] != 0
        return framework.flatten_rows(xp.where(counted, array, xp.zeros_like(array)))

    labels = flat(targets)
    losses = framework.asarray(function(labels=labels, logits=flat(logits)), logits)
    check_shape("softmax_loss_function's result", losses, labels.shape[:1], "logits", logits)
    losses = framework.reshape_like(xp.astype(losses, framework.result_type(logits)), weights)
    return objective.loss({"custom": losses})
