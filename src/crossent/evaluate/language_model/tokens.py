"""A document's tokens, and the bytes that each stands for."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Tokens(NamedTuple):
    data: bytes
    """The text in UTF-8."""
    ids: NDArray[np.int64]
    edges: NDArray[np.int64] | None
    """Token i is `data[edges[i] : edges[i + 1]]`. None if the tokenizer gives no offsets."""


def tokenize(tokenizer: Any, text: str) -> Tokens:
    """Tokens of the text alone. A special token's name in it is text like any other."""
    data, has_offsets = text.encode(), getattr(tokenizer, "is_fast", False)
    encoded = tokenizer(
        text,
        add_special_tokens=False,
        split_special_tokens=True,
        return_attention_mask=False,
        return_offsets_mapping=has_offsets,
        verbose=False,
    )
    ids = np.array(encoded["input_ids"], dtype=np.int64)
    if not has_offsets or not len(ids):
        return Tokens(data, ids, None)
    edges = _byte_level_edges(tokenizer, encoded, text)
    if edges is None or edges[-1] != len(data):
        edges = _offset_edges(np.array(encoded["offset_mapping"]), data)
    return Tokens(data, ids, edges)


def prefix_token(tokenizer: Any, protocol: str) -> int | None:
    """The token that a document's first token follows."""
    first: int | None = tokenizer.bos_token_id
    if protocol == "hf":
        # The guide takes what the tokenizer gives: Llama's adds a token, and GPT-2's does not.
        return first if tokenizer("a")["input_ids"][:1] == [first] else None
    first = tokenizer.eos_token_id if first is None else first
    if first is None:
        raise ValueError("the tokenizer has no BOS or EOS token to start from; use --protocol hf")
    return first


def character_edges(data: bytes) -> NDArray[np.int64]:
    """Where each character of UTF-8 starts, and then the end."""
    starts = np.flatnonzero((np.frombuffer(data, np.uint8) & 0xC0) != 0x80)
    return np.append(starts, len(data)).astype(np.int64)


def _byte_level_edges(tokenizer: Any, encoded: Any, text: str) -> NDArray[np.int64] | None:
    """A byte-level vocabulary spells each byte as one letter, so a token's length is its size."""
    backend = tokenizer.backend_tokenizer
    if type(backend.decoder).__name__ != "ByteLevel":
        return None
    spelled = encoded.tokens()
    if backend.decoder.decode(spelled) != text:
        return None  # the tokenizer normalised the text
    return np.cumsum([0, *map(len, spelled)], dtype=np.int64)


def _offset_edges(offsets: NDArray[np.int64], data: bytes) -> NDArray[np.int64]:
    """Offsets count characters, so tokens that share one are given equal parts of its bytes."""
    starts, ends = character_edges(data)[offsets].T
    edges = np.maximum.accumulate(np.concatenate([[0], ends[:-1], [len(data)]]))
    known = np.flatnonzero(np.concatenate([[True], starts[1:] >= ends[:-1], [True]]))
    return np.interp(np.arange(len(edges)), known, edges[known]).astype(np.int64)
