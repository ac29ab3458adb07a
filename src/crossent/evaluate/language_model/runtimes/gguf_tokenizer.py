"""A GGUF file's own tokenizer, with the part of Transformers' interface that `lm` uses."""

import ctypes
from functools import cached_property
from typing import Any

import llama_cpp
import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template


class GgufTokenizer:
    """The tokenizer of an open GGUF model. It must not be used once that model is freed."""

    def __init__(self, vocabulary: Any, chat_template: str | None) -> None:
        self._vocabulary, self.chat_template = vocabulary, chat_template
        size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        names = (llama_cpp.llama_vocab_get_text(vocabulary, token) for token in range(size))
        self._names: list[str] = [name.decode(errors="replace") for name in names]
        kinds = (llama_cpp.llama_vocab_get_attr(vocabulary, token) for token in range(size))
        unknown = (i for i, kind in enumerate(kinds) if kind & llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN)
        self.bos_token_id, self.bos_token = self._special(llama_cpp.llama_vocab_bos(vocabulary))
        self.eos_token_id, self.eos_token = self._special(llama_cpp.llama_vocab_eos(vocabulary))
        self.unk_token_id, self.unk_token = self._special(next(unknown, -1))

    def __len__(self) -> int:
        return len(self._names)

    def __call__(
        self, text: str, *, add_special_tokens: bool, split_special_tokens: bool, **_: Any
    ) -> dict[str, Any]:
        """Return the token ids under "input_ids", and their byte offsets under "edges"."""
        data = text.encode()
        tokens = (llama_cpp.llama_token * (2 * len(data) + 8))()
        count = llama_cpp.llama_tokenize(
            self._vocabulary,
            data,
            len(data),
            tokens,
            len(tokens),
            add_special_tokens,
            not split_special_tokens,
        )
        if count < 0:
            raise ValueError("llama.cpp cannot tokenize this text; name one with --tokenizer")
        ids = tokens[:count]
        return {"input_ids": ids, "edges": self._edges(ids, data)}

    def decode(self, ids: list[int], **_: Any) -> str:
        return b"".join(self._pieces[token] for token in ids).decode(errors="replace")

    def get_vocab(self) -> dict[str, int]:
        return {name: token for token, name in enumerate(self._names)}

    def convert_ids_to_tokens(self, token: int) -> str:
        return self._names[token]

    def apply_chat_template(
        self, messages: Any, *, tools: Any, add_generation_prompt: bool, **_: Any
    ) -> Any:
        rendered: Any = render_jinja_template(
            [messages],
            tools=tools,
            chat_template=self.chat_template,
            add_generation_prompt=add_generation_prompt,
            bos_token=self.bos_token or "",
            eos_token=self.eos_token or "",
        )
        return rendered[0][0]  # The texts come first, and then where their replies lie.

    def _special(self, token: int) -> tuple[int | None, str | None]:
        return (None, None) if token < 0 else (token, self._names[token])

    @cached_property
    def _pieces(self) -> list[bytes]:
        """The bytes that each token stands for."""
        piece: Any = ctypes.create_string_buffer(
            max(len(name.encode()) for name in self._names) + 8
        )
        return [
            piece[: llama_cpp.llama_token_to_piece(self._vocabulary, t, piece, len(piece), 0, True)]
            for t in range(len(self))
        ]

    def _edges(self, ids: list[int], data: bytes) -> Any:
        """Return the byte offsets, by looking for each token's bytes where the last one's ended.

        SentencePiece adds a space before a text, which then takes no bytes. A token that does not
        match, such as the unknown one, takes none either, and its bytes go to the next that does.
        """
        edges = [0]
        for token in ids:
            piece, at = self._pieces[token], edges[-1]
            if not data.startswith(piece, at):
                piece = piece.removeprefix(b" ")
                at = data.find(piece, at, at + len(piece) + 64)
            edges.append(edges[-1] if at < 0 else at + len(piece))
        return np.array([*edges[:-1], len(data)], np.int64)
