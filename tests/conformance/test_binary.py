"""The binary cross-entropy, against mpmath and a textbook formula in float64."""

import mpmath
import numpy as np
import pytest

import crossent
import reference
from backends import DTYPES
from compare import assert_relative, assert_rowwise, ulps

LOSS, BOTH = crossent.sigmoid_cross_entropy, crossent.sigmoid_cross_entropy_and_grad
EVERY_OPTION = {"label_smoothing": 0.1, "focal_gamma": 1.5, "focal_alpha": 0.3, "base": 2}


def inputs(shape, dtype=np.float32):
    rng = np.random.default_rng(len(shape))
    return np.array(3 * rng.standard_normal(shape), dtype), np.array(rng.random(shape), dtype)


def check(backend, logits, targets, **options):
    (loss,), (gradient,) = reference.evaluate(
        reference.sigmoid_cross_entropy, [logits], targets, **options
    )
    found = backend.call(BOTH, logits, targets, **options)
    assert found[1].dtype == logits.dtype
    assert_relative(found[0], loss)
    assert_rowwise(found[1], gradient, axis=None)


def test_within_8_ulp(backend):
    rng = np.random.default_rng(0)
    sizes = np.concatenate([rng.uniform(0, 87, 1500), np.exp(rng.uniform(-30, 3, 500)), [0, 1e30]])
    logits = np.float32(sizes * rng.choice([-1, 1], len(sizes)))
    targets = rng.random(len(sizes)) < 0.5
    logits[-1], targets[-1] = 1e30, False
    wrong = [mpmath.mpf(float(z)) * (-1 if t else 1) for z, t in zip(logits, targets, strict=True)]
    with mpmath.workdps(40):
        exact = np.array([float(mpmath.log1p(mpmath.exp(-abs(z))) + max(z, 0)) for z in wrong])
        derivatives = np.array([float(mpmath.sigmoid(z)) for z in wrong]) * np.where(targets, -1, 1)
    losses, gradient = backend.call(BOTH, logits, targets, reduction="none")
    assert max(ulps(losses, exact), ulps(gradient, derivatives)) <= 8
    confident = exact < 1e-6
    for kept in confident, exact < 100:
        mean, gradient = backend.call(BOTH, logits[kept], np.float32(targets[kept]))
        assert ulps(mean, exact[kept].mean()) <= 8
        expected = derivatives[kept] / kept.sum()
        normal = abs(expected) > 1e-37
        assert ulps(gradient[normal], expected[normal]) <= 8


@pytest.mark.parametrize("shape", [(), (7,), (33, 1), (5, 700), (3, 1, 9, 11), (70_001,)])
def test_any_shape(backend, shape):
    logits, targets = inputs(shape)
    check(backend, logits, np.where(targets < 0.1, -100, targets).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "stored"), [("float64", "int64"), ("bfloat16", "bool"), ("float16", "uint8")]
)
def test_types(backend, dtype, stored):
    logits, targets = inputs((6, 37))
    check(backend, logits.astype(DTYPES[dtype]), (targets < 0.5).astype(stored), reduction="sum")


@pytest.mark.parametrize(
    ("weights", "positive_weight", "reduction"),
    [
        ((2, 3, 4, 5), (5,), "mean"),
        ((2, 1, 1, 1), (3, 1, 1), "none"),
        ((4, 5), (), "mean"),
        ((2, 1, 4, 5), (2, 3, 4, 5), "sum"),
    ],
)
def test_broadcast_weights_with_every_option(backend, weights, positive_weight, reduction):
    logits, targets = inputs((2, 3, 4, 5))
    targets[0, 0, 0, :2] = -100
    factors = [np.array(0.5 + inputs(shape)[1]) for shape in (weights, positive_weight)]
    factors[0].flat[0] = 0
    options = EVERY_OPTION | {"reduction": reduction}
    check(backend, logits, targets, weights=factors[0], positive_weight=factors[1], **options)
    if not backend.has_autograd:
        return

    def by_all(library):
        return lambda z, t, w, p: library.sigmoid_cross_entropy(
            z, t, weights=w, positive_weight=p, **options
        )

    arrays = [logits, targets, *factors]
    upstream = [inputs(logits.shape)[1]] if reduction == "none" else None
    _, expected = reference.evaluate(by_all(reference), arrays, upstream=upstream)
    _, found = backend.gradients(by_all(crossent), arrays, upstream=upstream)
    for actual, gradient in zip(found, expected, strict=True):
        assert_rowwise(actual, gradient, axis=None)


def test_numbers_as_positive_weight_and_normalizer(backend):
    logits, targets = inputs((40,))
    check(backend, logits, targets < 0.5, positive_weight=3, normalizer=7, focal_gamma=2)


@pytest.mark.parametrize("options", [{}, {"focal_gamma": 0.5}])
def test_infinite_logits_and_nan(backend, options):
    logits = np.float32([np.inf, -np.inf, np.inf, -np.inf, np.nan, 0, 200])
    targets = np.float32([1, 0, 0, 1, 1, np.nan, 1])
    losses, gradient = backend.call(BOTH, logits, targets, reduction="none", **options)
    assert_relative(losses, [0, 0, np.inf, np.inf, np.nan, np.nan, 0])
    assert_relative(gradient, [0, 0, 1, -1, np.nan, np.nan, 0])


def test_confident_focal_loss(backend):
    logits, options = np.float32([20, -40]), {"focal_gamma": 0.5, "reduction": "none"}
    losses, gradient = backend.call(BOTH, logits, np.array([True, False]), **options)
    assert_relative(losses, np.exp([-30, -60]))
    assert_relative(gradient, np.exp([-30, -60]) * [-1.5, 1.5])


def test_elements_that_do_not_count_may_hold_anything(backend):
    logits, targets = np.float32([0, np.nan, np.inf, np.nan]), np.float32([1, 255, 7, np.nan])
    options = {"weights": np.float32([2, np.nan, 0, 0]), "ignore_index": 255}
    loss, gradient = backend.call(BOTH, logits, targets, **options)
    assert_relative(loss, np.log(2))
    assert_relative(gradient, [-0.5, 0, 0, 0])
    loss, gradient = backend.call(BOTH, logits[1:2], targets[1:2], ignore_index=255)
    assert (loss, gradient) == (0, 0)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_no_elements(backend, shape):
    loss, gradient = backend.call(BOTH, *inputs(shape), weights=np.ones(shape[-1], np.float32))
    assert (loss, gradient.shape) == (0, shape)


@pytest.mark.parametrize(
    ("targets", "weights", "message"),
    [
        ([[0, 1], [2, 1]], None, r"label out of range: 2 at position \(1, 0\).*ignore_index=-100"),
        ([[-1, 1], [-0.5, 1]], [[0], [1]], r"-0.5 at position \(1, 0\)"),
        ([[0, 1], [0, 1]], [[1, -1], [1, -1]], "cancel to 0"),
    ],
)
def test_bad_values(backend, targets, weights, message):
    arrays = np.zeros((2, 2), np.float32), np.float32(targets)
    options = {} if weights is None else {"weights": np.float32(weights)}
    if not backend.raises_on_bad_labels:
        assert np.isnan(backend.call(LOSS, *arrays, **options))
        return
    with pytest.raises(ValueError, match=message):
        backend.call(LOSS, *arrays, **options)
