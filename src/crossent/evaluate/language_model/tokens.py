"""Calls the tokenizer, and finds which bytes of the text each token stands for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


class Tokens(NamedTuple):
    """A text with its tokens."""

    data: bytes
    """The text in UTF-8."""
    ids: Ids
    edges: NDArray[np.int64] | None
    """Byte offsets: token i is `data[edges[i] : edges[i + 1]]`. Some tokenizers give none."""


def tokenize(
    tokenizer: Any, text: str, *, literal: bool = False, add_special_tokens: bool = False
) -> Tokens:
    """Return a text's tokens.

    With `literal`, a special token's name is read as ordinary text. With `add_special_tokens`, the
    tokenizer adds its own, such as BOS.
    """
    data, has_offsets = text.encode(), getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(
        text,
        add_special_tokens=add_special_tokens,
        split_special_tokens=literal and not is_mistral_common(tokenizer),
        return_attention_mask=False,
        return_offsets_mapping=has_offsets,
        verbose=False,
    )
    ids = np.array(encoded["input_ids"], dtype=np.int64)
    if not has_offsets or not len(ids):
        return Tokens(data, ids, encoded.get("edges"))  # A GGUF file's tokenizer gives them itself.
    edges = _byte_level_edges(tokenizer, encoded, text)
    if edges is None or edges[-1] != len(data):
        edges = _offset_edges(np.array(encoded["offset_mapping"]), data)
    return Tokens(data, ids, edges)


def is_mistral_common(tokenizer: Any) -> bool:
    """Whether it is Mistral's tokenizer, which always reads names as text and takes no option."""
    return any(kind.__name__ == "MistralCommonBackend" for kind in type(tokenizer).__mro__)


def joined(parts: Sequence[Tokens]) -> Tokens:
    """Return the texts one after another, each with the tokens that it had."""
    if len(parts) == 1:
        return parts[0]
    data, ids = b"".join(part.data for part in parts), np.concatenate([part.ids for part in parts])
    sizes = [np.diff(part.edges) for part in parts if part.edges is not None]
    if len(sizes) < len(parts):
        return Tokens(data, ids, None)
    return Tokens(data, ids, np.cumsum(np.concatenate([[0], *sizes]), dtype=np.int64))


def shared_length(first: Ids, second: Ids) -> int:
    """Return how many tokens both begin with."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def token_edges(tokens: Tokens) -> NDArray[np.int64]:
    """Return the tokens' byte offsets, or raise a `ValueError` if the tokenizer gave none."""
    if tokens.edges is None:
        raise ValueError(
            "this tokenizer does not say where its tokens lie in the text, "
            "which --by, --html and the protocols hf and llama.cpp need"
        )
    return tokens.edges


def character_edges(data: bytes) -> NDArray[np.int64]:
    """Return the offset at which each character of UTF-8 starts, and then that of the end."""
    # Every byte but a character's first has the form 10xxxxxx.
    starts = np.flatnonzero((np.frombuffer(data, np.uint8) & 0xC0) != 0x80)
    return np.append(starts, len(data)).astype(np.int64)


def _byte_level_edges(tokenizer: Any, encoded: Any, text: str) -> NDArray[np.int64] | None:
    """Return the byte offsets under a byte-level vocabulary, or `None` under any other.

    Such a vocabulary spells each byte as one letter, so a token's length is its number of bytes.
    """
    backend = tokenizer.backend_tokenizer
    if type(backend.decoder).__name__ != "ByteLevel":
        return None
    spelled = encoded.tokens()
    if backend.decoder.decode(spelled) != text:
        return None  # The tokenizer has normalised the text.
    return np.cumsum([0, *map(len, spelled)], dtype=np.int64)


def _offset_edges(offsets: NDArray[np.int64], data: bytes) -> NDArray[np.int64]:
    """Turn the tokenizer's character offsets into byte offsets.

    Tokens that share a character are given equal parts of its bytes.
    """
    starts, ends = character_edges(data)[offsets].T
    edges = np.maximum.accumulate(np.concatenate([[0], ends[:-1], [len(data)]]))
    # A token that the tokenizer adds, such as T5's EOS, is empty and says that it lies at 0.
    overlaps = (starts[1:] < ends[:-1]) & (starts[1:] < ends[1:])
    shared = np.concatenate([[False], overlaps, [False]])
    known = np.flatnonzero(~shared)
    even = np.interp(np.arange(len(edges)), known, edges[known]).astype(np.int64)
    # The later token keeps at least a byte, as SentencePiece's lone space claims the next letter.
    return np.maximum.accumulate(np.minimum(even, edges - shared))
