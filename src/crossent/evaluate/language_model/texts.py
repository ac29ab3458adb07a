"""The types of a tokenized document, and the tokenizing of a plain text."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.tokens import Ids, Tokens, token_edges, tokenize
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import WindowBounds, cut_windows


class TokenizedText(NamedTuple):
    """One sequence of tokens for the model: a plain text, or a prompt with its reply.

    Attributes:
        lead: The tokens that are put before the text, such as BOS. They are never scored.
        tokens: The text's own tokens.
        scored: Whether each of those is scored.
        windows: The calls of the model that score them. Their positions count the lead too.
        scored_bytes, dropped_bytes, unknown_tokens: Its part of those counts in `TextScore`.
        splits_token: Whether its prompt ends inside a token.
        repeats_lead: Whether the lead also replaces every later window's first token, as in
            llama.cpp.
    """

    lead: list[int]
    tokens: Tokens
    scored: NDArray[np.bool_]
    windows: list[WindowBounds]
    scored_bytes: int
    dropped_bytes: int
    unknown_tokens: int
    splits_token: bool = False
    repeats_lead: bool = False

    @property
    def all_ids(self) -> Ids:
        return np.concatenate([np.array(self.lead, np.int64), self.tokens.ids])


@dataclass(frozen=True)
class TokenizedDocument:
    """A document of any kind as one or more texts.

    Each scored token has a slot, which is its index in the arrays of results or of saved states.
    Windows are reordered for batching, and the slots say where their results belong.

    Attributes:
        prompted: Whether it has a prompt, as all but a plain text do.
        texts: Its texts. A question has one for each choice.
        answer: For a question, the index of the right choice.
        choice_characters: For a question, the length of each choice.
        first_slot: If it was read from a saved reference, its first slot there.
    """

    prompted: bool
    texts: list[TokenizedText]
    answer: int | None = None
    choice_characters: list[int] = field(default_factory=list)
    first_slot: int = 0

    @cached_property
    def slots(self) -> list[range]:
        """The slots of each text, counted from the document's first.

        Equal choices share theirs, so that rounding cannot break their tie.
        """
        known: dict[tuple[bytes, bytes], range] = {}
        slots, count = [], 0
        for text in self.texts:
            key = text.all_ids.tobytes(), text.scored.tobytes()
            if key not in known:
                known[key] = range(count, count + int(text.scored.sum()))
                count = known[key].stop
            slots.append(known[key])
        return slots

    @property
    def slot_count(self) -> int:
        return max(slots.stop for slots in self.slots)

    @property
    def counted(self) -> range:
        """The indices of the texts that count towards the totals. Of a question, its answer."""
        if self.answer is None:
            return range(len(self.texts))
        return range(self.answer, self.answer + 1)


def plain_text(
    vocabulary: Vocabulary, text: str, place: str, protocol: str, context: int, stride: int
) -> TokenizedText:
    """Tokenize a plain text, and cut it into the windows of `protocol`."""
    is_llama_cpp = protocol == "llama.cpp"
    if is_llama_cpp:
        text = text.removesuffix("\n")  # llama-perplexity does this when it reads a file.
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
        if dropped:  # The edges count each dropped byte to a neighbouring token.
            scored_bytes = min(scored_bytes, len(vocabulary.decode(tokens.ids[scored]).encode()))
    unknown = vocabulary.unknown_tokens(tokens.ids, "")
    counts = scored_bytes, dropped, unknown
    return TokenizedText(lead, tokens, scored, windows, *counts, repeats_lead=is_llama_cpp)


def reply_window(first: int, stop: int, context: int, what: str) -> WindowBounds:
    """Return the window that scores tokens `first` to `stop - 1`, after as much prompt as fits.

    `what` names the reply in messages.
    """
    if stop <= first:
        raise ValueError(f"{what} has no score, as the tokenizer drops all of it")
    if stop - first > context:
        raise ValueError(f"{what} has {stop - first:,} tokens, but the context is {context:,}")
    return WindowBounds(max(stop - 1 - context, 0), first, stop)
