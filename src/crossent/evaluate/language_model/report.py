"""What `score_text` returns."""

import math
from dataclasses import dataclass, field

import numpy as np

from crossent.evaluate.language_model.batches import Predictions
from crossent.evaluate.language_model.surprisal import ScoredDocument


@dataclass(frozen=True)
class Comparison:
    """A second model on the same tokens. Divergences are KL(first, second), in nats a token."""

    model: str
    nats: float
    perplexity: float
    bits_per_byte: float
    kl_divergence: float
    """The mean."""
    kl_median: float
    kl_99th_percentile: float
    kl_maximum: float
    top_token_agreement: float
    """The share of positions at which both think the same token most likely."""


@dataclass(frozen=True)
class TextScore:
    model: str
    documents: int
    tokens: int
    bytes: int
    """Of the text in UTF-8."""
    characters: int
    scored_tokens: int
    """All tokens, except that the "hf" protocol leaves some as context only."""
    scored_bytes: int
    unknown_tokens: int
    """Each stands for text that the tokenizer cannot spell, whose cost is then understated."""
    nats: float
    """The surprisal of all scored tokens."""
    perplexity: float
    """For each scored token."""
    bits_per_byte: float
    """For each scored byte."""
    protocol: str
    context: int
    stride: int
    prefix_token: str | None
    device: str
    dtype: str
    fused: bool
    """False if the model's own logits were used, in pieces."""
    against: Comparison | None
    by_document: list[ScoredDocument] = field(repr=False)


def totals(found: Predictions, model: int, scored_bytes: int) -> tuple[float, float, float]:
    """Nats, perplexity and bits per byte."""
    nats = float(found.surprisal[model].sum())
    with np.errstate(over="ignore", divide="ignore"):
        perplexity = float(np.exp(nats / found.scored.sum()))
        return nats, perplexity, float(np.divide(nats / math.log(2), scored_bytes))


def compare(name: str, found: Predictions, scored_bytes: int) -> Comparison:
    divergence = found.divergence[found.scored]
    # Without interpolation, which gives NaN next to an infinite divergence.
    median, high, most = np.quantile(divergence, [0.5, 0.99, 1.0], method="inverted_cdf").tolist()
    agreement = float((found.top[0] == found.top[1])[found.scored].mean())
    return Comparison(
        name,
        *totals(found, 1, scored_bytes),
        float(divergence.mean()),
        median,
        high,
        most,
        agreement,
    )
