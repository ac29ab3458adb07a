"""Reduces a scored document to the `Summary` that the totals need.

A summary holds only JSON's types. It is stored in the document's line of the output, so that a
resumed run adds up exactly what an unbroken one does.
"""

import base64
import math
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion
from crossent.evaluate.language_model.vocabulary import Vocabulary

WORST_TOKENS = 10
_CONTEXT_TOKENS = 12


class Summary(TypedDict, total=False):
    """One document's part of the totals.

    A name such as "1.kl" begins with its model's number: 0 is the first model, and 1 the first
    candidate.

    Attributes:
        counts: Its part of the counts in `TextScore`, where that is not 0.
        shortcuts: The shortcuts that were taken for its buffer.
        sums: The sums of several values over its scored tokens.
        blocks: The same sums over parts of it, which give a standard error if it is the only
            document.
        choices: For a question, 1 or 0 for outcomes such as "0.right".
        divergences: For each candidate, the tokens' divergences as float32 in Base64.
        worst: For each candidate, the fields of those tokens that may be among the run's worst.
    """

    counts: dict[str, int]
    shortcuts: list[str]
    sums: dict[str, float]
    blocks: dict[str, list[float]]
    choices: dict[str, float]
    divergences: list[str]
    worst: list[list[dict[str, Any]]]


def summarize(
    document: ScoredDocument, vocabulary: Vocabulary, *, may_be_alone: bool, floors: list[float]
) -> Summary:
    """Return a document's summary.

    It has `blocks` if the document `may_be_alone`. `floors` has, for each candidate, the divergence
    that a token must pass to be among the worst.
    """
    counts = {
        "tokens": len(document.tokens.ids),
        "bytes": len(document.tokens.data),
        "characters": len(document.tokens.data.decode()),
        "replies": int(document.prompted),
        "greedy_replies": int(document.prompted and document.greedy),
        "unknown_tokens": document.unknown_tokens,
        "dropped_bytes": document.dropped_bytes,
        "truncated_prompts": int(document.truncated),
        "split_tokens": int(document.splits_token),
    }
    summary = Summary(
        counts={name: count for name, count in counts.items() if count},
        shortcuts=sorted(document.shortcuts),
    )
    if not document.scored_tokens:
        return summary
    values = _token_values(document)
    summary["sums"] = {"tokens": document.scored_tokens, "bytes": document.scored_bytes}
    summary["sums"] |= {name: float(each.sum()) for name, each in values.items()}
    if may_be_alone:
        sizes = {"tokens": np.ones(document.scored_tokens), "bytes": _bytes_by_token(document)}
        summary["blocks"] = {n: _block_sums(each) for n, each in (sizes | values).items()}
    if isinstance(document, ScoredQuestion):
        summary["choices"] = _choices(document)
    if document.comparisons:
        numbered = list(enumerate(zip(document.comparisons, floors, strict=True), start=1))
        summary["divergences"] = [_encoded(values[f"{n}.kl"]) for n, _ in numbered]
        summary["worst"] = [_worst(document, *pair, vocabulary) for _, pair in numbered]
    return summary


def decoded(divergences: str) -> NDArray[np.float32]:
    """Return the divergences that a summary holds in Base64."""
    return np.frombuffer(base64.b64decode(divergences), "<f4")


def _encoded(divergences: NDArray[np.float64]) -> str:
    return base64.b64encode(divergences.astype("<f4").tobytes()).decode()


def _block_sums(values: NDArray[Any]) -> list[float]:
    """Return the sums of √n blocks of n tokens' values.

    Neighbouring tokens are not independent, but long blocks of them nearly are.
    """
    return [float(block.sum()) for block in np.array_split(values, math.isqrt(len(values)))]


def _token_values(document: ScoredDocument) -> dict[str, NDArray[Any]]:
    """Return each value that is summed over the scored tokens, by its name in the summary."""
    scored = document.scored
    values = {"0.nats": (first := document.surprisal[scored])}
    for number, other in enumerate(document.comparisons, start=1):
        assert other.divergence is not None
        nats = other.surprisal[scored]
        change = np.exp(-nats) - np.exp(-first)
        with np.errstate(invalid="ignore"):
            difference = nats - first
        own = {
            "nats": nats,
            "kl": other.divergence[scored],
            "difference": difference,
            "same_top": (other.top == document.top)[scored],
            "change": change,
            "squared_change": change**2,
        }
        values |= {f"{number}.{name}": each for name, each in own.items()}
    return values


def _bytes_by_token(document: ScoredDocument) -> NDArray[np.float64]:
    """Share the scored bytes among the scored tokens: by their sizes if known, or else evenly."""
    edges = document.tokens.edges
    sizes = np.ones(document.scored_tokens) if edges is None else np.diff(edges)[document.scored]
    shares: NDArray[np.float64] = sizes * (document.scored_bytes / max(sizes.sum(), 1))
    return shares


def _choices(question: ScoredQuestion) -> dict[str, float]:
    """Return whether each model has the question right, and whether a candidate's answer flips."""

    def is_right(chosen: int | None) -> float:
        return np.nan if chosen is None else float(chosen == question.answer)

    found = {"questions": 1.0}
    for number, model in enumerate((question, *question.comparisons)):
        assert isinstance(model, ScoredQuestion)
        own = {
            "right": is_right(model.chosen),
            "right_by_length": is_right(model.chosen_normalized),
        }
        if number:
            flips = model.chosen != question.chosen
            own["flips"] = float(flips)
            own["flips_to_wrong"] = float(flips and question.chosen == question.answer)
            own["flips_to_right"] = float(flips and model.chosen == question.answer)
        found |= {f"{number}.{name}": value for name, value in own.items()}
    return found


def _worst(
    first: ScoredDocument, other: ScoredDocument, floor: float, vocabulary: Vocabulary
) -> list[dict[str, Any]]:
    """Return the fields of `WorstToken` for the largest divergences above `floor`."""
    assert other.divergence is not None
    ids, divergence = first.tokens.ids, other.divergence
    above = np.flatnonzero(first.scored & (divergence > floor))
    worst = above[np.argsort(-divergence[above], kind="stable")[:WORST_TOKENS]]
    return [
        {
            "position": at,
            "context": vocabulary.decode(ids[max(at - _CONTEXT_TOKENS, 0) : at]),
            "token": vocabulary.decode(ids[at : at + 1]),
            "kl_divergence": float(divergence[at]),
            "first_likeliest": vocabulary.decode(first.top[at : at + 1].astype(np.int64)),
            "likeliest": vocabulary.decode(other.top[at : at + 1].astype(np.int64)),
            "first_probability": float(np.exp(-first.surprisal[at])),
            "probability": float(np.exp(-other.surprisal[at])),
        }
        for at in worst.tolist()
    ]
