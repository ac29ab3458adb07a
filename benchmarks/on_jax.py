"""JAX on its default device: a linear layer's loss, or with `logits` the sizes that suit a GPU."""

import sys
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import crossent
from benchmarks.timing import print_table, race

LAYER = 4_096, 768, 50_257
LOGITS = (8192, 32_000, "float32"), (8192, 50_257, "bfloat16"), (1 << 20, 100, "float32")


def optax_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def plain_linear_loss(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return optax_loss(hidden @ weight.T, labels)


def wait_for(function, *arrays: jax.Array) -> object:
    return jax.block_until_ready(function(*arrays))


def logits_rows(rounds: int) -> Iterator[list[str]]:
    losses = crossent.softmax_cross_entropy, lambda x, y: optax_loss(x.astype("float32"), y)
    for rows, classes, dtype in LOGITS:
        logits = 3 * jax.random.normal(jax.random.key(0), (rows, classes), dtype)
        labels = jax.random.randint(jax.random.key(1), (rows,), 0, classes)
        cells = [f"{rows:,} x {classes:,}, {dtype}"]
        for lines, arrays in (
            (losses, (logits, labels)),
            (map(jax.grad, losses), (logits, labels)),
            ((crossent.softmax, jax.nn.softmax), (logits,)),
        ):
            calls = {k: partial(wait_for, jax.jit(line), *arrays) for k, line in enumerate(lines)}
            found, expected = (call().astype("float32") for call in calls.values())
            assert abs(found - expected).max() <= 0.02 * abs(expected).max()
            ours, theirs = race(calls, rounds).values()
            cells.append(f"{theirs / ours:.2f}")
        yield cells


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


if __name__ == "__main__" and sys.argv[1:] == ["logits"]:
    title = f"The peer's time over crossent's, on {jax.devices()[0].device_kind}"
    print_table(title, ["logits", "loss", "gradient", "softmax"], logits_rows(5))
elif __name__ == "__main__":
    title = "linear_cross_entropy and both gradients, {:,} x {:,} x {:,}".format(*LAYER)
    print_table(title, ["", "crossent", "plain", "ratio"], linear_rows(1))
