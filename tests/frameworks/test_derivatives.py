"""Forward mode and second derivatives, against central differences of the float64 reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import crossent
import reference
from backends.on_jax import Jax

INF = np.inf
# Rows: all tied; two tied peaks; masked; confident and right; confident and wrong; ignored.
LOGITS = np.array(
    [
        [0, 0, 0, 0],
        [1, -1, 1, 0.5],
        [0.3, -INF, 1, -INF],
        [0, 4, -1, 0],
        [0, 4, -1, 0],
        [1, 2, 3, 4],
    ]
)
LABELS = np.array([1, 2, 0, 1, 3, -100])
COUNTED = LABELS != -100
RNG = np.random.default_rng(0)
DIRECTION, UPSTREAM = RNG.standard_normal((2, *LOGITS.shape)) * np.isfinite(LOGITS)
SOFT = RNG.random(LOGITS.shape) * (RNG.random(LOGITS.shape) > 0.3) * np.isfinite(LOGITS)
EVERYTHING = {
    "weights": COUNTED * 0.7,
    "class_weights": RNG.uniform(0.5, 2, 4),
    "label_smoothing": 0.1,
    "z_loss": 0.05,
    "softcap": 3.0,
}


def loss(targets, **options):
    return lambda lib, x, there: lib.softmax_cross_entropy(
        x, there(targets), **{name: there(value) for name, value in options.items()}
    )


def weighted(name):
    def function(lib, x, there):
        found = getattr(lib, name)(x, temperature=0.8)
        return found[:, 0] * there(UPSTREAM[:, 0]) + found[:, 2] * there(UPSTREAM[:, 2])

    return function


def token_stats(lib, x, there):
    log_prob, entropy, logsumexp, _ = lib.token_stats(x, there(LABELS))
    return log_prob + 2 * entropy - 0.5 * logsumexp


# Each function, and whether it ignores the last row.
FUNCTIONS = {
    "loss": (loss(LABELS), True),
    "z_loss": (loss(LABELS, z_loss=0.1, softcap=3.0, reduction="none"), True),
    "everything": (loss(LABELS, **EVERYTHING), True),
    "soft": (loss(SOFT, weights=COUNTED), True),
    "token_stats": (token_stats, True),
    "softmax": (weighted("softmax"), False),
    "log_softmax": (weighted("log_softmax"), False),
    "kl": (lambda lib, x, there: lib.softmax_kl_divergence(x, x + x + there(SOFT)), False),
    "kl_of_equals": (lambda lib, x, there: lib.softmax_kl_divergence(x, there(LOGITS)), False),
}


def on_jax(function, x, direction):
    def total(x):
        return function(crossent, x, lambda value: value).sum()

    def derivatives(x, direction):
        gradient = jax.grad(total)
        return (
            jax.jvp(total, (x,), (direction,))[1],
            jax.jvp(gradient, (x,), (direction,))[1],
            jax.grad(lambda x: (gradient(x) * DIRECTION).sum())(x),
        )

    with jax.enable_x64(True), Jax().context():
        return jax.jit(derivatives)(x, direction)


def on_tensorflow(function, x, direction, compiled=lambda function: function):
    total = compiled(lambda x: tf.reduce_sum(function(crossent, x, lambda value: value)))
    x = tf.constant(x)
    forward = tf.autodiff.ForwardAccumulator(x, tf.constant(direction))
    with forward, tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            value = total(x)
        gradient = inner.gradient(value, x)
    return forward.jvp(value), forward.jvp(gradient), outer.gradient(gradient, x, DIRECTION)


def check_derivatives(differentiate, name):
    function, ignores = FUNCTIONS[name]

    def gradient(step):
        textbook = partial(function, reference, there=reference.wide)
        return reference.evaluate(textbook, [LOGITS + step * DIRECTION])[1][0]

    spoiled = np.where(COUNTED | (not ignores), 0, np.nan)[:, None]
    slope, *curvatures = differentiate(function, LOGITS + spoiled, DIRECTION + spoiled)
    np.testing.assert_allclose(slope, (gradient(0) * DIRECTION).sum(), rtol=1e-12, atol=1e-14)
    for found in curvatures:
        np.testing.assert_allclose(found, (gradient(1e-5) - gradient(-1e-5)) / 2e-5, atol=1e-8)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("differentiate", [on_jax, on_tensorflow])
def test_forward_mode_and_second_derivatives(differentiate, name):
    check_derivatives(differentiate, name)


@pytest.mark.parametrize("gamma", [0.5, 2.0])
def test_the_focal_loss_is_smooth_where_a_miss_is_subnormal(gamma):
    margins = np.arange(10, 125, dtype=np.float32)
    logits, labels = np.stack([margins, 0 * margins], -1), np.zeros(len(margins), int)

    def curvature(grad, lib, logits, labels):
        def total(x):
            return lib.softmax_cross_entropy(x, labels, focal_gamma=gamma, reduction="sum")

        return np.asarray(grad(lambda x: grad(total)(x)[:, 1].sum())(logits))

    tensor = torch.from_numpy(logits)
    expected = curvature(torch.func.grad, reference, tensor.double(), torch.from_numpy(labels))
    for grad, array in (torch.func.grad, tensor), (jax.grad, jnp.asarray(logits)):
        found = curvature(grad, crossent, array, labels)
        np.testing.assert_allclose(found[:, 1], expected[:, 1], rtol=1e-4, atol=1e-19)
        assert np.isfinite(found).all()


def test_they_pass_through_a_tensorflow_graph():
    check_derivatives(partial(on_tensorflow, compiled=tf.function), "loss")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_jax_linear_layers_have_them_too(reduction):
    rng = np.random.default_rng(1)
    layer = [rng.standard_normal(shape) for shape in [(6, 3), (4, 3), (4,), (6,)]]
    layer[0][0], layer[2], layer[3] = 0, np.array([0, 0, 0, -INF]), abs(layer[3])
    directions = [rng.standard_normal(array.shape) for array in layer]
    labels = np.where(COUNTED, LABELS % 3, LABELS)

    def textbook(hidden, weight, bias, weights):
        logits, targets = hidden @ weight.T + bias, reference.wide(labels)
        return reference.softmax_cross_entropy(logits, targets, weights, reduction=reduction)

    def gradients(step):
        moved = [array + step * d for array, d in zip(layer, directions, strict=True)]
        return reference.evaluate(textbook, moved)[1]

    def total(arrays):
        hidden, weight, bias, weights = arrays
        options = {"bias": bias, "weights": weights, "reduction": reduction, "workspace": 700}
        hidden = hidden * np.where(COUNTED, 1, np.nan)[:, None] if spoil else hidden
        return crossent.linear_cross_entropy(hidden, weight, labels, **options).sum()

    with jax.enable_x64(True), Jax().context():
        spoil = True
        slope = jax.jit(lambda: jax.jvp(total, (layer,), (directions,))[1])()
        spoil = False
        curvatures = jax.jit(lambda: jax.jvp(jax.grad(total), (layer,), (directions,))[1])()
    expected = sum((g * d).sum() for g, d in zip(gradients(0), directions, strict=True))
    np.testing.assert_allclose(slope, expected, rtol=1e-12)
    for found, late, early in zip(curvatures, gradients(1e-5), gradients(-1e-5), strict=True):
        np.testing.assert_allclose(found, (late - early) / 2e-5, atol=1e-8)


def test_a_confident_log_softmax_keeps_its_gradient():
    logits = np.array([30.0, 0.0], np.float32)
    found = [jax.grad(lambda x: crossent.log_softmax(x)[0])(jnp.asarray(logits))]
    variable = tf.Variable(logits)
    with tf.GradientTape() as tape:
        value = crossent.log_softmax(variable)[0]
    for gradient in [*found, tape.gradient(value, variable)]:
        np.testing.assert_allclose(gradient, np.exp(-30) * np.array([1, -1]), rtol=1e-6)


@pytest.mark.parametrize("targets", [LABELS, SOFT], ids=["labels", "soft"])
def test_the_gradient_by_class_weights_is_right(targets):
    def function(lib, class_weights, there=lambda value: value):
        options = {"class_weights": class_weights, "label_smoothing": 0.1}
        return lib.softmax_cross_entropy(there(LOGITS), there(targets), **options)

    class_weights = EVERYTHING["class_weights"]
    textbook = partial(function, reference, there=reference.wide)
    variable = tf.Variable(class_weights)
    forward = tf.autodiff.ForwardAccumulator(variable, tf.constant(DIRECTION[0]))
    with forward, tf.GradientTape() as tape:
        value = function(crossent, variable, tf.constant)
    (expected,) = reference.evaluate(textbook, [class_weights])[1]
    np.testing.assert_allclose(tape.gradient(value, variable), expected, rtol=1e-12)
    np.testing.assert_allclose(forward.jvp(value), expected @ DIRECTION[0], rtol=1e-12)
    with jax.enable_x64(True):
        found = jax.jit(jax.grad(partial(function, crossent, there=jnp.asarray)))(class_weights)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
