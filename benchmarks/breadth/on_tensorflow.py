"""TensorFlow's tensors, eagerly, in `tf.function` and under XLA."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import tensorflow as tf

import crossent
from benchmarks.breadth.cases import Case, Pair, draw_shapes


def sequence_loss(steps, tokens, mask):
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, steps)
    return tf.math.divide_no_nan(tf.reduce_sum(each * mask), tf.reduce_sum(mask))


def entropy(x):
    log_p = tf.nn.log_softmax(x)
    return -tf.reduce_sum(tf.exp(log_p) * log_p, -1)


PAIRS = {
    "sequence_loss": Pair(crossent.sequence_loss, sequence_loss),
    "loss, soft targets": Pair(
        crossent.softmax_cross_entropy,
        lambda x, p: tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(p, x)),
    ),
    "softmax": Pair(crossent.softmax, lambda x: tf.nn.softmax(x)),
    "softmax_entropy": Pair(crossent.softmax_entropy, entropy),
}
MODES = {
    "TensorFlow": lambda line: line,
    "tf.function": partial(tf.function, autograph=False),
    "TensorFlow XLA": partial(tf.function, autograph=False, jit_compile=True),
}


def with_gradient(line: Callable) -> Callable:
    def step(upstream, first, *others):
        with tf.GradientTape() as tape:
            tape.watch(first)
            found = line(first, *others)
        return found, tape.gradient(found, first, upstream)

    return step


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for data in draw_shapes(rng):
        for job, pair in PAIRS.items():
            tensors = [*map(tf.constant, pair.inputs(data))]
            upstream = tf.random.stateless_uniform(pair.peer(*tensors).shape, (0, 0))
            for interface, mode in MODES.items():
                # Inside a function of the user's, so that no options are bound at each call.
                calls = (partial(mode(lambda *a, f=f: f(*a)), *tensors) for f in pair[:2])
                yield Case(interface, job, data.label, *calls)
                calls = (partial(mode(with_gradient(f)), upstream, *tensors) for f in pair[:2])
                yield Case(interface, f"{job}, gradient", data.label, *calls)
