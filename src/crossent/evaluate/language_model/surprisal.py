"""A document's figures, and its surprisal by token, word or character."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.tokens import Tokens, character_edges, token_edges

# As in most vocabularies, a word takes the space before it. Other white space stands alone.
_WORD = re.compile(r" ?\S+|\s+?(?= \S)|\s+")


class Span(NamedTuple):
    text: str
    """A byte that is only part of a character is spelled as an escape, such as `\\xe6`."""
    start: int
    """In bytes of UTF-8, from the start of the document."""
    stop: int
    nats: float | None
    """None for a prompt, or other text that was context only."""


@dataclass(frozen=True)
class ScoredDocument:
    tokens: Tokens
    surprisal: NDArray[np.float64]
    """Nats for each token; 0 where it is not `scored`."""
    scored: NDArray[np.bool_]
    scored_bytes: int
    greedy: bool
    """Whether every scored token was the one that the model thought most likely."""
    prompted: bool
    """Whether what is not scored is a prompt."""

    @property
    def nats(self) -> float:
        return float(self.surprisal.sum())

    @property
    def scored_tokens(self) -> int:
        return int(self.scored.sum())

    def spans(self, by: str = "token", *, whole_characters: bool = False) -> Iterator[Span]:
        """The text in pieces whose surprisals add up to the document's.

        A token that lies across words or characters is shared among them by its bytes.
        `whole_characters` joins tokens that split a character.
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
            if self.prompted:  # a word may run on from the prompt into the reply
                changes = edges[1:-1][scored[1:] != scored[:-1]]
                cuts = np.union1d(cuts, np.intersect1d(changes, character_edges(data)))
            nats = np.add.reduceat(_by_byte(nats, edges), cuts[:-1])
            scored = np.logical_or.reduceat(_by_byte(scored, edges) > 0, cuts[:-1])
            edges = cuts
        for start, stop, value, counted in zip(edges, edges[1:], nats, scored, strict=False):
            text = data[start:stop].decode(errors="backslashreplace")
            yield Span(text, int(start), int(stop), float(value) if counted else None)


@dataclass(frozen=True)
class ScoredQuestion(ScoredDocument):
    """Its own figures are those of the prompt with the right choice."""

    choices: list[ScoredDocument]
    choice_characters: list[int]
    answer: int

    @property
    def choice_nats(self) -> list[float]:
        return [choice.nats for choice in self.choices]

    @property
    def chosen(self) -> int | None:
        """The first choice with the fewest nats. None if the model gave NaN."""
        return _least(np.array(self.choice_nats))

    @property
    def chosen_normalized(self) -> int | None:
        """The same for nats a character, which does not favour short choices."""
        return _least(np.divide(self.choice_nats, self.choice_characters))


def _least(values: NDArray[np.float64]) -> int | None:
    return None if np.isnan(values).any() else int(values.argmin())


def _word_edges(data: bytes) -> NDArray[np.int64]:
    sizes = (len(word[0].encode()) for word in _WORD.finditer(data.decode()))
    return np.cumsum([0, *sizes], dtype=np.int64)


def _by_byte(
    values: NDArray[np.float64 | np.bool_], edges: NDArray[np.int64]
) -> NDArray[np.float64]:
    sizes = np.diff(edges)
    shares: NDArray[np.float64] = np.repeat(values / np.maximum(sizes, 1), sizes)
    # A token of no bytes, such as SentencePiece's leading space, goes to the byte after it.
    empty = sizes == 0
    np.add.at(shares, np.minimum(edges[:-1][empty], len(shares) - 1), values[empty])
    return shares
