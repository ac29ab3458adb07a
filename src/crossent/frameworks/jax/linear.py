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
_COPIES = 3
"""Arrays the size of a chunk's logits that are allowed for: logits, exponentials and gradient."""


def scan(
    inputs: Named, measures: tuple[str, ...], gradients: tuple[str, ...], workspace: int
) -> Named:
    """See `Framework.run_linear`. Gradients are left in the type of their sums."""
    dtype = ARRAYS.result_type(
        *[inputs[name] for name in inputs if name.endswith(("hidden", "weight"))]
    )
    rows = inputs["hidden"].shape[:-1]
    inputs = {"counted": jnp.ones_like(inputs["hidden"], bool, rows)} | inputs
    per_row = {
        name: value
        for name, value in inputs.items()
        if name in _HIDDEN or (name not in (*_HEAD, "class_weights") and value.shape == rows)
    }
    shared = {name: inputs[name] for name in inputs if name not in (*per_row, *_HEAD)}
    head = {name: inputs[name].astype(dtype) for name in _HEAD if name in inputs}
    chunks = _Chunks(rows, _most_rows(inputs, dtype.dtype.itemsize, workspace))

    def logits_of(side: str, counted: Array, layer: Named) -> Array:
        hidden = jnp.where(counted[:, None], layer[side + "hidden"], 0.0)
        logits = _logits(hidden, inputs[side + "weight"], layer[side + "weight"])
        return logits + layer[side + "bias"] if side + "bias" in layer else logits

    def step(sums: Named, chunk: Named) -> tuple[Named, Named]:
        layer = head | {name: chunk[name] for name in _HIDDEN if name in chunk}
        given = shared | {name: chunk[name] for name in chunk if name not in _HIDDEN}
        upstream = {name[2:]: given.pop(name) for name in list(given) if name[:2] == "d_"}

        def measure(wanted: Named) -> Named:
            logits = {
                name.replace("hidden", "logits"): logits_of(
                    name[:-6], given["counted"], layer | wanted
                )
                for name in _HIDDEN
                if name in layer
            }
            return differentiable(given | logits, Task(measures))

        if not gradients:
            return sums, measure({})
        results, backward = jax.vjp(measure, {name: layer[name] for name in gradients})
        (found,) = backward(
            {
                name: jnp.zeros_like(value) + upstream[name].astype(dtype)
                for name, value in results.items()
            }
        )
        by_row = {f"{name}_gradient": found[name] for name in found if name in _HIDDEN}
        return {name: sums[name] + found[name] for name in sums}, results | by_row

    zeros = {name: jnp.zeros_like(head[name]) for name in gradients if name in head}
    chunked = {name: chunks.cut(value) for name, value in per_row.items()}
    sums, results = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), zeros, chunked)
    return {name: chunks.join(value) for name, value in results.items()} | {
        f"{name}_gradient": value for name, value in sums.items()
    }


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


def _most_rows(inputs: Named, item_size: int, workspace: int) -> int:
    weights = [inputs[name] for name in ("weight", "q_weight") if name in inputs]
    row = sum(_COPIES * item_size * (weight.shape[0] + weight.shape[1]) for weight in weights)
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
