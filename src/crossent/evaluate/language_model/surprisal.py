"""Surprisal by token, word or character."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.tokens import Tokens, character_edges

# As in most vocabularies, a word takes the space before it. Other white space stands alone.
_WORD = re.compile(r" ?\S+|\s+?(?= \S)|\s+")


class Span(NamedTuple):
    text: str
    """A byte that is only part of a character is spelled as an escape, such as `\\xe6`."""
    start: int
    """In bytes of UTF-8, from the start of the document."""
    stop: int
    nats: float | None
    """None for text that was context only."""


@dataclass(frozen=True)
class ScoredDocument:
    tokens: Tokens
    surprisal: NDArray[np.float64]
    """Nats for each token; 0 where it is not `scored`."""
    scored: NDArray[np.bool_]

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
            nats = np.add.reduceat(_by_byte(nats, edges), cuts[:-1])
            scored = np.logical_or.reduceat(_by_byte(scored, edges) > 0, cuts[:-1])
            edges = cuts
        for start, stop, value, counted in zip(edges, edges[1:], nats, scored, strict=False):
            text = data[start:stop].decode(errors="backslashreplace")
            yield Span(text, int(start), int(stop), float(value) if counted else None)

    def scored_bytes(self) -> int:
        if self.scored.all():
            return len(self.tokens.data)
        return int(np.diff(token_edges(self.tokens))[self.scored].sum())


def token_edges(tokens: Tokens) -> NDArray[np.int64]:
    if tokens.edges is None:
        raise ValueError(
            "this tokenizer does not say where its tokens lie in the text, "
            "which --by, --html and --protocol hf need"
        )
    return tokens.edges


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
