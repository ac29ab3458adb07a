"""Facts about a tokenizer: what it puts before a text, what it loses of one, and its padding."""

import re
from typing import Any

import numpy as np

from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.tokens import Ids, tokenize

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# Converters and trainers give such names to tokens that only fill a vocabulary to a round size.
_PADDING = re.compile(r"[<\[].*(pad|unused|dummy).*[>\]]", re.IGNORECASE)
_MOST_PADDING = 4096
# This text shows how a tokenizer normalises and splits, for its checksum.
_SAMPLE = "It's  12345.6\r\n\n\tCaf\xe9 cafe\u0301 \ufb01n \u5e8a\u524d \U0001f600 (x)=y_z ... "


class Vocabulary:
    """A tokenizer, with what is learned about it by tokenizing one letter."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._letter = tokenize(tokenizer, "a").ids.tolist()
        self._letter_length = len(self._decode(self._letter))
        with_special = tokenize(tokenizer, "a", add_special_tokens=True).ids.tolist()
        before_letter = with_special.index(self._letter[0]) if self._letter else 0
        self.opening: list[int] = with_special[:before_letter]
        """The tokens that it puts before any text: BOS for Llama, and none for GPT-2."""

    @property
    def prefix(self) -> int:
        """The token that a text follows when nothing else comes before it."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise ValueError("the tokenizer has no BOS or EOS token to start from; use --protocol hf")

    def lead(self, protocol: str) -> list[int]:
        """Return the tokens that are put before a plain text under `protocol`."""
        if protocol == "rolling":
            return [self.prefix]
        return [token for token in self.opening[:1] if token == self.tokenizer.bos_token_id]

    def digest(self) -> str:
        """Return a checksum that tells the tokenizer from any that would give other tokens."""
        tokenizer = self.tokenizer
        # Its serialised form would not do, because that changes with the library's version.
        rules = sorted(tokenizer.get_vocab().items()), tokenize(tokenizer, _SAMPLE).ids.tolist()
        special = self.opening, tokenizer.bos_token_id, tokenizer.eos_token_id
        return digest([rules, special, getattr(tokenizer, "chat_template", None)])

    def unknown_tokens(self, ids: Ids, text: str) -> int:
        """Return how many of `ids` are the unknown token, except those that `text` spells out."""
        count = int(np.sum(ids == self.tokenizer.unk_token_id))
        # GPT-2's unknown token is also its end of text, which a completion may ask for by name.
        return count and max(count - text.count(self.tokenizer.unk_token), 0)

    def decode(self, ids: Ids) -> str:
        """Return the text of some tokens, with any space that they begin with."""
        # They are decoded after a letter, since a decoder strips the space that begins a text.
        return self._decode(self._letter + ids.tolist())[self._letter_length :]

    def dropped_bytes(self, ids: Ids, text: str) -> int:
        """Return by how many bytes the tokens fall short of spelling the text.

        The model pays nothing for a byte that the vocabulary lacks or a normaliser removes, and no
        more for a page of unknown text than for a letter of it.
        """
        if self.unknown_tokens(ids, text):
            ids = ids[ids != self.tokenizer.unk_token_id]
        spelled = self.decode(ids)
        if not text[:1].isspace():
            spelled = spelled.removeprefix(" ")  # SentencePiece adds this space itself.
        # A stray byte of a broken character is decoded as U+FFFD, which takes two bytes more.
        broken = max(spelled.count(_REPLACEMENT) - text.count(_REPLACEMENT), 0)
        return max(len(text.encode()) - (len(spelled.encode()) - 2 * broken), 0)

    def _decode(self, ids: list[int]) -> str:
        text: str = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text


def check_same_vocabulary(first: Any, second: Any, names: str) -> None:
    """Refuse two tokenizers unless each id means the same in both, or is padding in one alone."""
    if first is second:
        return
    # llama.cpp's converter writes SentencePiece's mark of a space as a space in added tokens.
    ours, theirs = (
        {index: token.replace("\u2581", " ") for token, index in each.get_vocab().items()}
        for each in (first, second)
    )
    for index in sorted(ours.keys() | theirs.keys()):
        one, other = ours.get(index), theirs.get(index)
        if one != other and not (None in (one, other) and _PADDING.fullmatch(one or other or "")):
            raise ValueError(
                f"{names} have different vocabularies: token {index} is "
                + " and ".join("missing" if each is None else repr(each) for each in (one, other))
            )


def unpadded_size(tokenizer: Any) -> int:
    """Return the number of a tokenizer's tokens, without any padding at the end."""
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    return 1 + max(index for token, index in vocabulary.items() if not _PADDING.fullmatch(token))


def is_padded(tokens: int, *widths: int) -> bool:
    """Whether heads of these `widths` each cover all real `tokens`, and differ only by padding."""
    return tokens <= min(widths) and max(widths) - min(widths) <= _MOST_PADDING
