"""Runs a GGUF file in llama.cpp, through the C interface that llama-cpp-python exposes.

That package's `Llama` class would hold the logits of a whole context, and compute them for every
position.
"""

import ctypes
import logging
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.report import ModelInfo
from crossent.evaluate.language_model.rows import Window
from crossent.evaluate.language_model.runtimes.gguf_tokenizer import GgufTokenizer
from crossent.evaluate.language_model.runtimes.loading import choose_device, load_tokenizer
from crossent.evaluate.language_model.runtimes.runtime import Runtime
from crossent.evaluate.language_model.vocabulary import check_same_vocabulary
from crossent.kernels.sizes import round_up

# A call reads as many tokens as one of `Llama` does, so that the results are the same.
_CALL_TOKENS = 512
# llama.cpp rounds a context up to a multiple of this.
_CONTEXT_STEP = 256


class GgufModel(Runtime):
    """A GGUF model, which runs one window at a time."""

    def __init__(self, name: str, tokenizer: Any, device: str | None, trusted: bool) -> None:
        # llama.cpp describes each step of loading on standard error.
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        llama_cpp.llama_backend_init()
        options, wanted = llama_cpp.llama_model_default_params(), choose_device(device)
        on_gpu = wanted.type != "cpu" and llama_cpp.llama_supports_gpu_offload()
        options.n_gpu_layers = -1 if on_gpu else 0
        if on_gpu and wanted.index is not None:
            options.split_mode, options.main_gpu = llama_cpp.LLAMA_SPLIT_MODE_NONE, wanted.index
        self._model = model = llama_cpp.llama_model_load_from_file(os.fsencode(name), options)
        if model is None:
            raise ValueError(
                f"llama.cpp cannot load {name}: it is cut or damaged, or of a kind that "
                f"llama-cpp-python {llama_cpp.__version__} does not know"
            )
        self._contexts: dict[int, Any] = {}
        weakref.finalize(self, _free, self._contexts, model)
        architecture = self._metadata("general.architecture")
        is_causal = self._metadata(f"{architecture}.attention.causal") != "false"
        if llama_cpp.llama_model_has_encoder(model) or not is_causal:
            raise ValueError(f"{name} is not a causal model, and only those are run from GGUF")

        self.files = _shards(Path(name))
        runtime = f"llama-cpp-python {llama_cpp.__version__}{' on a GPU' if on_gpu else ''}"
        size = sum(file.stat().st_size for file in self.files)
        self.facts = ModelInfo(name, self._file_type(), runtime, size)
        self.longest_context = llama_cpp.llama_model_n_ctx_train(model) or None
        template = self._metadata("tokenizer.chat_template")
        self.tokenizer = own = GgufTokenizer(llama_cpp.llama_model_get_vocab(model), template)
        self.classes = len(own)
        if tokenizer is not None:
            self.tokenizer = load_tokenizer(tokenizer, name, trusted)
            check_same_vocabulary(own, self.tokenizer, f"{name} and --tokenizer")

    def logits(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        (window,) = batch.windows
        # Choices that share a window repeat its positions.
        columns, order = np.unique(window.columns, return_inverse=True)
        chunks = self._decode_in_chunks(window, columns)
        if len(columns) < len(order):
            whole = torch.cat([logits.clone() for logits in chunks])
            yield from (whole[torch.from_numpy(order[piece])] for piece in pieces)
        else:
            yield from self._regrouped(chunks, [len(order[piece]) for piece in pieces])

    def _regrouped(self, chunks: Iterator[Tensor], sizes: list[int]) -> Iterator[Tensor]:
        """Yield the same rows in pieces of these sizes. Each chunk overwrites the one before."""
        chunk = torch.empty(0, self.classes)
        for size in sizes:
            earlier, missing = [], size
            while len(chunk) < missing:
                if len(chunk):
                    earlier.append(chunk.clone())
                missing -= len(chunk)
                chunk = next(chunks)
            last, chunk = chunk[:missing], chunk[missing:]
            yield torch.cat([*earlier, last]) if earlier else last

    def _decode_in_chunks(self, window: Window, columns: Any) -> Iterator[Tensor]:
        """Yield the logits at `columns`, call by call, as views of llama.cpp's own memory."""
        context = self._context(len(window.inputs))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        wanted = np.zeros(len(window.inputs), np.int8)
        wanted[columns] = 1
        for start in range(0, len(wanted), _CALL_TOKENS):
            tokens = window.inputs[start : start + _CALL_TOKENS].astype(np.int32)
            flags = wanted[start : start + _CALL_TOKENS]
            call = llama_cpp.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens))
            call.logits = np.ctypeslib.as_ctypes(flags)
            if status := llama_cpp.llama_decode(context, call):
                raise ValueError(f"llama.cpp cannot run {self.facts.model} (status {status})")
            if count := int(flags.sum()):
                logits = llama_cpp.llama_get_logits(context)
                yield torch.from_numpy(np.ctypeslib.as_array(logits, (count, self.classes)))

    def _context(self, tokens: int) -> Any:
        """Return a context just large enough for `tokens`, as the longest can take many GiB."""
        size = round_up(tokens, _CONTEXT_STEP)
        if size not in self._contexts:
            _free(self._contexts)
            options = llama_cpp.llama_context_default_params()
            options.n_ctx, options.n_batch, options.n_ubatch = size, _CALL_TOKENS, _CALL_TOKENS
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
            if (context := llama_cpp.llama_init_from_model(self._model, options)) is None:
                raise ValueError(f"llama.cpp has no room for {size:,} tokens; lower --context")
            self._contexts[size] = context
        return self._contexts[size]

    def _metadata(self, key: str) -> str | None:
        read = llama_cpp.llama_model_meta_val_str
        if (size := read(self._model, key.encode(), None, 0)) < 0:
            return None
        value = ctypes.create_string_buffer(size + 1)
        read(self._model, key.encode(), value, size + 1)
        return value.value.decode(errors="replace")

    def _file_type(self) -> str:
        """Return the name of the file's quantisation, such as Q4_K_M."""
        number = self._metadata("general.file_type")
        for name, value in vars(llama_cpp).items():
            found = re.fullmatch("LLAMA_FTYPE_(ALL|MOSTLY)_(.*)", name)
            if found and str(value) == number:
                return found[2]
        description = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_desc(self._model, description, len(description))
        return description.value.decode().split(maxsplit=2)[-1]


def _free(contexts: dict[int, Any], model: Any = None) -> None:
    while contexts:
        llama_cpp.llama_free(contexts.popitem()[1])
    if model is not None:
        llama_cpp.llama_model_free(model)


def _shards(path: Path) -> list[Path]:
    """Return all the files of a model that may be split, given one like `a-00001-of-00003.gguf`."""
    if (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)) is None:
        return [path]
    stem, count = split.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
