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

from crossent.arrays import leaders
from crossent.formulas.layers import LAYER, Layer, as_logits, layers_in
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values
from crossent.formulas.picks import IDS
from crossent.formulas.program import Program, program_for
from crossent.formulas.rows import COUNTED
from crossent.formulas.sides import P
from crossent.frameworks.jax import primitive
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.kernels import picks, portable
from crossent.kernels.linear.rows import with_stand_ins, without_stray_rows
from crossent.kernels.stages import Results, run_in_stages

Operands = tuple[Operand, ...]


def run(wanted: Operands, workspace: int, inputs: Values) -> Results:
    by = {r: r.by for r in wanted if isinstance(r, Gradient)}
    if wanted[0].kind is Kind.SCALAR and not by:
        results: Results = _with_early_gradients(wanted, workspace, inputs)
        return results
    results = _evaluate(wanted, workspace, inputs)
    return results | {
        gradient: results[gradient].astype(inputs[by[gradient]].dtype) for gradient in by
    }


def _evaluate(wanted: Operands, workspace: int, inputs: Values) -> Results:
    """Gradients are left in the type of their sums."""
    by = tuple(result.by for result in wanted if isinstance(result, Gradient))
    chosen = tuple(result for result in wanted if result.kind is Kind.PICKS)
    inputs = without_stray_rows(ARRAYS, inputs)

    def run_rows(program: Program, known: Values) -> Results:
        if not program.visits_classes:
            return primitive.run_smooth(program.per_row, known)
        given = {o: v for o, v in {**inputs, **known}.items() if o.kind is not Kind.FULL}
        results: Results = _hidden_scan((*program.per_row, *chosen), by, workspace, given)
        return results

    stand_ins = with_stand_ins(ARRAYS, inputs)
    found = run_in_stages(run_rows, partial(portable.reduce, ARRAYS), as_logits(wanted), stand_ins)
    return {result: found[result] for result in wanted}


def _scan(per_row: Operands, by: Operands, workspace: int, inputs: Values) -> Results:
    layers, dtype = layers_in(inputs), ARRAYS.working_type(*leaders(inputs))
    states, weights = [layer.hidden for layer in layers], [inputs[layer.weight] for layer in layers]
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

        if not by:
            logits = {layer.side.logits: logits_of(layer, {}) for layer in layers}
            chosen: Results = {}
            if IDS in given:
                chosen, logits[P.logits] = picks.take(ARRAYS, per_row, logits[P.logits], given[IDS])
            return sums, chosen | primitive.run(as_logits(per_row), logits | options)
        tile, backward = jax.vjp(partial(logits_of, LAYER), {part: given[part] for part in by})
        results = primitive.run((*per_row, P.logits.gradient), {P.logits: tile, **options})
        (found,) = backward(results.pop(P.logits.gradient))
        if LAYER.hidden in found:
            results[LAYER.hidden.gradient] = found[LAYER.hidden]
        return {part: sums[part] + found[part] for part in sums}, results

    # The arrays of a chunk's size that XLA is seen to hold at once, rounded up.
    is_light = (
        len(program_for(as_logits(per_row), as_logits(inputs)).statistics) <= 3
        and P.squeeze not in inputs
        and IDS not in inputs
    )
    cost = (3 if is_light else 5) * jnp.dtype(dtype).itemsize
    chunks = _Chunks(rows, _most_rows(weights, cost, workspace))
    sums, results = jax.lax.scan(
        jax.checkpoint(step, prevent_cse=False),
        {part: jnp.zeros_like(head[part]) for part in by if part in head},
        {operand: chunks.cut(inputs[operand]) for operand in cut},
    )
    joined = {result: chunks.join(value) for result, value in results.items()}
    return joined | {part.gradient: value for part, value in sums.items()}


# The rule changes no derivative. It hides the scan from differentiation, which would move every
# constant out of the loop as an array the size of a chunk's logits.
_hidden_scan = jax.custom_jvp(_scan, nondiff_argnums=(0, 1, 2))


@partial(_hidden_scan.defjvp, symbolic_zeros=True)
def _scan_rule(
    per_row: Operands, by: Operands, workspace: int, primals: tuple[Values], tangents: tuple[Values]
) -> tuple[Results, Results]:
    scan = partial(_scan, per_row, by, workspace)
    _, pushed = _push(scan, primals[0], _moving(tangents[0]))
    return _hidden_scan(per_row, by, workspace, primals[0]), pushed


_with_early_gradients = jax.custom_jvp(_evaluate, nondiff_argnums=(0, 1))


@partial(_with_early_gradients.defjvp, symbolic_zeros=True)
def _early_rule(
    wanted: Operands, workspace: int, primals: tuple[Values], tangents: tuple[Values]
) -> tuple[Results, Results]:
    inputs, moved, loss = primals[0], _moving(tangents[0]), wanted[0]
    if any(operand.kind is not Kind.LAYER for operand in moved):
        return _push(partial(_evaluate, wanted, workspace), inputs, moved)
    seeded = {**inputs, loss.gradient: jnp.ones_like(inputs[LAYER.hidden], jnp.float32, shape=())}
    found = _evaluate((*wanted, *(part.gradient for part in moved)), workspace, seeded)
    results = {result: found[result] for result in wanted}
    slope = zero = jnp.zeros_like(results[loss])
    for part, tangent in moved.items():
        if part is LAYER.hidden:
            counted = portable.run(ARRAYS, (COUNTED,), with_stand_ins(ARRAYS, inputs))[COUNTED]
            tangent = jnp.where(counted[..., None], tangent, 0.0)
        slope = slope + jnp.sum(found[part.gradient] * tangent.astype(zero.dtype))
    return results, jax.tree.map(_at_rest, results) | {loss: slope}


def _moving(tangents: Values) -> Results:
    """The tangents of the inputs that are being differentiated."""
    return {operand: t for operand, t in tangents.items() if not isinstance(t, SymbolicZero)}


def _push(
    function: Callable[[Values], Results], inputs: Values, moved: Values
) -> tuple[Results, Results]:
    """A function's results, and their tangents."""
    varied = {operand: inputs[operand] for operand in moved}
    return jax.jvp(lambda changed: function({**inputs, **changed}), (varied,), (moved,))


def _at_rest(array: Array) -> Array:
    """The tangent of a result that does not change."""
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


def _product(hidden: Array, weight: Array) -> Array:
    """By default an accelerator would round float32 factors to fewer bits."""
    dtype = ARRAYS.working_type(hidden, weight)
    exact = None if jnp.bfloat16 in (hidden.dtype, weight.dtype) else "highest"
    return jnp.einsum("rh,ch->rc", hidden, weight, precision=exact, preferred_element_type=dtype)


@jax.custom_jvp
def _logits(hidden: Array, weight: Array, wide_weight: Array) -> Array:
    """The gradient goes to `wide_weight`, so that its sum over the chunks is not rounded.

    Its values are never read, and the compiler drops it.
    """
    return _product(hidden, weight)


_logits.defjvps(
    lambda tangent, _, hidden, weight, wide: _product(tangent, weight),
    None,
    lambda tangent, _, hidden, weight, wide: _product(hidden, tangent),
)


def _most_rows(weights: list[Array], logit_cost: int, workspace: int) -> int:
    row = sum(logit_cost * (weight.shape[0] + weight.shape[1]) for weight in weights)
    if workspace < row:
        raise ValueError(f"workspace is {workspace} bytes, but these sizes need at least {row}")
    return int(workspace // row)


class _Chunks:
    """Chunk i of n holds rows i, i + n, ..., so each device has its share of every chunk."""

    def __init__(self, rows: tuple[int, ...], most: int) -> None:
        self.rows, self.total = rows, math.prod(rows)
        step = jax.device_count() if most >= jax.device_count() else 1
        self.count = max(-(-self.total // (most // step * step)), 1)
        self.height = -(-self.total // (self.count * step)) * step

    def cut(self, array: Array) -> Array:
        """The rows that fill up the last chunks are zeros, so they are not counted."""
        rest = array.shape[len(self.rows) :]
        padding = [(0, self.count * self.height - self.total)] + [(0, 0)] * len(rest)
        padded = jnp.pad(array.reshape(self.total, *rest), padding)
        return padded.reshape(self.height, self.count, *rest).swapaxes(0, 1)

    def join(self, array: Array) -> Array:
        rest = array.shape[2:]
        flat = array.swapaxes(0, 1).reshape(self.height * self.count, *rest)
        return flat[: self.total].reshape(*self.rows, *rest)
