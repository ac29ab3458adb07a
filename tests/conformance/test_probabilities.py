"""Functions of probabilities against mpmath."""

import mpmath
import numpy as np
import pytest
from scipy import special

import crossent
import reference
from backends import DTYPES
from compare import assert_relative, assert_rowwise

FORMULAS = {
    "entropy": lambda p, q: -p * mpmath.log(p),
    "cross_entropy": lambda p, q: -p * mpmath.log(q),
    "kl_divergence": lambda p, q: p * mpmath.log(p / q),
    "js_divergence": lambda p, q: sum(x * mpmath.log(2 * x / (p + q)) for x in (p, q) if x) / 2,
}


def exact(name, p_rows, q_rows, normalize=False):
    def row(values):
        values = [mpmath.mpf(float(value)) for value in values]
        total = sum(values) if normalize else 1
        return [value / total for value in values]

    with mpmath.workdps(60):
        return [
            float(
                sum(
                    FORMULAS[name](a, b)
                    for a, b in zip(row(p), row(q), strict=True)
                    if a or name == "js_divergence"
                )
            )
            for p, q in zip(p_rows, q_rows, strict=True)
        ]


def call(backend, name, p, q, **options):
    return backend.call(getattr(crossent, name), *([p] if name == "entropy" else [p, q]), **options)


@pytest.mark.parametrize(("dtype", "width"), [("float64", 5), ("float32", 2100), ("bfloat16", 37)])
@pytest.mark.parametrize("name", FORMULAS)
def test_against_mpmath(backend, name, dtype, width):
    p, q = np.random.default_rng(0).dirichlet(np.ones(width), (2, 2))
    p[0] = np.where(np.arange(width) % 2, 0, p[0]) / p[0, ::2].sum()
    p, q = p.astype(DTYPES[dtype]), q.astype(DTYPES[dtype])
    assert_relative(call(backend, name, p, q), exact(name, p, q))


@pytest.mark.parametrize("name", FORMULAS)
def test_counts_keep_small_results(backend, name):
    p = np.array([[3, 2, 2, 1], [1e15, 1, 0, 2], [1, 1e-20, 0, 0], [5, 0, 0, 0]])
    q = np.array([[1, 1, 1, 5], [1e14, 7, 1, 1], [1, 1e-22, 0, 0], [1e18, 1, 0, 0]])
    assert_relative(call(backend, name, p, q, normalize=True), exact(name, p, q, normalize=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["kl_divergence", "js_divergence"])
def test_divergence_of_close_distributions(backend, name, dtype):
    p = np.full((12, 4), 0.25)
    q = p + 2.0 ** -np.arange(3, 27, 2)[:, None] * [1, -1, 0.5, -0.5]
    p, q = p.astype(dtype)[:-1], q.astype(dtype)[:-1]
    assert_relative(call(backend, name, p, q), exact(name, p, q))


def test_uneven_mixture_and_distributions_with_nothing_in_common(backend):
    p, q = (
        np.float32([[0.2, 0.8], [1, 0], [0.3, 0.7]]),
        np.float32([[0.6, 0.4], [0, 1], [0.3, 0.7]]),
    )
    own, other = np.float64(p), np.float64(q)
    mixed = 0.25 * own + 0.75 * other
    expected = 0.25 * special.rel_entr(own, mixed) + 0.75 * special.rel_entr(other, mixed)
    assert_relative(backend.call(crossent.js_divergence, p, q, 0.25), expected.sum(-1))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_gradients(backend, name, normalize):
    if not backend.has_autograd:
        pytest.skip("NumPy has no autograd")
    arrays = list(
        np.random.default_rng(1).dirichlet([6, 1, 1, 1], (1 if name == "entropy" else 2, 5))
    )

    def textbook(p, q=None):
        p, q = (x / x.sum(-1, keepdim=True) if normalize else x for x in (p, p if q is None else q))
        if name == "js_divergence":
            return sum(x * (2 * x / (p + q)).log() for x in (p, q)).sum(-1) / 2
        return (p * ((p / q).log() if name == "kl_divergence" else -q.log())).sum(-1)

    _, found = backend.gradients(getattr(crossent, name), arrays, normalize=normalize)
    for actual, expected in zip(found, reference.evaluate(textbook, arrays)[1], strict=True):
        assert_rowwise(actual, expected)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("entropy", [[[0.5, 0.5], [3, 1]]], r"row 1 of p sums to 4, not 1.*normalize=True"),
        (
            "entropy",
            [[1.5, -0.5]],
            r"sums to 1 and holds -0.5.*normalize=True.*softmax_cross_entropy",
        ),
        ("cross_entropy", [[1, 0], [0.5, 0.502]], "q sums to 1.002"),
        ("cross_entropy", [[[2.0, -1.0]], [1]], r"\(1, 2\).*\(1,\).*softmax_cross_entropy"),
        ("kl_divergence", [[0.5, 0.5], [0.2, 0.3, 0.5]], r"\(2,\).*\(3,\)"),
        ("information", [[0.5, 1.5]], "1.5 at position 1"),
    ],
)
def test_bad_probabilities(backend, name, arrays, message):
    with pytest.raises(ValueError, match=message):
        backend.call(getattr(crossent, name), *map(np.array, arrays))


def test_counts_of_nothing_are_refused_and_nan_stays_in_its_row(backend):
    with pytest.raises(ValueError, match="sums to 0"):
        backend.call(crossent.entropy, np.zeros(3), normalize=True)
    found = backend.call(crossent.entropy, np.array([[np.nan, 1], [0.5, 0.5]]), base=2)
    assert_relative(found, [np.nan, 1])
