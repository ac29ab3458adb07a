"""SciPy's habits: several axes, `keepdims`, and one distribution against many."""

import numpy as np
import pytest
from scipy import special, stats

import crossent
from compare import assert_relative

LOGITS = np.random.default_rng(0).standard_normal((2, 3, 4))


@pytest.mark.parametrize("axis", [None, (0, 2), (-1, 1), 1])
def test_axes_and_keepdims_as_in_scipy(backend, axis):
    p = special.softmax(LOGITS, axis)
    assert_relative(backend.call(crossent.softmax, LOGITS, axis=axis), p)
    for keepdims in (False, True):
        options = {"axis": axis, "keepdims": keepdims}
        found = backend.call(crossent.logsumexp, LOGITS, **options)
        assert_relative(found, special.logsumexp(LOGITS, **options))
        assert_relative(
            backend.call(crossent.entropy, p, **options), special.entr(p).sum(**options)
        )


def test_logsumexp_of_nothing(backend):
    assert_relative(backend.call(crossent.logsumexp, np.zeros((2, 0))), [-np.inf] * 2)


def test_one_distribution_against_many(backend):
    many = special.softmax(LOGITS, -1)
    one = many[0, 0]
    for p, q in (one, many), (many, one[None, None]):
        expected = stats.entropy(p, q, axis=-1)
        assert_relative(backend.call(crossent.kl_divergence, p, q), expected, atol=1e-16)
        assert_relative(backend.call(crossent.cross_entropy, p, q), -(p * np.log(q)).sum(-1))
    if backend.has_autograd:
        _, (found,) = backend.gradients(crossent.cross_entropy, [one], many)
        assert_relative(found, -np.log(many).sum((0, 1)))


def test_labels_are_never_broadcast(backend):
    with pytest.raises(ValueError, match="shape mismatch"):
        backend.call(crossent.softmax_cross_entropy, LOGITS, np.array([0, 1, 2]))
    with pytest.raises(ValueError, match="shape mismatch"):
        backend.call(crossent.cross_entropy, np.array([0, 1, 0]), np.full((3, 3), 1 / 3))
