"""Identities that hold for any input, on seeded random ones."""

import numpy as np
import pytest

import crossent


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def random_logits(rng, rows=4):
    return rng.standard_normal((rows, rng.choice([2, 7, 50, 3000]))) * rng.choice([0.1, 1, 10])


def test_shift_invariance(rng):
    logits = (random_logits(rng) * 64).round().astype(np.float32) / 64  # Shifts stay exact.
    shifted = logits + rng.integers(-100_000, 100_000, (4, 1)).astype(np.float32)
    for function in (crossent.softmax, crossent.log_softmax, crossent.softmax_entropy):
        np.testing.assert_allclose(function(shifted), function(logits), rtol=1e-6, atol=1e-44)


def test_information_adds_over_independent_events(rng):
    p, q = rng.random((2, 50))
    together = crossent.information(p * q, base=2)
    np.testing.assert_allclose(
        together, crossent.information(p, base=2) + crossent.information(q, base=2), 1e-12
    )


def test_entropy_is_at_most_log_n(rng):
    logits = random_logits(rng)
    logits[0] = logits[0, 0]
    most = np.log(logits.shape[1])
    for entropy in (crossent.softmax_entropy(logits), crossent.entropy(crossent.softmax(logits))):
        assert entropy[0] == pytest.approx(most, rel=1e-14)
        assert np.all((entropy[1:] >= 0) & (entropy[1:] < most))


def test_cross_entropy_is_entropy_plus_kl(rng):
    p_logits, q_logits = np.split(random_logits(rng, 8), 2)
    p, q = crossent.softmax(p_logits), crossent.softmax(q_logits)
    total = crossent.cross_entropy(p, q)
    np.testing.assert_allclose(
        crossent.entropy(p) + crossent.kl_divergence(p, q), total, 1e-12, 1e-15
    )
    from_logits = crossent.softmax_entropy(p_logits) + crossent.softmax_kl_divergence(
        p_logits, q_logits
    )
    np.testing.assert_allclose(from_logits, total, 1e-12, 1e-15)
    np.testing.assert_allclose(
        crossent.softmax_cross_entropy(q_logits, p, reduction="none"), total, 1e-12, 1e-15
    )


def test_gradient_matches_finite_differences(rng):
    logits = random_logits(rng)
    soft = rng.random(logits.shape) / logits.shape[1]
    targets = soft if rng.random() < 0.5 else soft.argmax(-1)
    options = {
        "weights": rng.uniform(0.1, 2, 4),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "softcap": 8.0,
    }
    _, gradient = crossent.softmax_cross_entropy_and_grad(logits, targets, **options)
    step = 1e-5 * rng.standard_normal(logits.shape)
    above, below = (
        crossent.softmax_cross_entropy(logits + s, targets, **options) for s in (step, -step)
    )
    assert (gradient * step).sum() == pytest.approx((above - below) / 2, rel=1e-6, abs=1e-13)
