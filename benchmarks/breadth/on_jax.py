"""JAX arrays under `jit`, beside optax and `jax.nn`."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import crossent
from benchmarks.breadth.cases import Case, Pair, draw_shapes


def loss(x, y):
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


def sequence_loss(steps, tokens, mask):
    each = optax.softmax_cross_entropy_with_integer_labels(steps, tokens)
    return (each * mask).sum() / jnp.maximum(mask.sum(), 1)


def entropy(x):
    log_p = jax.nn.log_softmax(x)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def token_stats(x, y):
    picked = -optax.softmax_cross_entropy_with_integer_labels(x, y)
    return picked, entropy(x), jax.nn.logsumexp(x, -1), x.argmax(-1)


def divergence(x, other):
    log_p, log_q = jax.nn.log_softmax(x), jax.nn.log_softmax(other)
    return optax.losses.kl_divergence_with_log_targets(log_q, log_p)


PAIRS = {
    "loss": Pair(crossent.softmax_cross_entropy, loss),
    "loss, soft targets": Pair(
        crossent.softmax_cross_entropy, lambda x, p: optax.softmax_cross_entropy(x, p).mean()
    ),
    "sequence_loss": Pair(crossent.sequence_loss, sequence_loss),
    "token_stats": Pair(crossent.token_stats, token_stats),
    "softmax": Pair(crossent.softmax, lambda x: jax.nn.softmax(x)),
    "log_softmax": Pair(crossent.log_softmax, lambda x: jax.nn.log_softmax(x)),
    "logsumexp": Pair(crossent.logsumexp, lambda x: jax.nn.logsumexp(x, -1)),
    "softmax_entropy": Pair(crossent.softmax_entropy, entropy),
    "softmax_kl_divergence": Pair(crossent.softmax_kl_divergence, divergence),
    "information": Pair(crossent.information, lambda p: -jnp.log(p)),
    "entropy": Pair(crossent.entropy, lambda p: -(p * jnp.log(p)).sum(-1)),
    "cross_entropy": Pair(crossent.cross_entropy, lambda p, q: -(p * jnp.log(q)).sum(-1)),
    "kl_divergence": Pair(crossent.kl_divergence, lambda p, q: (p * jnp.log(p / q)).sum(-1)),
}


def with_gradient(line: Callable) -> Callable:
    def step(upstream, first, *others):
        found, backward = jax.vjp(lambda x: jax.tree.leaves(line(x, *others))[0], first)
        return found, backward(upstream)

    return step


def as_on_an_accelerator(line: Callable) -> Callable:
    """An exported function holds the portable formulas, as a GPU's or a TPU's does."""
    return lambda *arrays: jax.export.export(jax.jit(line))(*arrays).call(*arrays)


def compiled(line: Callable, arrays: list[jax.Array]) -> Callable[[], object]:
    jitted = jax.jit(line)
    return lambda: jax.block_until_ready(jitted(*arrays))


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for data in draw_shapes(rng):
        for job, pair in PAIRS.items():
            arrays = [*map(jnp.asarray, pair.inputs(data))]
            like = jax.tree.leaves(jax.eval_shape(pair.peer, *arrays))[0]
            upstream = jax.random.uniform(jax.random.key(0), like.shape)
            for name, (ours, peer), given in (
                (job, pair[:2], arrays),
                (f"{job}, gradient", map(with_gradient, pair[:2]), [upstream, *arrays]),
            ):
                theirs = compiled(peer, given)
                yield Case("JAX", name, data.label, compiled(ours, given), theirs)
                if job in ("loss", "softmax"):
                    portable = compiled(as_on_an_accelerator(ours), given)
                    yield Case("JAX, portable", name, data.label, portable, theirs)
