"""A run of tokens with the windows that score it, and those of a plain text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.tokens import Tokens, token_edges, tokenize
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import Window, cut


class Passage(NamedTuple):
    lead: list[int]
    """Tokens before the text, such as BOS. The windows count them."""
    tokens: Tokens
    scored: NDArray[np.bool_]
    windows: list[Window]
    scored_bytes: int
    dropped_bytes: int
    unknown_tokens: int
    splits_token: bool = False
    """Whether its prompt ends inside a token."""


def text_passage(
    vocabulary: Vocabulary, text: str, place: str, protocol: str, context: int, stride: int
) -> Passage:
    lead, tokens = vocabulary.lead(protocol), tokenize(vocabulary.tokenizer, text, literal=True)
    if text and not len(tokens.ids):
        raise ValueError(f"the tokenizer drops all of {place}, so it has no score")
    windows = list(cut(len(lead) + len(tokens.ids), protocol, context, stride))
    scored = np.zeros(len(tokens.ids), bool)
    for window in windows:
        scored[window.first - len(lead) : window.stop - len(lead)] = True

    dropped = vocabulary.dropped_bytes(tokens.ids, text)
    scored_bytes = len(tokens.data) - dropped
    if not scored.all():
        scored_bytes = int(np.diff(token_edges(tokens))[scored].sum())
        if dropped:  # the edges give each dropped byte to a neighbouring token
            scored_bytes = min(scored_bytes, len(vocabulary.spell(tokens.ids[scored]).encode()))
    unknown = vocabulary.unknown_tokens(tokens.ids, "")
    return Passage(lead, tokens, scored, windows, scored_bytes, dropped, unknown)


def reply_window(first: int, stop: int, context: int, what: str) -> Window:
    """The window of a reply and as much of its prompt's end as fits."""
    if stop <= first:
        raise ValueError(f"{what} has no score, as the tokenizer drops all of it")
    if stop - first > context:
        raise ValueError(f"{what} has {stop - first:,} tokens, but the context is {context:,}")
    return Window(max(stop - 1 - context, 0), first, stop)
