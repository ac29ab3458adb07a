"""The linear functions against float64 logits, from one tile to many."""

import numpy as np
import pytest

import crossent
import reference
from backends import DTYPES
from compare import assert_relative, assert_rowwise

ROWS, HIDDEN, CLASSES = (3, 40), 8, 601
# One tile; several of whole rows; and tiles that cut the rows, so that statistics are merged.
WORKSPACES = [None, 330_000, 60_000]


@pytest.fixture(autouse=True)
def _needs_linear(backend):
    if not backend.has_linear:
        pytest.skip("this framework has no linear functions")


def make_layer(dtype="float32", hidden=HIDDEN, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (*ROWS, hidden), (CLASSES, hidden), (CLASSES,)
    return [(0.7 * rng.standard_normal(shape)).astype(DTYPES[dtype]) for shape in shapes]


def make_labels():
    labels = np.random.default_rng(1).integers(CLASSES, size=ROWS)
    labels[0, :9] = labels[2, -4:] = -100
    return labels


def with_bias(function):
    return lambda hidden, weight, bias, *a, **k: function(hidden, weight, *a, bias=bias, **k)


def with_nan_where_ignored(layer, labels):
    hidden = layer[0].copy()
    hidden[labels == -100] = np.nan
    return [hidden, *layer[1:]]


def assert_gradients(found, expected, layer):
    for actual, gradient, like in zip(found, expected, layer, strict=True):
        assert actual.dtype == like.dtype
        assert_rowwise(actual, gradient, axis=None)


def loss_options(name):
    rng = np.random.default_rng(2)
    everything = {
        "weights": rng.uniform(0, 2, ROWS) * (rng.random(ROWS) > 0.2),
        "class_weights": rng.uniform(0.5, 2, CLASSES),
        "label_smoothing": 0.1,
        "z_loss": 1e-3,
        "softcap": 6.0,
        "temperature": 0.9,
        "base": 2,
    }
    return {"default": {}, "everything": everything, "each_row": {"reduction": "none"}}[name]


@pytest.mark.parametrize("workspace", WORKSPACES)
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ("default", "float32"),
        ("everything", "float32"),
        ("each_row", "float64"),
        ("default", "bfloat16"),
    ],
)
def test_loss(backend, options, dtype, workspace):
    layer, labels, options = make_layer(dtype), make_labels(), loss_options(options)
    textbook = reference.of_linear(reference.softmax_cross_entropy)
    (expected,), gradients = reference.evaluate(textbook, layer, labels, **options)
    spoiled, tiled = with_nan_where_ignored(layer, labels), options | {"workspace": workspace}

    loss = backend.call(with_bias(crossent.linear_cross_entropy), *spoiled, labels, **tiled)
    assert_relative(loss, expected)
    loss, found = backend.call(
        with_bias(crossent.linear_cross_entropy_and_grad), *spoiled, labels, **tiled
    )
    assert_relative(loss, expected)
    assert_gradients(found, gradients, layer)
    assert not found[0][labels == -100].any()
    if backend.has_autograd:
        upstream = [np.random.default_rng(3).uniform(0.5, 3, loss.shape).astype(loss.dtype)]
        _, gradients = reference.evaluate(textbook, layer, labels, upstream=upstream, **options)
        function = with_bias(crossent.linear_cross_entropy)
        _, found = backend.gradients(function, spoiled, labels, upstream=upstream, **tiled)
        assert_gradients(found, gradients, layer)


@pytest.mark.parametrize("workspace", [None, 60_000])
def test_token_stats(backend, workspace):
    layer, labels = make_layer(), make_labels()
    layer[2][:300], labels = -np.inf, np.where(labels < 0, labels, labels // 2 + 300)
    upstream = list(np.random.default_rng(4).standard_normal((3, *ROWS), np.float32))
    options = {"targets": labels, "shift": True, "temperature": 0.7}
    textbook = reference.of_linear(reference.token_stats)
    expected, gradients = reference.evaluate(textbook, layer, upstream=upstream, **options)
    function = with_bias(crossent.linear_token_stats)
    found = backend.call(function, *layer, workspace=workspace, **options)
    for actual, wanted in zip(found[:3], expected, strict=False):
        assert_relative(actual, wanted)
    np.testing.assert_array_equal(found[3], expected[3])
    if backend.has_autograd:
        _, found = backend.gradients(
            function, layer, upstream=upstream, workspace=workspace, **options
        )
        assert_gradients(found, gradients, layer)


@pytest.mark.parametrize("workspace", [None, 150_000])
def test_kl_divergence(backend, workspace):
    layers = make_layer() + make_layer(hidden=5, seed=7)
    options = {"p_softcap": 4.0, "q_logit_scale": 0.5, "temperature": 2.0}
    upstream = [np.random.default_rng(5).standard_normal(ROWS, np.float32)]

    def textbook(ph, pw, pb, qh, qw, qb):
        return reference.softmax_kl_divergence(ph @ pw.T + pb, qh @ qw.T + qb, **options)

    def fused(ph, pw, pb, qh, qw, qb):
        function = crossent.linear_kl_divergence
        return function(ph, pw, qh, qw, p_bias=pb, q_bias=qb, workspace=workspace, **options)

    (expected,), gradients = reference.evaluate(textbook, layers, upstream=upstream)
    assert_relative(backend.call(fused, *layers), expected, rtol=1e-6, atol=1e-6)
    if backend.has_autograd:
        assert_gradients(backend.gradients(fused, layers, upstream=upstream)[1], gradients, layers)


def test_an_all_ignored_batch_gives_zeros(backend):
    labels = np.full(ROWS, -100)
    layer = with_nan_where_ignored(make_layer(), labels)
    loss, found = backend.call(with_bias(crossent.linear_cross_entropy_and_grad), *layer, labels)
    if backend.has_autograd:
        found += backend.gradients(with_bias(crossent.linear_cross_entropy), layer, labels)[1]
    assert loss == 0
    assert not any(gradient.any() for gradient in found)


def test_one_row_and_a_transposed_frozen_weight(backend):
    hidden, weight, _ = make_layer()
    hidden, weight, label = hidden[0, 0], np.asfortranarray(weight), np.array(5)
    textbook = reference.of_linear(reference.softmax_cross_entropy)
    (expected,), (gradient,) = reference.evaluate(textbook, [hidden], weight, 0.0, label)
    function = crossent.linear_cross_entropy_and_grad
    loss, found = backend.call(function, hidden, weight, label, wrt=["hidden"])
    assert_relative(loss, expected)
    assert_rowwise(found[0], gradient)
    assert found[1:] == (None, None)


def test_bad_arguments(backend):
    (hidden, weight, bias), labels = make_layer(), make_labels()
    with pytest.raises(ValueError, match=r"\(3, 40, 8\).*\(8, 601\)"):
        backend.call(crossent.linear_cross_entropy, hidden, weight.T, labels)
    with pytest.raises(ValueError, match=r"bias has shape \(600,\)"):
        backend.call(crossent.linear_cross_entropy, hidden, weight, labels, bias=bias[1:])
    with pytest.raises(ValueError, match=r"workspace is 10 bytes.*at least"):
        backend.call(crossent.linear_cross_entropy, hidden, weight, labels, workspace=10)
    labels[1, 2] = CLASSES
    if backend.raises_on_bad_labels:
        with pytest.raises(ValueError, match=r"601 at position \(1, 2\)"):
            backend.call(crossent.linear_cross_entropy, hidden, weight, labels)
    else:
        loss = backend.call(crossent.linear_cross_entropy, hidden, weight, labels, reduction="none")
        np.testing.assert_array_equal(np.isnan(loss), labels == CLASSES)
