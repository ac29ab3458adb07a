"""The binary cross-entropy on arrays of any strides, in place, and without copies."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import special

import crossent
from allocations import peak_bytes

BOTH = crossent.sigmoid_cross_entropy_and_grad


def inputs(*shape):
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, np.float32), rng.random(shape) < 0.5


def expected(logits, targets, weights=1.0):
    z, weights = np.float64(logits), np.broadcast_to(weights, logits.shape)
    losses = np.logaddexp(0, np.where(targets, -z, z))
    return np.average(losses, weights=weights), (
        special.expit(z) - targets
    ) * weights / weights.sum()


@pytest.mark.parametrize("there", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_gradient_in_place(there, order):
    logits, targets = (array.transpose(order) for array in inputs(40, 300, 7))
    loss, gradient = expected(logits, targets)
    found = BOTH(given := there(logits), there(targets), out=given)
    assert found[1] is given
    assert float(found[0]) == pytest.approx(loss, rel=1e-6)
    np.testing.assert_allclose(logits, gradient, rtol=1e-5)


def test_each_loss_beside_a_gradient_in_place_and_nothing_written_if_refused():
    logits = np.float32([0, 0])
    for reduction in "none", "sum":
        with pytest.raises(ValueError, match="out of range"):
            BOTH(logits, [1, 2], reduction=reduction, out=logits)
    losses, _ = BOTH(logits, [1, 0], reduction="none", base=2, out=logits)
    np.testing.assert_allclose([losses, logits * np.log(4)], [[1, 1], [-1, 1]], rtol=1e-6)


@pytest.mark.parametrize("weights", [(), (50, 1, 1, 1), (4, 1, 1), (50, 1, 90, 100), (100,)])
def test_weights_and_bytes_are_read_where_they_lie(weights):
    logits, targets = inputs(50, 4, 90, 100)
    weights, out = np.asarray(1 + inputs(*weights)[0] ** 2), np.empty_like(logits)
    call = partial(BOTH, logits, targets.view(np.uint8), weights=weights, out=out)
    assert peak_bytes(call) < targets.nbytes / 10
    assert call()[0] == pytest.approx(expected(logits, targets, weights)[0], rel=1e-6)


def test_any_sequence_of_shapes_gives_each_its_own_answer():
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.choice([1, 3, 300, 600], 2).tolist()
        weights = 1 + inputs(*(rng.choice([1, size]) for size in shape))[0] ** 2
        found = BOTH(*inputs(*shape), weights=weights)
        for actual, value in zip(found, expected(*inputs(*shape), weights), strict=True):
            np.testing.assert_allclose(actual, value, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": [1, 0]}, r"targets has shape \(2,\), but logits of shape \(2, 1\)"),
        ({"weights": [1, 2]}, r"weights has shape \(2,\), which does not broadcast"),
        ({"positive_weight": np.ones((1, 2, 1))}, "does not broadcast"),
        ({"weights": [["a"], ["b"]]}, "weights must hold real numbers"),
        ({"focal_alpha": -1}, "focal_alpha must be a finite number from 0 to 1"),
        ({"normalizer": 2, "reduction": "sum"}, "the mean's denominator"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        crossent.sigmoid_cross_entropy([[2.0], [-1.0]], **{"targets": [[1], [0]]} | arguments)


def test_softmax_of_one_class_points_to_the_sigmoid():
    with pytest.raises(ValueError, match="use sigmoid_cross_entropy"):
        crossent.softmax_cross_entropy([[2.0], [-1.0], [0.5]], [[1.0], [0.0], [0.0]])


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_second_derivatives(gamma):
    def loss(logits):
        return crossent.sigmoid_cross_entropy(logits, [1, 0.3, 0, 1], focal_gamma=gamma)

    assert torch.autograd.gradgradcheck(
        loss, torch.tensor([0, 0, 3, -2.0]).double().requires_grad_()
    )
    for size in 30, 60, 87, 95, 110, np.inf:
        assert torch.func.hessian(loss)(torch.tensor([size, 1, -size, 1.0])).isfinite().all()
