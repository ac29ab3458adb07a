"""What the totals take from one document.

A summary holds only JSON's types. It is stored in the document's line of the output, so that a
resumed run adds up exactly what an unbroken one does.
"""

import base64
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion
from crossent.evaluate.language_model.uncertainty import unit_sums
from crossent.evaluate.language_model.vocabulary import Vocabulary

WORST_TOKENS = 10
_CONTEXT_TOKENS = 12


class Summary(TypedDict, total=False):
    """A name that begins with a number is that model's: 0 is the first, and 1 a candidate."""

    counts: dict[str, int]
    """Fields of `TextScore`, where they are not 0."""
    shortcuts: list[str]
    sums: dict[str, float]
    """Over its scored tokens."""
    blocks: dict[str, list[float]]
    """The same over parts of it, in case it turns out to be the only document."""
    choices: dict[str, float]
    """Of a question: 1 for each thing that holds, and 0 otherwise."""
    divergences: list[str]
    """For each candidate, its tokens' divergences in float32, as Base64."""
    worst: list[list[dict[str, Any]]]
    """For each candidate, the fields of its tokens that may be among the run's worst."""


def summarize(
    document: ScoredDocument, vocabulary: Vocabulary, *, may_be_alone: bool, floors: list[float]
) -> Summary:
    """`floors` has for each candidate the divergence that a token must pass to be a worst one."""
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
        summary["blocks"] = {n: unit_sums([each]).tolist() for n, each in (sizes | values).items()}
    if isinstance(document, ScoredQuestion):
        summary["choices"] = _choices(document)
    if document.comparisons:
        numbered = list(enumerate(zip(document.comparisons, floors, strict=True), start=1))
        summary["divergences"] = [_encoded(values[f"{n}.kl"]) for n, _ in numbered]
        summary["worst"] = [_worst(document, *pair, vocabulary) for _, pair in numbered]
    return summary


def decoded(divergences: str) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(divergences), "<f4")


def _encoded(divergences: NDArray[np.float64]) -> str:
    return base64.b64encode(divergences.astype("<f4").tobytes()).decode()


def _token_values(document: ScoredDocument) -> dict[str, NDArray[Any]]:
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
    """The scored bytes, shared among the scored tokens: by their edges, or else evenly."""
    edges = document.tokens.edges
    sizes = np.ones(document.scored_tokens) if edges is None else np.diff(edges)[document.scored]
    shares: NDArray[np.float64] = sizes * (document.scored_bytes / max(sizes.sum(), 1))
    return shares


def _choices(question: ScoredQuestion) -> dict[str, float]:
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
