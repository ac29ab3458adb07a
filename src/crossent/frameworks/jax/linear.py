"""A linear layer's logits, a chunk of rows at a time, in a scan.

A scalar loss forms its gradients in the same scan: three matrix products. Other measures are
differentiated by JAX, which computes each chunk's logits again: four.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp

from crossent.core.derivatives import check_differentiable
from crossent.core.tile import Array, Named, Task
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.frameworks.jax.derivatives import at_rest, differentiable, moving
from crossent.kernels.linear.device import LAYER_INPUTS

_HIDDEN = ("hidden", "q_hidden")
_HEAD = ("weight", "bias", "q_weight", "q_bias")


def _scan(
    inputs: Named, measures: tuple[str, ...], gradients: tuple[str, ...], workspace: int
) -> Named:
    """See `Framework.run_linear`. Gradients are left in the type of their sums."""
    sides = ("", "q_") if "q_hidden" in inputs else ("",)
    weights = [inputs[side + "weight"] for side in sides]
    dtype = ARRAYS.result_type(*weights, *[inputs[side + "hidden"] for side in sides])
    rows = inputs["hidden"].shape[:-1]
    inputs = {"counted": jnp.ones_like(inputs["hidden"], bool, rows)} | inputs
    head = {name: inputs[name].astype(dtype) for name in _HEAD if name in inputs}
    per_row = {
        name: value
        for name, value in inputs.items()
        if name in _HIDDEN or (name not in (*_HEAD, "class_weights") and value.shape == rows)
    }

    def step(sums: Named, chunk: Named) -> tuple[Named, Named]:
        given = inputs | head | chunk
        options = {name: given[name] for name in given if name not in LAYER_INPUTS}

        def logits_of(side: str, wanted: Named) -> Array:
            layer = given | wanted
            hidden = jnp.where(given["counted"][:, None], layer[side + "hidden"], 0.0)
            logits = _logits(hidden, inputs[side + "weight"], layer[side + "weight"])
            return logits + layer[side + "bias"] if side + "bias" in layer else logits

        if not gradients:
            options = {name: options[name] for name in options if name[:2] != "d_"}
            logits = {side + "logits": logits_of(side, {}) for side in sides}
            return sums, differentiable(options | logits, Task(measures))
        tile, backward = jax.vjp(partial(logits_of, ""), {name: given[name] for name in gradients})
        results = ARRAYS.run(options | {"logits": tile}, Task(measures, "logits_gradient"))
        (found,) = backward(results.pop("out"))
        if "hidden" in found:
            results["hidden_gradient"] = found["hidden"]
        return {name: sums[name] + found[name] for name in sums}, results

    # The arrays of a chunk's size that XLA is seen to hold at once, rounded up.
    copies = 2 if measures == ("surprisal",) and "squeeze" not in inputs else 5
    chunks = _Chunks(rows, _most_rows(weights, copies * jnp.dtype(dtype).itemsize, workspace))
    sums, results = jax.lax.scan(
        jax.checkpoint(step, prevent_cse=False),
        {name: jnp.zeros_like(head[name]) for name in gradients if name in head},
        {name: chunks.cut(value) for name, value in per_row.items()},
    )
    return {name: chunks.join(value) for name, value in results.items()} | {
        f"{name}_gradient": value for name, value in sums.items()
    }


# The rule changes no derivative. It hides the scan from differentiation, which would move every
# constant out of the loop as an array the size of a chunk's logits.
scan = jax.custom_jvp(_scan, nondiff_argnums=(1, 2, 3))


@partial(scan.defjvp, symbolic_zeros=True)
def _scan_rule(
    measures: tuple[str, ...],
    gradients: tuple[str, ...],
    workspace: int,
    primals: tuple[Named],
    tangents: tuple[Named],
) -> tuple[Named, Named]:
    inputs, moved = primals[0], moving(tangents[0])
    _, pushed = jax.jvp(
        lambda changed: _scan(inputs | changed, measures, gradients, workspace),
        ({name: inputs[name] for name in moved},),
        (moved,),
    )
    return scan(inputs, measures, gradients, workspace), pushed


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def with_early_gradients(
    inputs: Named, measures: tuple[str, ...], workspace: int
) -> tuple[Named, Array]:
    """The measures of a loss whose upstream gradients are among the inputs, and a zero.

    Added to the loss, the zero carries its whole derivative by the layer; the measures carry none.
    """
    results = scan(inputs, measures, (), workspace)
    return results, jnp.zeros_like(results[measures[0]], shape=())


def _early_rule(
    measures: tuple[str, ...], workspace: int, primals: tuple[Named], tangents: tuple[Named]
) -> tuple[tuple[Named, Array], tuple[Named, Array]]:
    inputs = primals[0]
    moved = {name: t for name, t in moving(tangents[0]).items() if name[:2] != "d_"}
    check_differentiable(moved, LAYER_INPUTS)
    found = scan(inputs, measures, tuple(moved), workspace)
    results = {name: found[name] for name in measures}
    slope = zero = jnp.zeros_like(results[measures[0]], shape=())
    for name, tangent in moved.items():
        if name == "hidden" and "counted" in inputs:
            tangent = jnp.where(inputs["counted"][..., None], tangent, 0.0)
        slope = slope + jnp.sum(found[f"{name}_gradient"] * tangent.astype(zero.dtype))
    return (results, zero), (jax.tree.map(at_rest, results), slope)


with_early_gradients.defjvp(_early_rule, symbolic_zeros=True)


def _product(hidden: Array, weight: Array) -> Array:
    """By default an accelerator would round float32 factors to fewer bits."""
    dtype = ARRAYS.result_type(hidden, weight)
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
