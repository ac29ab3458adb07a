"""The jitted loss beside optax, and a linear layer's loss beside the plain version."""

import argparse
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import crossent
from benchmarks.timing import print_table, race

SHAPES = [(1_000_000, 10), (131_072, 128), (16_384, 1_000), (2_048, 50_257)]
LAYER = 8_192, 768, 50_257


def optax_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def plain_linear_loss(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return optax_loss(hidden @ weight.T, labels)


def wait_for(function, *arrays: jax.Array) -> object:
    return jax.block_until_ready(function(*arrays))


def loss_rows(rounds: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    for rows, classes in SHAPES:
        logits = jnp.asarray(3 * rng.standard_normal((rows, classes), np.float32))
        labels = jnp.asarray(rng.integers(classes, size=rows))
        row = [f"{rows:,} x {classes:,}"]
        for job in jax.value_and_grad, lambda loss: loss:
            losses = {"crossent": crossent.softmax_cross_entropy, "optax": optax_loss}
            calls = {
                n: partial(wait_for, jax.jit(job(f)), logits, labels) for n, f in losses.items()
            }
            ours, theirs = race(calls, rounds).values()
            row += [f"{ours * 1e3:.3g} / {theirs * 1e3:.3g}", f"{ours / theirs:.2f}x"]
        yield row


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["loss", "linear"], help="loss, linear")
    parts = parser.parse_args().parts
    if "loss" in parts:
        header = ["shape", "loss and gradient, ms", "ratio", "loss alone, ms", "ratio"]
        print_table("crossent / optax, float32, under jit", header, loss_rows(15))
    if "linear" in parts:
        title = "linear_cross_entropy and both gradients, {:,} x {:,} x {:,}".format(*LAYER)
        print_table(title, ["", "crossent", "plain", "ratio"], linear_rows(2))
