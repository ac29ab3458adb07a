"""The conformance tests that an optimiser's rewriting or an unknown size could break."""

import numpy as np
import pytest

import crossent
from compare import assert_relative
from conformance import test_cases, test_logits
from frameworks.traced import Graph, Jit, KnownGraph, Xla

CASES = {
    "kl_close_f32",
    "log_softmax_confident",
    "softmax_entropy_confident",
    "sce_confident_f32",
    "sce_target_masked",
    "sce_ignored_nan",
    "sce_class_weight_mean",
    "sce_label_equals_k",
    "onehot_0011",
    "zrow_1000",
}


def chosen(name):
    return [case for case in test_cases.cases(name) if case.id in CASES]


@pytest.fixture(params=[Jit(), Graph(), KnownGraph(), Xla()], ids=lambda backend: backend.name)
def backend(request):
    return request.param


@pytest.mark.parametrize("case", chosen("hard_cases"))
def test_hard_case(backend, case):
    test_cases.test_hard_case(backend, case)


@pytest.mark.parametrize("case", chosen("sequence_loss"))
def test_sequence_case(backend, case):
    test_cases.test_sequence_case(backend, case)


def test_float32_is_within_8_ulp(backend):
    test_logits.test_float32_is_within_8_ulp(backend)


def test_every_option_at_once(backend):
    test_logits.test_loss_with_labels(backend, "everything", 37)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_capped_confident_rows_keep_their_digits(backend, dtype):
    """The peak's `tanh` is taken twice, in loops that need not round alike."""
    rng = np.random.default_rng(0)
    logits, labels = np.full((203, 7), -9, dtype), rng.integers(7, size=203)
    logits[np.arange(203), labels] = rng.uniform(8, 25, 203)
    capped = 30 * np.tanh(logits.astype(np.float64) / 30)
    expected = np.log1p(6 * np.exp(capped.min(-1) - capped.max(-1)))

    def both(logits, labels):
        loss = crossent.softmax_cross_entropy(logits, labels, softcap=30.0, reduction="none")
        return loss, crossent.log_softmax(logits, softcap=30.0)

    loss, log_p = backend.call(both, logits, labels)
    assert_relative(loss, expected)
    assert_relative(log_p.max(-1), -expected)
