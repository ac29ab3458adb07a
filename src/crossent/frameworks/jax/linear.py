"""A linear layer's logits, a chunk of rows at a time, in a scan.

A scalar loss forms its gradients in the same scan: three matrix products. Other measures are
differentiated by JAX, which computes each chunk's logits again: four.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from crossent.arrays import primary_inputs
from crossent.formulas.layers import LAYER, Layer, as_logits, layers_in
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values
from crossent.formulas.picks import IDS
from crossent.formulas.program import Program, program_for
from crossent.formulas.rows import COUNTED
from crossent.formulas.sides import P
from crossent.frameworks.jax import primitive
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.kernels import picks, portable
from crossent.kernels.linear.rows import mask_non_finite_rows, with_placeholder_logits
from crossent.kernels.sizes import ceil_div
from crossent.kernels.stages import Results, run_in_stages

Operands = tuple[Operand, ...]


def run(wanted: Operands, workspace: int, inputs: Values) -> Results:
    """Give the wanted results of a layer, differentiably, in about `workspace` bytes."""
    wrt = {r: r.wrt for r in wanted if isinstance(r, Gradient)}
    if wanted[0].kind is Kind.SCALAR and not wrt:
        results: Results = _with_forward_gradients(wanted, workspace, inputs)
        return results
    results = _evaluate(wanted, workspace, inputs)
    return results | {
        gradient: results[gradient].astype(inputs[wrt[gradient]].dtype) for gradient in wrt
    }


def _evaluate(wanted: Operands, workspace: int, inputs: Values) -> Results:
    """The results, with no rule for differentiation.

    Gradients are left in the type of their sums.
    """
    wrt = tuple(result.wrt for result in wanted if isinstance(result, Gradient))
    chosen = tuple(result for result in wanted if result.kind is Kind.PICKS)
    inputs = mask_non_finite_rows(ARRAYS, inputs)

    def run_rows(program: Program, known: Values) -> Results:
        if not program.visits_classes:
            return primitive.run_smooth(program.per_row, known)
        given = {o: v for o, v in {**inputs, **known}.items() if o.kind is not Kind.FULL}
        results: Results = _opaque_scan((*program.per_row, *chosen), wrt, workspace, given)
        return results

    placeholder_logits = with_placeholder_logits(ARRAYS, inputs)
    found = run_in_stages(
        run_rows, partial(portable.reduce, ARRAYS), as_logits(wanted), placeholder_logits
    )
    return {result: found[result] for result in wanted}


def _scan(per_row: Operands, wrt: Operands, workspace: int, inputs: Values) -> Results:
    """One pass over the chunks: the `per_row` results, and the gradients of the parts `wrt`."""
    layers = layers_in(inputs)
    dtype = ARRAYS.working_type(*primary_inputs(inputs))
    states = [layer.hidden for layer in layers]
    weights = [inputs[layer.weight] for layer in layers]
    head = {
        o: v.astype(dtype) for o, v in inputs.items() if o.kind is Kind.LAYER and o not in states
    }
    rows = inputs[LAYER.hidden].shape[:-1]
    cut = [
        o
        for o, v in inputs.items()
        if o in (*states, IDS) or (o.kind is Kind.PER_ROW and v.shape == rows)
    ]

    def step(sums: Values, chunk: Values) -> tuple[Values, Results]:
        given = {**inputs, **head, **chunk}
        options = {
            operand: v
            for operand, v in given.items()
            if operand.kind is not Kind.LAYER and operand is not IDS
        }

        def logits_of(layer: Layer, varied: Values) -> Array:
            parts = {**given, **varied}
            logits = _logits(parts[layer.hidden], inputs[layer.weight], parts[layer.weight])
            return logits + parts[layer.bias][None] if layer.bias in parts else logits

        if not wrt:
            logits = {layer.side.logits: logits_of(layer, {}) for layer in layers}
            chosen: Results = {}
            if IDS in given:
                chosen, logits[P.logits] = picks.take(ARRAYS, per_row, logits[P.logits], given[IDS])
            return sums, chosen | primitive.run(as_logits(per_row), logits | options)
        tile, backward = jax.vjp(partial(logits_of, LAYER), {part: given[part] for part in wrt})
        results = primitive.run((*per_row, P.logits.gradient), {P.logits: tile, **options})
        (found,) = backward(results.pop(P.logits.gradient))
        if LAYER.hidden in found:
            results[LAYER.hidden.gradient] = found[LAYER.hidden]
        return {part: sums[part] + found[part] for part in sums}, results

    # XLA is seen to hold up to three arrays of a chunk's size at once, or five for a costly loss.
    is_light = (
        len(program_for(as_logits(per_row), as_logits(inputs)).statistics) <= 3
        and P.inverse_cap not in inputs
        and IDS not in inputs
    )
    cost = (3 if is_light else 5) * jnp.dtype(dtype).itemsize
    chunks = _Chunks(rows, _max_rows(weights, cost, workspace))
    sums, results = jax.lax.scan(
        jax.checkpoint(step, prevent_cse=False),
        {part: jnp.zeros_like(head[part]) for part in wrt if part in head},
        {operand: chunks.cut(inputs[operand]) for operand in cut},
    )
    joined = {result: chunks.join(value) for result, value in results.items()}
    return joined | {part.gradient: value for part, value in sums.items()}


# The rule changes no derivative. It hides the scan from differentiation, which would move every
# constant out of the loop as an array the size of a chunk's logits.
_opaque_scan = jax.custom_jvp(_scan, nondiff_argnums=(0, 1, 2))


@partial(_opaque_scan.defjvp, symbolic_zeros=True)
def _scan_rule(
    per_row: Operands,
    wrt: Operands,
    workspace: int,
    primals: tuple[Values],
    tangents: tuple[Values],
) -> tuple[Results, Results]:
    scan = partial(_scan, per_row, wrt, workspace)
    _, pushed = _push_forward(scan, primals[0], _nonzero_tangents(tangents[0]))
    return _opaque_scan(per_row, wrt, workspace, primals[0]), pushed


_with_forward_gradients = jax.custom_jvp(_evaluate, nondiff_argnums=(0, 1))


@partial(_with_forward_gradients.defjvp, symbolic_zeros=True)
def _forward_gradients_rule(
    wanted: Operands, workspace: int, primals: tuple[Values], tangents: tuple[Values]
) -> tuple[Results, Results]:
    """A scalar loss's tangent is its gradients, formed in the same scan, times the inputs'
    tangents.
    """
    inputs = primals[0]
    varying = _nonzero_tangents(tangents[0])
    loss = wanted[0]
    if any(operand.kind is not Kind.LAYER for operand in varying):
        return _push_forward(partial(_evaluate, wanted, workspace), inputs, varying)
    seeded = {**inputs, loss.gradient: jnp.ones_like(inputs[LAYER.hidden], jnp.float32, shape=())}
    found = _evaluate((*wanted, *(part.gradient for part in varying)), workspace, seeded)
    results = {result: found[result] for result in wanted}
    derivative = zero = jnp.zeros_like(results[loss])
    for part, tangent in varying.items():
        if part is LAYER.hidden:
            counted = portable.run(ARRAYS, (COUNTED,), with_placeholder_logits(ARRAYS, inputs))[
                COUNTED
            ]
            tangent = jnp.where(counted[..., None], tangent, 0.0)
        derivative = derivative + jnp.sum(found[part.gradient] * tangent.astype(zero.dtype))
    return results, jax.tree.map(_zero_tangent, results) | {loss: derivative}


def _nonzero_tangents(tangents: Values) -> Results:
    """The tangents of the inputs that are being differentiated."""
    return {operand: t for operand, t in tangents.items() if not isinstance(t, SymbolicZero)}


def _push_forward(
    function: Callable[[Values], Results], inputs: Values, varying: Values
) -> tuple[Results, Results]:
    """A function's results, and their tangents."""
    varied = {operand: inputs[operand] for operand in varying}
    return jax.jvp(lambda changed: function({**inputs, **changed}), (varied,), (varying,))


def _zero_tangent(array: Array) -> Array:
    """The tangent of a result that does not change."""
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


def _product(hidden: Array, weight: Array) -> Array:
    """By default an accelerator would round float32 factors to fewer bits."""
    dtype = ARRAYS.working_type(hidden, weight)
    exact = None if jnp.bfloat16 in (hidden.dtype, weight.dtype) else "highest"
    return jnp.einsum("rh,ch->rc", hidden, weight, precision=exact, preferred_element_type=dtype)


@jax.custom_jvp
def _logits(hidden: Array, weight: Array, wide_weight: Array) -> Array:
    """The product, with the weight's gradient sent to `wide_weight`, so that its sum is float32.

    The values of `wide_weight` are never read, and the compiler drops it.
    """
    return _product(hidden, weight)


_logits.defjvps(
    lambda tangent, _, hidden, weight, wide: _product(tangent, weight),
    None,
    lambda tangent, _, hidden, weight, wide: _product(hidden, tangent),
)


def _max_rows(weights: list[Array], logit_cost: int, workspace: int) -> int:
    row = sum(logit_cost * (weight.shape[0] + weight.shape[1]) for weight in weights)
    if workspace < row:
        raise ValueError(f"workspace is {workspace} bytes, but these sizes need at least {row}")
    return int(workspace // row)


class _Chunks:
    """Cuts rows into chunks.

    Chunk i of n has rows i, i + n, ..., so each device has some of each.
    """

    def __init__(self, rows: tuple[int, ...], most: int) -> None:
        self.rows = rows
        self.total = math.prod(rows)
        step = jax.device_count() if most >= jax.device_count() else 1
        self.count = max(ceil_div(self.total, most // step * step), 1)
        self.height = ceil_div(self.total, self.count * step) * step

    def cut(self, array: Array) -> Array:
        """Stack the chunks. The rows that pad them are zeros, and so do not count."""
        rest = array.shape[len(self.rows) :]
        padding = [(0, self.count * self.height - self.total)] + [(0, 0)] * len(rest)
        padded = jnp.pad(array.reshape(self.total, *rest), padding)
        return padded.reshape(self.height, self.count, *rest).swapaxes(0, 1)

    def join(self, array: Array) -> Array:
        rest = array.shape[2:]
        flat = array.swapaxes(0, 1).reshape(self.height * self.count, *rest)
        return flat[: self.total].reshape(*self.rows, *rest)
