"""A tokenized document: its texts, which of their tokens are scored, and in which windows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.tokens import Ids, Tokens, token_edges, tokenize
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import WindowBounds, cut_windows


class TokenizedText(NamedTuple):
    """A plain text, or a prompt with its reply."""

    lead: list[int]
    """Tokens before the text, such as BOS. The windows count them."""
    tokens: Tokens
    scored: NDArray[np.bool_]
    windows: list[WindowBounds]
    scored_bytes: int
    dropped_bytes: int
    unknown_tokens: int
    splits_token: bool = False
    """Whether its prompt ends inside a token."""
    repeats_lead: bool = False
    """Whether the lead also takes the place of every later window's first token."""

    @property
    def all_ids(self) -> Ids:
        return np.concatenate([np.array(self.lead, np.int64), self.tokens.ids])


@dataclass(frozen=True)
class TokenizedDocument:
    """Each scored token has a slot: its place in the arrays of results or of saved states."""

    prompted: bool
    """False for a plain text."""
    texts: list[TokenizedText]
    """A question has one for each choice."""
    answer: int | None = None
    """None unless it is a question."""
    choice_characters: list[int] = field(default_factory=list)
    first_slot: int = 0
    """In the saved reference that it was read from."""

    @cached_property
    def slots(self) -> list[range]:
        """Those of each text, counted from the document's first.

        Equal choices share theirs, so that rounding cannot break their tie.
        """
        known: dict[tuple[bytes, bytes], range] = {}
        slots, count = [], 0
        for text in self.texts:
            key = text.all_ids.tobytes(), text.scored.tobytes()
            if key not in known:
                known[key] = range(count, count := count + int(text.scored.sum()))
            slots.append(known[key])
        return slots

    @property
    def slot_count(self) -> int:
        return max(slots.stop for slots in self.slots)

    @property
    def counted(self) -> range:
        """Which texts count towards the totals. Of a question, that is the answer."""
        if self.answer is None:
            return range(len(self.texts))
        return range(self.answer, self.answer + 1)


def plain_text(
    vocabulary: Vocabulary, text: str, place: str, protocol: str, context: int, stride: int
) -> TokenizedText:
    is_llama_cpp = protocol == "llama.cpp"
    if is_llama_cpp:
        text = text.removesuffix("\n")  # So does llama-perplexity on reading a file.
    lead, tokens = vocabulary.lead(protocol), tokenize(vocabulary.tokenizer, text, literal=True)
    if text and not len(tokens.ids):
        raise ValueError(f"the tokenizer drops all of {place}, so it has no score")
    windows = list(cut_windows(len(lead) + len(tokens.ids), protocol, context, stride))
    scored = np.zeros(len(tokens.ids), bool)
    for window in windows:
        scored[window.first - len(lead) : window.stop - len(lead)] = True

    dropped = vocabulary.dropped_bytes(tokens.ids, text)
    scored_bytes = len(tokens.data) - dropped
    if not scored.all():
        scored_bytes = int(np.diff(token_edges(tokens))[scored].sum())
        if dropped:  # the edges give each dropped byte to a neighbouring token
            scored_bytes = min(scored_bytes, len(vocabulary.decode(tokens.ids[scored]).encode()))
    unknown = vocabulary.unknown_tokens(tokens.ids, "")
    counts = scored_bytes, dropped, unknown
    return TokenizedText(lead, tokens, scored, windows, *counts, repeats_lead=is_llama_cpp)


def reply_window(first: int, stop: int, context: int, what: str) -> WindowBounds:
    """The window of a reply and as much of its prompt's end as fits."""
    if stop <= first:
        raise ValueError(f"{what} has no score, as the tokenizer drops all of it")
    if stop - first > context:
        raise ValueError(f"{what} has {stop - first:,} tokens, but the context is {context:,}")
    return WindowBounds(max(stop - 1 - context, 0), first, stop)
