"""Softmax, entropy, KL divergence and cross-entropy of logits.

All take `logit_scale`, `softcap` and `temperature`, which turn each logit x into
`softcap * tanh(logit_scale * x / softcap) / temperature`. A logit of -inf masks its class.
"""

import math
from typing import Any

from crossent.core.checks import check_out, check_shape, classes_last, real
from crossent.core.framework import Framework
from crossent.core.objective import Objective, cross_entropy_objective, kernel_upstream
from crossent.core.options import Reduction, transform_inputs, unit_of
from crossent.core.results import TOKEN_MEASURES, TokenStats, in_unit
from crossent.core.targets import add_targets
from crossent.core.tile import Array, Named, Task
from crossent.frameworks import adopt, without_autograph


@without_autograph
def softmax(
    logits: Any,
    *,
    axis: int = -1,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
    out: Array = None,
) -> Array:
    """Probabilities: `exp(z) / sum(exp(z))`. `out` may be `logits`.

    >>> softmax([3.0, 1.0, -3.0]).round(6)
    array([0.878878, 0.118943, 0.002179])
    """
    framework, logits, inputs = read_logits(logits, axis, logit_scale, softcap, temperature)
    return _fill(framework, logits, inputs, "softmax", axis, out)


@without_autograph
def log_softmax(
    logits: Any,
    *,
    axis: int = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
    out: Array = None,
) -> Array:
    """Log-probabilities: `z - logsumexp(z)`, exact near 0 too. `out` may be `logits`.

    >>> print(f"{log_softmax([50.0, 0.0])[0]:.5e}")
    -1.92875e-22
    """
    framework, logits, inputs = read_logits(logits, axis, logit_scale, softcap, temperature)
    if (unit := unit_of(base)) != 1.0:
        inputs["unit"] = unit
    return _fill(framework, logits, inputs, "log_softmax", axis, out)


@without_autograph
def logsumexp(
    logits: Any,
    *,
    axis: int = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
) -> Array:
    """`log(sum(exp(z)))` of each row.

    >>> print(f"{logsumexp([1000.0, 1000.0]):.6f}")
    1000.693147
    """
    framework, _, inputs = read_logits(logits, axis, logit_scale, softcap, temperature)
    return _measure(framework, inputs, "logsumexp", base)


@without_autograph
def softmax_entropy(
    logits: Any,
    *,
    axis: int = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
) -> Array:
    """The entropy of each row's softmax, with no probabilities stored.

    >>> print(softmax_entropy([7.0, 7.0, -math.inf], base=2))
    1.0
    """
    framework, _, inputs = read_logits(logits, axis, logit_scale, softcap, temperature)
    return _measure(framework, inputs, "entropy", base)


@without_autograph
def softmax_kl_divergence(
    p_logits: Any,
    q_logits: Any,
    *,
    axis: int = -1,
    base: float = math.e,
    p_logit_scale: float | None = None,
    q_logit_scale: float | None = None,
    p_softcap: float | None = None,
    q_softcap: float | None = None,
    temperature: float | None = None,
) -> Array:
    """KL(softmax(p_logits), softmax(q_logits)) of each row. In distillation p is the teacher.

    >>> print(f"{softmax_kl_divergence([0.0, 0.0], [0.0, math.log(3)], base=2):.6f}")
    0.207519
    """
    framework, p_logits = adopt(p_logits, q_logits)
    q_logits = framework.asarray(q_logits, p_logits)
    check_shape("q_logits", q_logits, p_logits.shape, "p_logits", p_logits)
    inputs = {
        "logits": classes_last(framework, "p_logits", real(framework, "p_logits", p_logits), axis),
        "q_logits": classes_last(
            framework, "q_logits", real(framework, "q_logits", q_logits), axis
        ),
        **transform_inputs(p_logit_scale, p_softcap, temperature, "p_"),
        **transform_inputs(q_logit_scale, q_softcap, temperature, "q_"),
    }
    return _measure(framework, inputs, "divergence", base)


@without_autograph
def token_stats(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
    base: float = math.e,
    ignore_index: int | None = -100,
    shift: bool = False,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: float | None = None,
) -> TokenStats:
    """Each row's log-probability of its label, entropy, logsumexp and argmax, in one pass.

    Ignored rows give zeros. For `ignore_index` and `shift`, see `softmax_cross_entropy`.

    >>> stats = token_stats([[0.0, 0.0], [0.0, 9.0]], [1, -100], base=2)
    >>> stats.log_prob, stats.entropy
    (array([-1.,  0.]), array([1., 0.]))
    """
    framework, logits, inputs = read_logits(
        logits, axis, logit_scale, softcap, temperature, targets
    )
    unit, classes = unit_of(base), logits.shape[axis]
    add_targets(framework, inputs, logits, classes, targets, None, ignore_index, shift, axis)
    return TokenStats.of(framework, framework.measure(inputs, TOKEN_MEASURES), unit)


@without_autograph
def softmax_cross_entropy(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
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
        reduction: "mean" divides the sum by the total weight of the counted rows.
        normalizer: Replaces that denominator, as for gradient accumulation.
        shift: Position t predicts target t + 1, and the last position is ignored.

    >>> print(f"{softmax_cross_entropy([[3.0, 1.0, -3.0]], [0], base=2):.6f}")
    0.186265
    """
    framework, logits, inputs = read_logits(
        logits, axis, logit_scale, softcap, temperature, targets
    )
    classes = logits.shape[axis]
    weights = add_targets(
        framework, inputs, logits, classes, targets, weights, ignore_index, shift, axis, soft=True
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
    return framework.loss(inputs, objective)


@without_autograph
def softmax_cross_entropy_and_grad(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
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
    out: Array = None,
) -> tuple[Array, Array]:
    """`softmax_cross_entropy` and the gradient of its sum by the logits, without autograd.

    Each row is read from memory once. The gradient goes to `out`, which may be `logits`.

    >>> loss, gradient = softmax_cross_entropy_and_grad([[0.0, 0.0]], [1])
    >>> gradient
    array([[ 0.5, -0.5]])
    """
    framework, logits, inputs = read_logits(
        logits, axis, logit_scale, softcap, temperature, targets
    )
    classes = logits.shape[axis]
    weights = add_targets(
        framework, inputs, logits, classes, targets, weights, ignore_index, shift, axis, soft=True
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
    return loss_and_gradient(objective, logits, inputs, axis, out)


def read_logits(
    logits: Any,
    axis: int,
    logit_scale: float | None,
    softcap: float | None,
    temperature: float | None,
    beside: Any = None,
) -> tuple[Framework, Array, Named]:
    """The call's framework, the logits as one of its float arrays, and the kernel's inputs."""
    framework, logits = adopt(logits) if beside is None else adopt(logits, beside)
    logits = real(framework, "logits", logits)
    inputs = transform_inputs(logit_scale, softcap, temperature)
    inputs["logits"] = classes_last(framework, "logits", logits, axis)
    return framework, logits, inputs


def loss_and_gradient(
    objective: Objective, logits: Array, inputs: Named, axis: int, out: Array
) -> tuple[Array, Array]:
    framework = objective.framework
    inputs = inputs | kernel_upstream(framework, objective.upstream(), inputs)
    task = Task(tuple(objective.terms), "logits_gradient")
    results = framework.run(inputs, task, _out_view(framework, logits, axis, out))
    loss = framework.detach(objective.loss(results))
    return loss, _restore_axis(framework, results["out"], axis) if out is None else out


def _measure(framework: Framework, inputs: Named, name: str, base: float) -> Array:
    unit = unit_of(base)
    return in_unit(framework, framework.measure(inputs, (name,))[name], unit)


def _fill(
    framework: Framework, logits: Array, inputs: Named, formula: str, axis: int, out: Array
) -> Array:
    filled = framework.fill(inputs, formula, _out_view(framework, logits, axis, out))
    return _restore_axis(framework, filled, axis) if out is None else out


def _out_view(framework: Framework, logits: Array, axis: int, out: Array) -> Array:
    if out is None:
        return None
    framework.check_writable(out, logits)
    check_out(out, logits)
    return classes_last(framework, "out", out, axis)


def _restore_axis(framework: Framework, array: Array, axis: int) -> Array:
    return array if axis in (-1, len(array.shape) - 1) else framework.xp.moveaxis(array, -1, axis)
