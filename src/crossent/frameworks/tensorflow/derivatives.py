"""Kernels behind `custom_gradient`.

Higher derivatives come from differentiating that gradient, and forward mode from transposing it.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from crossent.core.derivatives import DIFFERENTIABLE_INPUTS, Run, pull_back, pull_back_fill
from crossent.core.tile import Array, Named, Task
from crossent.core.transform import times
from crossent.frameworks.tensorflow import namespace


def differentiable(run: Run, inputs: Named, task: Task) -> Named:
    """Measures of logits, or their `softmax` or `log_softmax`."""
    names = [name for name in (*DIFFERENTIABLE_INPUTS, "class_weights") if name in inputs]
    names = [name for name in names if inputs[name].dtype.is_floating]
    outputs = ("out",) if task.fill else task.measures

    def forward(*tensors: Array) -> tuple[list[Array], Callable[..., list[Array]]]:
        given = inputs | dict(zip(names, tensors, strict=True))
        # Otherwise a tape would keep every intermediate array.
        results = run(given | {name: tf.stop_gradient(given[name]) for name in names}, task)

        def backward(*gradients: Array) -> list[Array]:
            upstream = {
                name: tf.convert_to_tensor(gradient)  # It may be sparse.
                for name, gradient in zip(outputs, gradients, strict=True)
                if gradient is not None and name != "argmax"
            }
            found = _gradients(run, task, given, upstream, names) if upstream else {}
            return [found.get(name) for name in names]

        return [results[name] for name in outputs], backward

    results = tf.custom_gradient(forward)(*[inputs[name] for name in names])
    return dict(zip(outputs, results, strict=True))


def _gradients(run: Run, task: Task, inputs: Named, upstream: Named, by: list[str]) -> Named:
    if task.fill is not None:
        probabilities = run(inputs, task)["out"] if task.fill == "softmax" else None
        return {"logits": pull_back_fill(run, namespace, inputs, probabilities, upstream["out"])}
    found = pull_back(run, inputs, upstream, [name for name in by if name != "class_weights"])
    if "class_weights" in by:
        # TensorFlow does not say which gradients it needs, so this one cannot be refused.
        found["class_weights"] = _by_class_weights(run, inputs, upstream)
    return found


def _by_class_weights(run: Run, inputs: Named, upstream: Named) -> Array:
    """A class weight is a factor on its class's targets, and smoothing is one more set of those."""
    bare = {name: value for name, value in inputs.items() if name != "class_weights"}
    dtype = next(iter(upstream.values())).dtype
    parts: list[tuple[Array, Named]] = []
    soft: Named = {n: upstream[n] for n in ("soft_surprisal", "target_weight") if n in upstream}
    if soft:
        parts.append((tf.cast(inputs["targets"], dtype), soft))
    if "spread_surprisal" in upstream:
        unmasked = tf.cast(tf.not_equal(inputs["logits"], -math.inf), dtype)
        spread = unmasked / tf.reduce_sum(unmasked, -1, keepdims=True)
        parts.append((spread, {"soft_surprisal": upstream["spread_surprisal"]}))
    total = tf.zeros_like(inputs["class_weights"])
    for targets, slopes in parts:
        gradient = pull_back(run, bare | {"targets": targets}, slopes, ["targets"])["targets"]
        rows = list(range(len(targets.shape) - 1))
        by_class = tf.reduce_sum(times(namespace, gradient, targets), rows)
        total += tf.cast(by_class, total.dtype)
    return total
