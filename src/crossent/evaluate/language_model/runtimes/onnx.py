"""Runs an ONNX model in ONNX Runtime."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor
from transformers import AutoConfig

from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.report import ModelInfo
from crossent.evaluate.language_model.runtimes import loading
from crossent.evaluate.language_model.runtimes.runtime import (
    CAUSALITY_TOKENS,
    Runtime,
    check_causal,
)
from crossent.evaluate.language_model.tokens import Ids

_CACHE = re.compile(r"past(_key|_value|_key_values)?[._]\d.*")
# These inputs are given zeros, which choose the branch without a cache and all positions' logits.
_ZEROS = ("use_cache_branch", "num_logits_to_keep", "logits_to_keep", "token_type_ids")


class OnnxModel(Runtime):
    """An ONNX model, whose tokenizer and configuration lie beside it, or one folder up."""

    def __init__(
        self, name: str, tokenizer: Any, device: str | None, trusted: bool, first: Runtime | None
    ) -> None:
        path = Path(name)
        try:
            dtype, data_files = _weights(path)
            self._session = _session(name, loading.choose_device(device))
        except Exception as error:  # Protocol Buffers and ONNX Runtime have their own types.
            raise ValueError(f"cannot load {name} as ONNX: {loading.first_line(error)}") from error
        self.files = [path, *data_files]
        on_gpu = self._session.get_providers()[0] == "CUDAExecutionProvider"
        runtime = f"ONNX Runtime {onnxruntime.__version__}{' on a GPU' if on_gpu else ''}"
        self.facts = ModelInfo(name, dtype, runtime, sum(f.stat().st_size for f in self.files))

        folder = path.absolute().parent
        if folder.name == "onnx" and not loading.has_tokenizer(str(folder)):
            folder = folder.parent
        if tokenizer is None and not loading.has_tokenizer(str(folder)):
            if first is None:
                raise ValueError(
                    f"{name} has no tokenizer files beside it; name one with --tokenizer"
                )
            tokenizer = first.tokenizer
        self.tokenizer = loading.load_tokenizer(tokenizer, str(folder), trusted)

        inputs = {each.name: each for each in self._session.get_inputs()}
        if "input_ids" not in inputs or len(inputs["input_ids"].shape) != 2:
            raise ValueError(f"{name} has no input 'input_ids' of [batch, tokens]: {list(inputs)}")
        rows, length = (n if isinstance(n, int) else None for n in inputs["input_ids"].shape)
        self._rows, self._length = rows, length
        self.longest_context = length or _context_in(folder)
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = "logits" if "logits" in outputs else outputs[0]
        # Both rows go in one call if they can, since dynamic quantisation scales each call anew.
        tokens = CAUSALITY_TOKENS.numpy()
        logits = torch.cat(
            [self._run(each) for each in (tokens[:, None] if rows == 1 else [tokens])]
        )
        check_causal(name, logits.float(), torch.finfo(logits.dtype).eps)
        self.classes = logits.shape[-1]

    def logits(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        (window,) = batch.windows
        logits = self._run(window.inputs[None])[0]
        for columns in (batch.columns[piece] for piece in pieces):
            is_range = bool((columns.diff() == 1).all())
            yield logits[columns[0] : columns[-1] + 1] if is_range else logits[columns]

    def _run(self, tokens: Ids) -> Tensor:
        """Return the logits as `[rows, tokens, classes]`. An input of fixed size is padded."""
        rows, length = tokens.shape
        padded = np.zeros((self._rows or rows, self._length or length), np.int64)
        padded[:rows, :length] = tokens
        feed = {each.name: self._input(each, padded) for each in self._session.get_inputs()}
        try:
            (logits,) = self._session.run([self._output], feed)
        except Exception as error:  # ONNX Runtime has its own types.
            cause = loading.first_line(error)
            raise ValueError(f"ONNX Runtime cannot run {self.facts.model}: {cause}") from error
        if logits.ndim != 3 or logits.shape[:2] != padded.shape:
            raise ValueError(
                f"{self.facts.model} gives {self._output!r} of shape {logits.shape} for tokens of "
                f"shape {padded.shape}, and not the logits of every position"
            )
        return torch.from_numpy(logits)[:rows, :length]

    def _input(self, wanted: Any, tokens: Ids) -> Any:
        """Return the array to feed to the input that ONNX Runtime describes as `wanted`."""
        name, (rows, length) = wanted.name, tokens.shape
        kind = getattr(onnx.TensorProto, wanted.type.removeprefix("tensor(")[:-1].upper())
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
        known = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.tile(np.arange(length), (rows, 1)),
            "cache_position": np.arange(length),
        }
        if name in known:
            return known[name].astype(dtype)
        if name in _ZEROS:
            return np.zeros(
                tokens.shape if len(wanted.shape) == 2 else [1] * len(wanted.shape), dtype
            )
        free = [axis for axis, size in enumerate(wanted.shape) if not isinstance(size, int)]
        if _CACHE.fullmatch(name) and free:
            # Its last free axis is the length, and any other is the batch.
            shape = [rows if axis in free else size for axis, size in enumerate(wanted.shape)]
            shape[free[-1]] = 0
            return np.zeros(shape, dtype)
        raise ValueError(
            f"{self.facts.model} wants the input {name!r} of shape {wanted.shape}; only tokens, "
            "an attention mask, positions and an empty cache can be given"
        )


def _session(name: str, device: torch.device) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # An error is raised, and need not be printed too.
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would keep the cores busy between calls, while PyTorch's need them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    return onnxruntime.InferenceSession(name, options, providers)


def _weights(path: Path) -> tuple[str, list[Path]]:
    """Return the types that hold a tenth or more of the weights, and any separate weight files."""
    counts: Counter[str] = Counter()
    files, graphs = set(), [onnx.load(path, load_external_data=False).graph]
    for graph in graphs:
        attributes = [(node, each) for node in graph.node for each in node.attribute]
        graphs += [each.g for _, each in attributes if each.HasField("g")]
        # Weights of a few bits are packed into bytes.
        bits = {name: a.i for node, a in attributes if a.name == "bits" for name in node.input[:2]}
        for tensor in (*graph.initializer, *(a.t for _, a in attributes if a.HasField("t"))):
            kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
            count = math.prod(tensor.dims)
            if kind == "uint8" and tensor.name in bits:
                kind, count = f"int{bits[tensor.name]}", count * 8 // bits[tensor.name]
            counts[kind] += count
            files |= {path.parent / e.value for e in tensor.external_data if e.key == "location"}
    kinds = [kind for kind, count in counts.most_common() if 10 * count >= counts.total()]
    return " and ".join(kinds), sorted(files)


def _context_in(folder: Path) -> int | None:
    try:
        return loading.longest_context(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except (OSError, ValueError):  # It has no configuration that Transformers knows.
        return None
