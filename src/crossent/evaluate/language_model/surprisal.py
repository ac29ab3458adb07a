"""A scored document, with each token's surprisal: minus the logarithm of its probability."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.texts import TokenizedDocument
from crossent.evaluate.language_model.tokens import Tokens, character_edges, joined, token_edges

# As in most vocabularies, a word takes the space before it. Other white space stands alone.
_WORD = re.compile(r" ?\S+|\s+?(?= \S)|\s+")


class TextSpan(NamedTuple):
    """A token, word or character, with its surprisal.

    Attributes:
        text: Its text. A byte that is only part of a character is spelled as an escape.
        start, stop: Where it lies, in bytes of UTF-8 from the start of the document.
        nats: Its surprisal, or `None` for a prompt or other text that was only context.
    """

    text: str
    start: int
    stop: int
    nats: float | None


class Predictions(NamedTuple):
    """One model's results, with a value for each slot. Only a candidate has a `divergence`."""

    surprisal: NDArray[np.float64]
    top: NDArray[np.int32]
    divergence: NDArray[np.float64] | None = None

    @classmethod
    def empty(cls, count: int, *, compared: bool) -> "Predictions":
        return cls(
            np.zeros(count), np.zeros(count, np.int32), np.zeros(count) if compared else None
        )


@dataclass(frozen=True, slots=True)
class ScoredDocument:
    """One model's figures for one document. Each array has a value for every token.

    The properties `nats`, `perplexity` and `bits_per_byte` give its totals, and `spans` lists its
    tokens, words or characters.

    Attributes:
        tokens: Its text in UTF-8 as `tokens.data`, and its token ids as `tokens.ids`.
        surprisal: Each token's surprisal in nats, or 0 where it is not scored.
        scored: Whether each token is scored.
        scored_bytes: The bytes of the scored text.
        top: The token that the model thought most likely in each place.
        divergence: Under a candidate, KL(first model, candidate) in nats. Otherwise `None`.
        prompted: Whether the tokens that are not scored are a prompt.
        unknown_tokens: How many of its tokens are the tokenizer's unknown token.
        dropped_bytes: How many of its bytes no token spells.
        truncated: Whether its prompt lost its beginning, to fit the context.
        splits_token: Whether its prompt ends inside a token.
        comparisons: The same document under each candidate.
        shortcuts: Which of "fused", "batched" and "shared_prompts" were used for its buffer.
    """

    tokens: Tokens
    surprisal: NDArray[np.float64]
    scored: NDArray[np.bool_]
    scored_bytes: int
    top: NDArray[np.int32]
    divergence: NDArray[np.float64] | None
    prompted: bool
    unknown_tokens: int
    dropped_bytes: int
    truncated: bool
    splits_token: bool
    comparisons: "tuple[ScoredDocument, ...]"
    shortcuts: frozenset[str]

    @property
    def nats(self) -> float:
        """The total surprisal of the scored tokens."""
        return float(self.surprisal.sum())

    @property
    def scored_tokens(self) -> int:
        """The number of scored tokens."""
        return int(self.scored.sum())

    @property
    def perplexity(self) -> float | None:
        """The exponential of the mean nats of a scored token, or `None` if there is none."""
        return exp(self.nats / self.scored_tokens) if self.scored_tokens else None

    @property
    def bits_per_byte(self) -> float | None:
        """The mean bits of a scored byte, or `None` if there is none."""
        return self.nats / math.log(2) / self.scored_bytes if self.scored_bytes else None

    @property
    def kl_divergence(self) -> float | None:
        """Under a candidate, the mean divergence of a scored token. Otherwise `None`."""
        if self.divergence is None or not self.scored_tokens:
            return None
        return float(self.divergence.sum()) / self.scored_tokens

    @property
    def greedy(self) -> bool:
        """Whether every scored token was the one that the model thought most likely."""
        return bool((self.top == self.tokens.ids)[self.scored].all())

    def divergence_spans(
        self, by: str = "token", *, whole_characters: bool = False
    ) -> Iterator[TextSpan]:
        """Do as `spans` does, with a candidate's KL divergence in place of the surprisal.

        Args:
            by, whole_characters: As in `spans`.

        Returns:
            An iterator of `TextSpan`, whose `nats` are divergences.

        Raises:
            ValueError: If this is the first model's document, and not one of its `comparisons`.
        """
        if self.divergence is None:
            raise ValueError("only the documents in `comparisons` have a divergence")
        return replace(self, surprisal=self.divergence).spans(by, whole_characters=whole_characters)

    def spans(self, by: str = "token", *, whole_characters: bool = False) -> Iterator[TextSpan]:
        """Cut the text into pieces whose surprisals add up to the document's.

        A token that lies across words or characters is shared among them by its bytes.

        Args:
            by: What a piece is: "token", "word" or "char".
            whole_characters: Join the tokens that split a character between them.

        Returns:
            An iterator of `TextSpan`, in the order of the text.

        Raises:
            ValueError: If `by` is unknown, or the tokenizer does not say where its tokens lie.
        """
        if by not in ("token", "word", "char"):
            raise ValueError(f'by must be "token", "word" or "char"; got {by!r}')
        data = self.tokens.data
        if not data:
            return
        edges, nats, scored = token_edges(self.tokens), self.surprisal, self.scored
        if by != "token" or whole_characters:
            cuts = _word_edges(data) if by == "word" else character_edges(data)
            cuts = np.intersect1d(cuts, edges) if by == "token" else cuts
            if self.prompted:  # A word may run on from the prompt into the reply.
                changes = edges[1:-1][scored[1:] != scored[:-1]]
                cuts = np.union1d(cuts, np.intersect1d(changes, character_edges(data)))
            nats = np.add.reduceat(_by_byte(nats, edges), cuts[:-1])
            scored = np.logical_or.reduceat(_by_byte(scored, edges) > 0, cuts[:-1])
            edges = cuts
        for start, stop, value, counted in zip(edges, edges[1:], nats, scored, strict=False):
            text = data[start:stop].decode(errors="backslashreplace")
            yield TextSpan(text, int(start), int(stop), float(value) if counted else None)


@dataclass(frozen=True, slots=True)
class ScoredQuestion(ScoredDocument):
    """A scored multiple-choice question.

    The figures that it has as a `ScoredDocument` are those of the prompt with the right choice.

    Attributes:
        choices: The prompt with each choice, as a scored document.
        choice_characters: The length of each choice.
        answer: The index of the right choice.
    """

    choices: list[ScoredDocument]
    choice_characters: list[int]
    answer: int

    @property
    def choice_nats(self) -> list[float]:
        """The total surprisal of each choice."""
        return [choice.nats for choice in self.choices]

    @property
    def chosen(self) -> int | None:
        """The index of the first choice with the fewest nats, or `None` if the model gave NaN."""
        return _argmin(np.array(self.choice_nats))

    @property
    def chosen_normalized(self) -> int | None:
        """The same for the fewest nats per character, which does not favour short choices."""
        return _argmin(np.divide(self.choice_nats, self.choice_characters))


def scored_document(
    document: TokenizedDocument,
    predictions: list[Predictions],
    start: int,
    shortcuts: frozenset[str],
) -> ScoredDocument:
    """Put a document together with its results, which begin at the index `start` of `predictions`.

    Those are the first model's and then each candidate's.
    """
    texts = document.texts
    shared: dict[str, Any] = {
        "prompted": document.prompted,
        "unknown_tokens": sum(text.unknown_tokens for text in texts),
        "dropped_bytes": sum(text.dropped_bytes for text in texts),
        "truncated": document.prompted and any(w.start for text in texts for w in text.windows),
        "splits_token": any(text.splits_token for text in texts),
        "shortcuts": shortcuts,
    }

    def figures(model: Predictions, indices: range) -> dict[str, Any]:
        scored = np.concatenate([texts[index].scored for index in indices])
        slots = [document.slots[index] for index in indices]

        def by_token(values: NDArray[Any]) -> NDArray[Any]:
            spread = np.zeros(len(scored), values.dtype)
            spread[scored] = np.concatenate([values[start:][s.start : s.stop] for s in slots])
            return spread

        return shared | {
            "tokens": joined([texts[index].tokens for index in indices]),
            "scored": scored,
            "scored_bytes": sum(texts[index].scored_bytes for index in indices),
            "surprisal": by_token(model.surprisal),
            "top": by_token(model.top),
            "divergence": None if model.divergence is None else by_token(model.divergence),
        }

    def scored_by(model: Predictions, others: tuple[ScoredDocument, ...] = ()) -> ScoredDocument:
        own: dict[str, Any] = figures(model, document.counted) | {"comparisons": others}
        if document.answer is None:
            return ScoredDocument(**own)
        choices = [
            ScoredDocument(**figures(model, range(index, index + 1)), comparisons=())
            for index in range(len(texts))
        ]
        lengths, answer = document.choice_characters, document.answer
        return ScoredQuestion(**own, choices=choices, choice_characters=lengths, answer=answer)

    return scored_by(predictions[0], tuple(map(scored_by, predictions[1:])))


def exp(nats: float) -> float:
    """Return `e ** nats`, which is infinite where `math.exp` would raise."""
    with np.errstate(over="ignore"):
        return float(np.exp(nats))


def _argmin(values: NDArray[np.float64]) -> int | None:
    return None if np.isnan(values).any() else int(values.argmin())


def _word_edges(data: bytes) -> NDArray[np.int64]:
    sizes = (len(word[0].encode()) for word in _WORD.finditer(data.decode()))
    return np.cumsum([0, *sizes], dtype=np.int64)


def _by_byte(
    values: NDArray[np.float64 | np.bool_], edges: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Spread each token's value evenly over its bytes."""
    sizes = np.diff(edges)
    shares: NDArray[np.float64] = np.repeat(values / np.maximum(sizes, 1), sizes)
    # A token of no bytes, such as SentencePiece's leading space, goes to the byte after it.
    empty = sizes == 0
    np.add.at(shares, np.minimum(edges[:-1][empty], len(shares) - 1), values[empty])
    return shares
