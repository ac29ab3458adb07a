"""Kernels with a rule for differentiation.

A rule is the transpose of the kernel's pull-back. Forward mode runs it, and reverse mode transposes
it again, which gives back the gradient formula that keeps a confident row's digits. Higher
derivatives come from differentiating the rule.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from crossent.arrays import leaders
from crossent.formulas.operands import Array, Holds, Kind, Operand, Values
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.kernels import portable
from crossent.kernels.derivatives import pull_back
from crossent.kernels.stages import Results


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """JAX differentiates this by itself."""
    found = portable.run_smooth(ARRAYS, wanted, inputs)
    return {result: found[result] for result in wanted}


def measure(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """For results that have slopes."""
    # Widened outside the rule, 16-bit logits have their gradient rounded once.
    dtype = ARRAYS.working_type(*leaders(inputs))
    wide = {o: value.astype(dtype) for o, value in inputs.items() if o.kind is Kind.FULL}
    results: Results = _measure(wanted, {**inputs, **wide})
    return results | {
        r: results[r].astype(inputs[r.like].dtype) for r in wanted if r.like and r.like in inputs
    }


def moving(tangents: Values) -> Results:
    """The tangents of the inputs that are being differentiated."""
    return {operand: t for operand, t in tangents.items() if not isinstance(t, SymbolicZero)}


def push(
    function: Callable[[Values], Results], inputs: Values, moved: Values
) -> tuple[Results, Results]:
    """A function's results, and their tangents."""
    varied = {operand: inputs[operand] for operand in moved}
    return jax.jvp(lambda changed: function({**inputs, **changed}), (varied,), (moved,))


def at_rest(array: Array) -> Array:
    """The tangent of a result that does not change."""
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _measure(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    found = portable.run(ARRAYS, wanted, inputs)
    return {result: found[result] for result in wanted}


def _rule(
    wanted: tuple[Operand, ...], primals: tuple[Values], tangents: tuple[Values]
) -> tuple[Results, Results]:
    inputs, moved = primals[0], moving(tangents[0])
    results = _measure(wanted, inputs)

    def gradients(upstream: Values) -> Results:
        return pull_back(ARRAYS, run, inputs, {}, upstream, moved)

    zeros = {r: jnp.zeros_like(value) for r, value in results.items() if r.holds is Holds.REAL}
    found, transposed = jax.vjp(gradients, zeros)
    (pushed,) = transposed({operand: moved[operand] for operand in found})
    return results, {result: at_rest(value) for result, value in results.items()} | pushed


_measure.defjvp(_rule, symbolic_zeros=True)
