"""A linear layer's loss in JAX, beside the plain version."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import crossent
from benchmarks.timing import print_table, race

LAYER = 4_096, 768, 50_257


def optax_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def plain_linear_loss(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return optax_loss(hidden @ weight.T, labels)


def wait_for(function, *arrays: jax.Array) -> object:
    return jax.block_until_ready(function(*arrays))


def linear_rows(rounds: int) -> Iterator[list[str]]:
    rng, (rows, width, classes) = np.random.default_rng(0), LAYER
    arrays = (
        jnp.asarray(rng.standard_normal((rows, width), np.float32)),
        jnp.asarray(rng.standard_normal((classes, width), np.float32) / 10),
        jnp.asarray(rng.integers(classes, size=rows)),
    )
    steps = {
        name: jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arrays).compile()
        for name, loss in {
            "crossent": crossent.linear_cross_entropy,
            "plain": plain_linear_loss,
        }.items()
    }
    ours, theirs = (step.memory_analysis().temp_size_in_bytes / 1e6 for step in steps.values())
    yield ["temporary memory, MB", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x"]
    calls = {name: partial(wait_for, step, *arrays) for name, step in steps.items()}
    ours, theirs = race(calls, rounds).values()
    yield ["time, s", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x"]


if __name__ == "__main__":
    title = "linear_cross_entropy and both gradients, {:,} x {:,} x {:,}".format(*LAYER)
    print_table(title, ["", "crossent", "plain", "ratio"], linear_rows(1))
