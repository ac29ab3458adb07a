"""What a tokenizer puts before a text, and what it loses of one."""

from typing import Any

import numpy as np

from crossent.evaluate.language_model.tokens import Ids, tokenize

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._letter = tokenize(tokenizer, "a").ids.tolist()
        self._letter_length = len(self._decode(self._letter))
        framed = tokenize(tokenizer, "a", framed=True).ids.tolist()
        self.opening: list[int] = framed[: framed.index(self._letter[0])] if self._letter else []
        """The tokens that it puts before any text: BOS for Llama, and none for GPT-2."""

    @property
    def prefix(self) -> int:
        """The token that a text follows when nothing else comes before it."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise ValueError("the tokenizer has no BOS or EOS token to start from; use --protocol hf")

    def lead(self, protocol: str) -> list[int]:
        """What a plain document's first token follows."""
        if protocol == "rolling":
            return [self.prefix]
        return [token for token in self.opening[:1] if token == self.tokenizer.bos_token_id]

    def unknown_tokens(self, ids: Ids, text: str) -> int:
        count = int(np.sum(ids == self.tokenizer.unk_token_id))
        # GPT-2's unknown token is also its end of text, which a completion may ask for by name.
        return count and max(count - text.count(self.tokenizer.unk_token), 0)

    def spell(self, ids: Ids) -> str:
        # After a letter, since a decoder strips the space that begins a text.
        return self._decode(self._letter + ids.tolist())[self._letter_length :]

    def dropped_bytes(self, ids: Ids, text: str) -> int:
        """By how many bytes the tokens fall short of spelling the text.

        The model pays nothing for a byte that the vocabulary lacks or a normaliser removes, and
        no more for a page of unknown text than for a letter of it.
        """
        if self.unknown_tokens(ids, text):
            ids = ids[ids != self.tokenizer.unk_token_id]
        spelled = self.spell(ids)
        if not text[:1].isspace():
            spelled = spelled.removeprefix(" ")  # SentencePiece's own
        # A byte that is left of a broken character comes back as a replacement, which has three.
        broken = max(spelled.count(_REPLACEMENT) - text.count(_REPLACEMENT), 0)
        return max(len(text.encode()) - (len(spelled.encode()) - 2 * broken), 0)

    def _decode(self, ids: list[int]) -> str:
        text: str = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text
