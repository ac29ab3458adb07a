"""Standard errors, against SciPy and the spread of resampled figures."""

import math
import random

import numpy as np
import pytest
from scipy import stats

from crossent.evaluate import score_text
from lm.tiny import (
    byte_level_tokenizer,
    encode,
    language_model,
    own_log_probabilities,
    own_surprisal,
    random_words,
    rolling_surprisal,
)

TOKENIZER = byte_level_tokenizer()


def test_they_are_the_spread_over_resampled_documents():
    rng, models = random.Random(0), (language_model(), language_model("llama"))
    texts = [random_words(rng, 1, 6) + rng.choice(["", "床"]) for _ in range(100)]
    result = score_text(models[0], texts, tokenizer=TOKENIZER, against=models[1])
    rows = []
    for text in texts:
        ids = [0, *encode(TOKENIZER, text)]
        p, q = (own_log_probabilities(model, ids) for model in models)
        nats = [own_surprisal(model, ids).sum() for model in models]
        rows.append([len(ids) - 1, len(text.encode()), *nats, (p.exp() * (p - q)).sum().item()])
    resampled = np.random.default_rng(0).choice(rows, (5000, len(rows))).sum(1)
    tokens, size, first, second, divergence = resampled.T
    for found, figures in [
        (result.standard_error, first / tokens),
        (result.perplexity_standard_error, np.exp(first / tokens)),
        (result.bits_per_byte_standard_error, first / math.log(2) / size),
        (result.against.standard_error, second / tokens),
        (result.against.kl_standard_error, divergence / tokens),
        (result.against.difference_standard_error, (second - first) / tokens),
    ]:
        assert found == pytest.approx(figures.std(), rel=0.04)
    tokens, _, first, second, _ = np.sum(rows, 0)
    assert result.against.difference == pytest.approx((second - first) / tokens, rel=1e-4)


def test_a_lone_document_is_cut_into_blocks():
    model, text = language_model(), "".join(random.Random(0).choices("0123456789", k=36))
    blocks = rolling_surprisal(model, encode(TOKENIZER, text)).reshape(6, 6).mean(1)
    result = score_text(model, [text, ""], tokenizer=TOKENIZER)
    assert result.standard_error == pytest.approx(stats.sem(blocks), rel=1e-4)
    assert score_text(model, "123", tokenizer=TOKENIZER).standard_error is None
