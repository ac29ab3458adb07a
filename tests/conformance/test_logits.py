"""Functions of logits against float64, at widths that reach each kind of loop."""

import numpy as np
import pytest

import crossent
import reference
from backends import DTYPES
from compare import assert_relative, assert_rowwise, ulps

WIDTHS = [3, 37, 4500]  # Under a vector; vectors and a tail; several blocks.
TRANSFORMS = {
    "plain": {},
    "scaled": {"logit_scale": 0.7, "temperature": 1.9},
    "capped": {"logit_scale": 1.5, "softcap": 5.0, "temperature": 0.8},
}
ROWS = (3, 7)


def make_logits(width, dtype="float32", seed=0):
    """Some classes but never class 0 are masked, and in one row all the leading ones are."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((*ROWS, width))
    logits[0, 1, 1::2] = logits[1, 2, 1:-1] = -np.inf
    logits[2, 3, : width - 2] = logits[2, 4, 2:] = -np.inf
    return logits.astype(DTYPES[dtype])


def make_labels(logits, seed=0):
    scores = np.random.default_rng(seed).random(logits.shape) * np.isfinite(logits)
    return scores.argmax(-1)


def make_upstream(shape, dtype, count=1):
    rng = np.random.default_rng(5)
    return [rng.uniform(-1, 2, shape).astype(dtype) for _ in range(count)]


def loss_options(name, logits):
    rng = np.random.default_rng(1)
    weights = rng.uniform(-0.5, 2, ROWS) * (rng.random(ROWS) > 0.2)
    class_weights = rng.uniform(-0.2, 2, logits.shape[-1])
    return {
        "default": {},
        "weights": {"weights": weights, "reduction": "none", "base": 2},
        "class_weights": {"class_weights": class_weights},
        "smoothing": {"label_smoothing": 0.1, "z_loss": 1e-3, "reduction": "sum"},
        "normalizer": {"normalizer": 11, "ignore_index": 0, "weights": weights > 0},
        "everything": {
            "weights": abs(weights),
            "class_weights": abs(class_weights),
            "label_smoothing": 0.2,
            "z_loss": 1e-2,
            **TRANSFORMS["capped"],
        },
    }[name]


def check_loss(backend, logits, targets, **options):
    (expected,), (gradient,) = reference.evaluate(
        reference.softmax_cross_entropy, [logits], targets, **options
    )
    loss = backend.call(crossent.softmax_cross_entropy, logits, targets, **options)
    assert loss.dtype == (np.float64 if logits.dtype == np.float64 else np.float32)
    assert_relative(loss, expected)
    loss, found = backend.call(crossent.softmax_cross_entropy_and_grad, logits, targets, **options)
    assert found.dtype == logits.dtype
    assert_relative(loss, expected)
    assert_rowwise(found, gradient)
    if backend.has_autograd:
        upstream = make_upstream(expected.shape, loss.dtype)
        arguments = {"arrays": [logits], "targets": targets, "upstream": upstream, **options}
        _, (gradient,) = reference.evaluate(reference.softmax_cross_entropy, **arguments)
        _, (found,) = backend.gradients(crossent.softmax_cross_entropy, **arguments)
        assert_rowwise(found, gradient)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "options", ["default", "weights", "class_weights", "smoothing", "normalizer", "everything"]
)
def test_loss_with_labels(backend, options, width):
    logits = make_logits(width)
    labels, options = make_labels(logits), loss_options(options, logits)
    labels[0, 0] = labels[1, 5] = options.get("ignore_index", -100)
    logits[0, 0] = np.nan
    check_loss(backend, logits, labels, **options)


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize("options", ["weights", "class_weights", "everything"])
def test_loss_with_soft_targets(backend, options, width):
    logits = make_logits(width)
    targets = np.random.default_rng(2).random(logits.shape) * np.isfinite(logits) / width
    check_loss(backend, logits, targets.astype(np.float32), **loss_options(options, logits))


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_loss_in_other_types(backend, dtype, width):
    logits = make_logits(width, dtype)
    check_loss(backend, logits, make_labels(logits).astype(np.int32), reduction="none")


def test_integer_one_hot_targets_match_their_indices(backend):
    logits = make_logits(37)
    labels, options = make_labels(logits), loss_options("everything", logits)
    by_index = backend.call(crossent.softmax_cross_entropy, logits, labels, **options)
    one_hot = np.eye(37, dtype=np.int64)[labels]
    assert_relative(
        backend.call(crossent.softmax_cross_entropy, logits, one_hot, **options), by_index
    )


@pytest.mark.parametrize("soft", [False, True])
def test_shift_moves_targets_and_weights(backend, soft):
    rng = np.random.default_rng(3)
    logits = rng.standard_normal((*ROWS, 5)).astype(np.float32)
    logits[:, -1] = np.nan
    targets = rng.random(logits.shape).astype(np.float32) if soft else rng.integers(5, size=ROWS)
    if not soft:
        targets[:, 0], targets[1, 3] = 77, -100  # The first label is never predicted.
    check_loss(backend, logits, targets, shift=True, weights=rng.random(ROWS), reduction="none")
    check_loss(backend, logits, targets, shift=True)


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "softmax_entropy"])
def test_function_of_logits(backend, name, transform, width):
    logits = make_logits(width)
    options = TRANSFORMS[transform] | (
        {"base": 2} if transform == "scaled" and name != "softmax" else {}
    )
    found = backend.call(getattr(crossent, name), logits, **options)
    (upstream,) = make_upstream(found.shape, np.float32)
    upstream *= np.isfinite(found)
    arguments = {"arrays": [logits], "upstream": [upstream], **options}
    (expected,), (gradient,) = reference.evaluate(getattr(reference, name), **arguments)
    assert_relative(found, expected)
    if backend.has_autograd:
        _, (found,) = backend.gradients(getattr(crossent, name), **arguments)
        assert_rowwise(found, gradient, axis=None)


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize(("dtype", "transform"), [("float32", "plain"), ("float64", "capped")])
def test_token_stats(backend, dtype, transform, width):
    logits = make_logits(width, dtype)
    logits[1, 0, [5, 20, -1]] = 9.0  # The first of equal peaks is the argmax.
    labels = make_labels(logits)
    labels[0, 0], logits[0, 0] = -100, np.nan
    upstream = make_upstream(ROWS, dtype, 3)
    arguments = {
        "arrays": [logits],
        "targets": labels,
        "upstream": upstream,
        **TRANSFORMS[transform],
    }
    expected, (gradient,) = reference.evaluate(reference.token_stats, **arguments)
    found = backend.call(crossent.token_stats, logits, labels, **TRANSFORMS[transform])
    for actual, wanted in zip(found[:3], expected, strict=False):
        assert_relative(actual, wanted)
    np.testing.assert_array_equal(found[3], expected[3])
    if backend.has_autograd:
        assert_rowwise(backend.gradients(crossent.token_stats, **arguments)[1][0], gradient)


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize(
    "options", [{}, {"p_softcap": 4.0, "q_logit_scale": 0.5, "temperature": 2.0}]
)
def test_kl_divergence(backend, options, width):
    p, q = make_logits(width), make_logits(width, seed=1)
    q[2, 3], q[2, 4] = q[0, 0], q[0, 0]  # q may allow what p rules out.
    arguments = {"arrays": [p, q], "upstream": make_upstream(ROWS, np.float32), **options}
    (expected,), gradients = reference.evaluate(reference.softmax_kl_divergence, **arguments)
    found = backend.call(crossent.softmax_kl_divergence, p, q, **options)
    assert_relative(found, expected, rtol=1e-6, atol=1e-6)
    if backend.has_autograd:
        _, found = backend.gradients(crossent.softmax_kl_divergence, **arguments)
        for actual, gradient in zip(found, gradients, strict=True):
            assert_rowwise(actual, gradient, axis=None)


@pytest.mark.parametrize("width", WIDTHS)
def test_kl_divergence_at_its_ends(backend, width):
    p = make_logits(width)
    assert not backend.call(crossent.softmax_kl_divergence, p, p).any()
    nearly = backend.call(crossent.softmax_kl_divergence, p, p + np.float32(1e-3))
    assert np.all((nearly >= 0) & (nearly < 1e-6))
    # q rules out the first or the last class, which p allows, if barely.
    p = np.zeros((3, width), np.float32)
    p[0, 0] = p[1, -1] = -500
    q = np.where(p < 0, -np.inf, p)
    q[2, width // 2] = np.nan
    np.testing.assert_array_equal(
        backend.call(crossent.softmax_kl_divergence, p, q), [np.inf, np.inf, np.nan]
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("transform", ["plain", "capped"])
def test_a_row_without_a_distribution_is_nan_alone(backend, transform, width):
    logits = np.zeros((7, width), np.float32)
    logits[0, 0] = logits[1, -1] = logits[5, 0] = np.nan
    logits[2, 0] = logits[3, -1] = logits[5, -1] = np.inf
    logits[4] = -np.inf
    options, labels = TRANSFORMS[transform], np.ones(7, np.int64)
    expected = [np.nan, np.nan, np.inf, np.inf, -np.inf, np.nan, np.log(width)]
    assert_relative(backend.call(crossent.logsumexp, logits, **options), expected)
    loss = crossent.softmax_cross_entropy_and_grad
    for result in (
        backend.call(crossent.softmax, logits, **options),
        backend.call(crossent.log_softmax, logits, **options),
        backend.call(crossent.softmax_entropy, logits, **options),
        *backend.call(loss, logits, labels, reduction="none", **options),
    ):
        assert np.isnan(result[:6]).all()
        assert np.isfinite(result[6]).all()


@pytest.mark.parametrize("width", WIDTHS)
def test_masked_targets(backend, width):
    logits = np.zeros((1, width), np.float32)
    logits[0, -1] = -np.inf
    expected = np.append(np.full(width - 1, 1 / (width - 1)), -1.0)
    for targets in (np.array([width - 1]), np.eye(width, dtype=np.float32)[-1:]):
        loss, gradient = backend.call(crossent.softmax_cross_entropy_and_grad, logits, targets)
        assert loss == np.inf
        assert_relative(gradient[0], expected)
    fully_smoothed = backend.call(
        crossent.softmax_cross_entropy, logits, targets, label_smoothing=1
    )
    assert_relative(fully_smoothed, np.log(width - 1))


@pytest.mark.parametrize("label", [-1, 37, 2**32 + 1])
def test_a_bad_label_is_never_wrapped(backend, label):
    logits, labels = np.zeros((2, 2, 37), np.float32), np.array([[0, 1], [label, 2]])
    function = crossent.softmax_cross_entropy_and_grad
    if backend.raises_on_bad_labels:
        with pytest.raises(ValueError, match=rf"{label} at position \(1, 0\)"):
            backend.call(function, logits, labels)
    else:
        loss, gradient = backend.call(function, logits, labels, reduction="none")
        np.testing.assert_array_equal(np.isnan(loss), labels == label)
        np.testing.assert_array_equal(np.isnan(gradient).all(-1), labels == label)
    unweighted = backend.call(
        crossent.softmax_cross_entropy, logits, labels, weights=labels != label
    )
    assert_relative(unweighted, np.log(37))


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_any_axis(backend, axis):
    logits = make_logits(70)
    labels, moved = make_labels(logits), np.ascontiguousarray(np.moveaxis(logits, -1, axis))
    (loss,), (gradient,) = reference.evaluate(reference.softmax_cross_entropy, [logits], labels)
    found = backend.call(crossent.softmax_cross_entropy_and_grad, moved, labels, axis=axis)
    assert_relative(found[0], loss)
    assert_rowwise(found[1], np.moveaxis(gradient, -1, axis), axis=axis)
    (entropy,), _ = reference.evaluate(reference.softmax_entropy, [logits])
    assert_relative(backend.call(crossent.softmax_entropy, moved, axis=axis), entropy)


def test_no_rows(backend):
    logits, labels = np.zeros((0, 5), np.float32), np.zeros(0, np.int64)
    loss, gradient = backend.call(crossent.softmax_cross_entropy_and_grad, logits, labels)
    assert (loss, gradient.shape) == (0, (0, 5))
    assert backend.call(crossent.softmax_entropy, logits).shape == (0,)


def hard_rows(width, rng):
    """Flat, wide, confident, offset and tied rows, and one with a constant background."""
    rows = rng.standard_normal((8, width)) * np.array([[0.01, 1, 4, 12, 1, 1, 3, 0]]).T
    rows[4, rng.integers(width)] += 25
    rows[5, rng.integers(width)] += 60
    rows[6] = rows[6].round() + 3000.3
    rows[7, rng.integers(width, size=2)] = 17.1, 16.3
    return rows.astype(np.float32)


def worst_ulps(call, logits, rng, smallest=0.0):
    """Probabilities below `smallest` may come back as 0."""
    gaps = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    leader = np.arange(logits.shape[-1]) == logits.argmax(-1)[:, None]
    log_p = gaps - np.log1p(np.where(leader, 0, np.exp(gaps)).sum(-1, keepdims=True))
    p = call(crossent.softmax, logits)
    errors = {
        "softmax": ulps(p, np.where((p == 0) & (np.exp(log_p) < smallest), 0, np.exp(log_p))),
        "log_softmax": ulps(call(crossent.log_softmax, logits), log_p),
        "entropy": ulps(call(crossent.softmax_entropy, logits), -(np.exp(log_p) * log_p).sum(-1)),
    }
    for name, labels in (
        ("right", logits.argmax(-1)),
        ("any", rng.integers(logits.shape[-1], size=len(logits))),
    ):
        loss = call(crossent.softmax_cross_entropy, logits, labels, reduction="none")
        errors[f"loss, {name} label"] = ulps(loss, -log_p[np.arange(len(logits)), labels])
    return errors


def test_float32_is_within_8_ulp(backend):
    rng = np.random.default_rng(4)
    for width in backend.exact_widths:
        errors = worst_ulps(backend.call, hard_rows(width, rng), rng, backend.flushes_below)
        assert max(errors.values()) <= 8, (width, errors)


@pytest.mark.parametrize("width", [2, 200, 70_000])
def test_subnormal_terms_keep_their_digits(backend, width):
    if not backend.lifts_exponentials:
        pytest.skip("a framework's own exp gives subnormal numbers few digits, or none")
    logits = np.zeros((30 if width < 1000 else 4, width), np.float32)
    logits[:, 1] = np.linspace(85, 115, len(logits))
    errors = worst_ulps(backend.call, logits, np.random.default_rng(0))
    assert max(errors.values()) <= 8, errors


@pytest.mark.parametrize(("classes", "size"), [(10, 1.5e-4), (10, 1e-2), (50_000, 1.5e-4)])
def test_the_divergence_of_nearly_equal_logits(backend, classes, size):
    rng = np.random.default_rng(0)
    p = 2 * rng.standard_normal((3, classes), np.float32)
    q = p + size * rng.standard_normal(p.shape, np.float32)
    (expected,), _ = reference.evaluate(reference.softmax_kl_divergence, [p, q])
    assert_relative(backend.call(crossent.softmax_kl_divergence, p, q), expected, 1e-2)


@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_the_divergence_where_one_class_holds_half_the_mass(backend, spread):
    """Every block's sums are rescaled by a large step, which must cost no digits."""
    rng, classes = np.random.default_rng(0), min(40_000, backend.widest)
    p, q = (spread * rng.standard_normal((2, 9, classes)) + rng.random((2, 9, 1))).astype("f4")
    for logits in p, q:
        logits[:, -3] += np.log(classes) + rng.standard_normal(9)
    (expected,), _ = reference.evaluate(reference.softmax_kl_divergence, [p, q])
    found = backend.call(crossent.softmax_kl_divergence, p, q)
    assert_relative(found, expected, rtol=1e-6, atol=1e-6)


def test_a_row_of_masks_that_is_not_used_has_no_gradient(autograd):
    logits = np.array([[0.0, 0.0], [-np.inf, -np.inf]])
    _, (found,) = autograd.gradients(lambda x: crossent.logsumexp(x)[0], [logits])
    assert_relative(found, [[0.5, 0.5], [0, 0]])
