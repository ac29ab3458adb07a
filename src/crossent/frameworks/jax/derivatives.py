"""Kernels with a rule for differentiation.

A rule is the transpose of the kernel's pull-back. Forward mode runs it, and reverse mode transposes
it again, which gives back the gradient formula that keeps a confident row's digits. Higher
derivatives come from differentiating the rule.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from crossent.core.derivatives import pull_back, pull_back_fill
from crossent.core.tile import FULL_INPUTS, Array, Named, Task
from crossent.frameworks.jax.arrays import ARRAYS


def differentiable(inputs: Named, task: Task) -> Named:
    """Measures of logits, or their `softmax` or `log_softmax`."""
    # Widened outside the rule, 16-bit logits have their gradient rounded once.
    dtype = ARRAYS.result_type(*(inputs[name] for name in ("logits", "q_logits") if name in inputs))
    wide = {name: inputs[name].astype(dtype) for name in FULL_INPUTS if name in inputs}
    results: Named = _kernel(inputs | wide, task)
    return {"out": results["out"].astype(inputs["logits"].dtype)} if task.fill else results


def moving(tangents: Named) -> Named:
    """The tangents of the inputs that are being differentiated."""
    return {name: t for name, t in tangents.items() if not isinstance(t, SymbolicZero)}


def at_rest(array: Array) -> Array:
    """The tangent of a result that does not change."""
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _kernel(inputs: Named, task: Task) -> Named:
    return ARRAYS.run(inputs, task)


def _rule(task: Task, primals: tuple[Named], tangents: tuple[Named]) -> tuple[Named, Named]:
    inputs, moved = primals[0], moving(tangents[0])
    results = _kernel(inputs, task)

    def gradients(upstream: Named) -> Named:
        if task.fill is None:
            return pull_back(ARRAYS.run, inputs, upstream, moved)
        probabilities = results["out"] if task.fill == "softmax" else None
        return {
            "logits": pull_back_fill(ARRAYS.run, ARRAYS.xp, inputs, probabilities, upstream["out"])
        }

    zeros = {name: jnp.zeros_like(value) for name, value in results.items() if name != "argmax"}
    found, transposed = jax.vjp(gradients, zeros)
    (pushed,) = transposed({name: moved[name] for name in found})
    return results, {name: at_rest(value) for name, value in results.items()} | pushed


_kernel.defjvp(_rule, symbolic_zeros=True)
