"""What only TensorFlow has: AutoGraph, sizes known only at run time, and variables."""

import numpy as np
import pytest
import tensorflow as tf

import crossent
import reference
from compare import assert_relative, assert_rowwise
from frameworks.traced import Graph, Xla

RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal((2, 3, 5), np.float32)
LABELS = RNG.integers(5, size=(2, 3), dtype=np.int32)
WEIGHTS = np.array([[1, 1, 0], [2, 1, 1]], np.float32)


@pytest.mark.parametrize("callback", [None, tf.nn.sparse_softmax_cross_entropy_with_logits])
def test_a_training_step_written_for_addons(callback, caplog):
    bias = tf.Variable(tf.zeros(5))
    specs = [([None, None, 5], tf.float32), ([None, None], tf.int32), ([None, None], tf.float32)]

    @tf.function(input_signature=[tf.TensorSpec(*spec) for spec in specs])
    def step(logits, targets, weights):
        with tf.GradientTape() as tape:
            loss = crossent.sequence_loss(
                logits + bias, targets, weights, softmax_loss_function=callback, name="loss"
            )
        assert loss.shape == ()
        return loss, tape.gradient(loss, bias)

    for time in 3, 2:
        logits, *others = (array[:, :time] for array in (LOGITS, LABELS, WEIGHTS))
        (loss,), (gradient,) = reference.evaluate(
            reference.softmax_cross_entropy, [logits], *others
        )
        found = step(logits, *others)
        assert_relative(found[0].numpy(), loss)
        assert_rowwise(found[1].numpy(), gradient.sum((0, 1)))
    assert "AutoGraph" not in caplog.text


def test_results_keep_the_sizes_that_are_known():
    def shapes(logits):
        assert crossent.softmax(logits).shape.as_list() == [None, 3, 5]
        assert crossent.softmax_entropy(logits).shape.as_list() == [None, 3]

    tf.function(shapes, autograph=False).get_concrete_function(tf.TensorSpec([None, 3, 5]))


@pytest.mark.parametrize("backend", [Graph(), Xla()], ids=lambda backend: backend.name)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("targets", LABELS[:, :1]),
        ("targets", LABELS.T),
        ("targets", LOGITS[:1]),
        ("weights", WEIGHTS[:1]),
        ("class_weights", np.ones(4)),
    ],
)
def test_unknown_sizes_never_broadcast(backend, name, value):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"shape.mismatch"):
        backend.call(crossent.softmax_cross_entropy, LOGITS, **{"targets": LABELS, name: value})


def test_variables_are_read_and_get_gradients():
    logits, weights = tf.Variable(LOGITS), tf.Variable(WEIGHTS + 1)
    with tf.GradientTape() as tape:
        loss = crossent.sequence_loss(logits, tf.Variable(LABELS), weights)

    def textbook(logits, weights):
        return reference.softmax_cross_entropy(logits, reference.wide(LABELS), weights)

    _, expected = reference.evaluate(textbook, [LOGITS, WEIGHTS + 1])
    for found, gradient in zip(tape.gradient(loss, [logits, weights]), expected, strict=True):
        assert_rowwise(found.numpy(), gradient)


def test_linear_functions_are_refused():
    with pytest.raises(NotImplementedError, match="form the logits"):
        crossent.linear_cross_entropy(tf.ones((1, 2)), tf.ones((3, 2)), [0])


def test_long_rows_are_summed_in_parts_under_xla():
    logits = 3 * RNG.standard_normal((2, 40_001), np.float32)
    (expected,), _ = reference.evaluate(reference.softmax_entropy, [logits])
    found = tf.function(crossent.softmax_entropy, jit_compile=True)(tf.constant(logits))
    assert_relative(found.numpy(), expected, rtol=1e-6)
