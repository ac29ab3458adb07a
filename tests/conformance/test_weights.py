"""Weights of 0, weights that cancel, and derivatives by weights."""

import numpy as np
import pytest

import crossent
import reference
from compare import assert_relative, assert_rowwise

LN2 = np.log(2)


def by_weights(function, *options):
    return lambda weights, logits, labels, **more: function(
        logits, labels, *options, weights=weights, **more
    )


def test_a_weight_of_0_has_a_derivative(autograd):
    logits, labels, weights = np.zeros((2, 2)), np.array([0, 1]), np.array([1.0, 0.0])
    function = by_weights(crossent.softmax_cross_entropy)
    _, (found,) = autograd.gradients(function, [weights], logits, labels, reduction="sum")
    assert_relative(found, [LN2, LN2])
    arrays = [array[None] for array in (weights, logits, labels)]
    function = by_weights(crossent.sequence_loss)
    flags = {"average_across_timesteps": False, "average_across_batch": False}
    _, (found,) = autograd.gradients(function, arrays[:1], *arrays[1:], **flags)
    assert_relative(found, [[LN2, LN2]])


def test_that_derivative_is_0_where_the_loss_is_not_finite(autograd):
    logits = np.array([[0, 0], [np.nan, 0], [0, -np.inf], [1, 2], [1, 2]])
    labels, weights = np.array([0, 1, 1, 7, -100]), np.array([1.0, 0, 0, 0, 0])
    _, found = autograd.gradients(
        by_weights(crossent.softmax_cross_entropy), [weights, logits], labels, reduction="sum"
    )
    assert_relative(found[0], [LN2, 0, 0, 0, 0])
    assert_relative(found[1], [[-0.5, 0.5]] + [[0, 0]] * 4)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("soft", [False, True])
def test_the_derivative_by_class_weights(autograd, soft, smoothing):
    rng = np.random.default_rng(0)
    logits, class_weights = rng.standard_normal((6, 4)), np.array([0.5, 0.0, 2.0, 1.0])
    targets = rng.dirichlet(np.ones(4), 6) if soft else np.array([0, 1, 1, 2, 3, -100])

    def loss(lib):
        return lambda weights, *arrays: lib.softmax_cross_entropy(
            *arrays, class_weights=weights, label_smoothing=smoothing
        )

    _, (expected,) = reference.evaluate(loss(reference), [class_weights], logits, targets)
    _, (found,) = autograd.gradients(loss(crossent), [class_weights], logits, targets)
    assert_rowwise(found, expected)


@pytest.mark.parametrize("name", ["weights", "class_weights"])
def test_weights_that_cancel_have_no_mean(backend, name):
    arguments = np.array([[0.0, 1.0], [0.0, 3.0]]), np.array([0, 1])
    options = {name: np.array([1.0, -1.0])}
    if backend.raises_on_bad_labels:
        with pytest.raises(ValueError, match="cancel to 0"):
            backend.call(crossent.softmax_cross_entropy, *arguments, **options)
    else:
        assert np.isnan(backend.call(crossent.softmax_cross_entropy, *arguments, **options))
    assert backend.call(crossent.softmax_cross_entropy, *arguments, **{name: np.zeros(2)}) == 0


def test_narrow_class_weights_cost_a_float64_loss_no_digits(backend):
    rng = np.random.default_rng(1)
    logits, labels = rng.standard_normal((9, 300)), rng.integers(300, size=9)
    options = {"class_weights": rng.random(300, np.float32), "label_smoothing": 0.3}
    (expected,), _ = reference.evaluate(
        reference.softmax_cross_entropy, [logits], labels, **options
    )
    assert_relative(
        backend.call(crossent.softmax_cross_entropy, logits, labels, **options), expected
    )
