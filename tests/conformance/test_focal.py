"""`focal_gamma`."""

import numpy as np
import pytest

import crossent
import reference
from compare import assert_relative, assert_rowwise

RNG = np.random.default_rng(0)
OPTIONS = {"class_weights": RNG.uniform(0.5, 2, 40), "label_smoothing": 0.1, "softcap": 9.0}
OPTIONS["z_loss"] = 0.01


@pytest.mark.parametrize(("gamma", "options"), [(2.0, {}), (0.5, OPTIONS)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_against_the_textbook(backend, dtype, gamma, options):
    logits, labels = 3 * RNG.standard_normal((9, 40)).astype(dtype), RNG.integers(40, size=9)
    logits[np.arange(3), labels[:3]], labels[-1] = [8, 12, 14], -100
    options = options | {"focal_gamma": gamma}
    (loss,), (gradient,) = reference.evaluate(
        reference.softmax_cross_entropy, [logits], labels, **options
    )
    found = backend.call(crossent.softmax_cross_entropy_and_grad, logits, labels, **options)
    assert_relative(found[0], loss)
    assert_rowwise(found[1], gradient, axis=None)
    if backend.has_autograd:
        _, (found,) = backend.gradients(crossent.softmax_cross_entropy, [logits], labels, **options)
        assert_rowwise(found, gradient, axis=None)


def test_certain_confident_and_masked_labels(backend):
    logits = np.float32([[0, -np.inf], [20, 0], [-np.inf, 0]])
    options = {"focal_gamma": 0.5, "reduction": "none"}
    loss, gradient = backend.call(
        crossent.softmax_cross_entropy_and_grad, logits, np.zeros(3, int), **options
    )
    assert_relative(loss, [0, np.exp(-30), np.inf])
    assert_relative(gradient, [[0, 0], [-1.5 * np.exp(-30), 1.5 * np.exp(-30)], [-1, 1]])


def test_the_z_loss_of_a_confident_row_is_not_scaled(backend):
    options = {"z_loss": 0.01, "focal_gamma": 2}
    found = backend.call(crossent.softmax_cross_entropy, np.array([[10.0, 0]]), [0], **options)
    miss, surprisal = 1 / (1 + np.exp(10)), np.log1p(np.exp(-10))
    assert_relative(found, miss**2 * surprisal + 0.01 * (10 + surprisal) ** 2)


def test_of_a_linear_layer(layered):
    layer = [RNG.standard_normal(shape, np.float32) for shape in ((7, 4), (50, 4))]
    labels, textbook = (
        RNG.integers(50, size=7),
        reference.of_linear(reference.softmax_cross_entropy),
    )
    (loss,), gradients = reference.evaluate(textbook, layer, 0.0, labels, focal_gamma=2.0)
    found = layered.call(crossent.linear_cross_entropy_and_grad, *layer, labels, focal_gamma=2.0)
    assert_relative(found[0], loss)
    for actual, expected in zip(found[1], gradients, strict=False):
        assert_rowwise(actual, expected, axis=None)


def test_soft_targets_are_refused():
    with pytest.raises(ValueError, match="needs class indices"):
        crossent.softmax_cross_entropy([[0.0, 1.0]], [[0.5, 0.5]], focal_gamma=2)
