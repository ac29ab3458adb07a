"""The portable formulas, fully optimised, at sizes where compilers switch to other loops."""

from unittest import mock

import jax
import numpy as np
import pytest

import crossent
from compare import assert_relative, ulps
from conformance.test_logits import hard_rows, worst_ulps
from crossent.frameworks.tensorflow import graphs, standard
from frameworks.traced import Jit, KnownGraph, Xla

LARGEST, SMALLEST = np.finfo(np.float32).max, 2.0**-126
SHAPES = [(4200, 7), (4200, 40), (32, 10_007), (24, 33_013)]


class Exported(Jit):
    name = "exported"

    def trace(self, function, arrays):
        return jax.export.export(jax.jit(function))(*arrays).call(*arrays)


class PortableGraph(KnownGraph):
    """What a GPU runs of a `tf.function`."""

    name = "portable_graph"

    def trace(self, function, arrays):
        with mock.patch.object(graphs, "run", standard.run):
            return super().trace(function, arrays)


@pytest.fixture(params=[Exported(), Xla(), PortableGraph()], ids=lambda backend: backend.name)
def backend(request):
    return request.param


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float32_is_within_8_ulp_wherever_the_peak_is(backend, shape):
    (rows, classes), rng = shape, np.random.default_rng(0)
    logits = np.concatenate([hard_rows(classes, rng) for _ in range(rows // 8)])
    peaks = rng.permutation(np.linspace(-100, 300, rows, dtype=np.float32))
    logits = logits - logits.max(-1, keepdims=True)
    logits[:, 0] = rng.uniform(-86, -60, rows)
    # The noise fills the low bits of logits near 0, which a rounded difference would lose.
    logits = np.maximum(logits, -86) + peaks[:, None] + rng.uniform(0, 1e-3, shape)
    errors = worst_ulps(backend.call, logits.astype(np.float32), rng, SMALLEST)
    assert max(errors.values()) <= 8, errors


@pytest.mark.parametrize("shape", [(4200, 16), (8, 100), (2, 1000)], ids=str)
def test_equal_terms_beside_a_large_one(shape):
    logits, labels = np.zeros(shape, np.float32), np.zeros(shape[0], np.int32)
    logits[:, 0] = np.linspace(14, 19, shape[0])
    logits[:, 1] = logits[:, 0] - 0.8
    expected = np.log1p(np.exp(logits[:, 1:] - logits[:, :1].astype(np.float64)).sum(-1))
    loss = Exported().call(crossent.softmax_cross_entropy, logits, labels, reduction="none")
    assert ulps(loss, expected) <= 8


def special_rows(classes):
    """Each is given by its first classes and the value of all the others."""
    inf, nan = np.inf, np.nan
    rows = [
        ([nan], 0),
        ([0, 0, nan], -inf),
        ([inf], 0),
        ([0, inf, inf], -inf),
        ([inf, nan], 0),
        ([], -inf),
        ([0], -inf),
        ([-inf], 3.3),
        ([5.1, 5.1, 5.1], -30),
        ([1e-45, 0, -1e-45], -20),
        ([2e-38, 1.9e-38, 1e-30], -20),
        ([1, np.nextafter(np.float32(1), np.float32(0))], -inf),
        ([-1e-3, -50.3], -LARGEST),
        ([86.9, 80], 70),
        ([174.9, 170], 160),
        ([2.0**30, 2.0**30 - 64], 0),
        ([-(2.0**30), -(2.0**30) - 128], -inf),
        ([LARGEST, LARGEST], 0),
        ([-LARGEST, -LARGEST], -inf),
    ]
    return np.array([[*first, *[other] * (classes - len(first))] for first, other in rows], "f")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_special_rows(backend, shape):
    logits, labels = np.resize(special_rows(shape[1]), shape), np.ones(shape[0], np.int32)
    weights = np.full(shape[0], 1e-6, np.float32)  # Times exp(-87), this would underflow.
    with np.errstate(invalid="ignore"):
        peak = logits.max(-1).astype(np.float64)
        gaps = logits - peak[:, None]
        log_p = gaps - np.log1p(np.exp(np.sort(gaps)[:, :-1]).sum(-1, keepdims=True))
        log_p[~np.isfinite(peak)] = np.nan
    p, one_hot = np.exp(log_p), np.arange(shape[1]) == 1

    assert_relative(backend.call(crossent.softmax, logits), p, atol=SMALLEST)
    total = np.where(np.isfinite(peak), peak - log_p.max(-1), peak)
    assert_relative(backend.call(crossent.logsumexp, logits), total, atol=SMALLEST)
    loss, gradient = backend.call(
        crossent.softmax_cross_entropy_and_grad, logits, labels, weights=weights, reduction="none"
    )
    assert_relative(loss, -1e-6 * log_p[:, 1])
    assert_relative(gradient, 1e-6 * (p - one_hot), atol=SMALLEST)


@pytest.mark.parametrize(
    "function",
    [
        crossent.softmax_cross_entropy,
        jax.value_and_grad(crossent.softmax_cross_entropy),
        lambda logits, labels: crossent.softmax(logits),
        lambda logits, labels: crossent.log_softmax(logits),
    ],
    ids=["loss", "gradient", "softmax", "log_softmax"],
)
def test_xla_stores_nothing_of_the_logits_size(function):
    specs = jax.ShapeDtypeStruct((5000, 1000), np.float32), jax.ShapeDtypeStruct((5000,), np.int32)
    exported = jax.export.export(jax.jit(function))(*specs)
    memory = jax.jit(exported.call).lower(*specs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * memory.argument_size_in_bytes
