"""Runs a Transformers model, with whichever shortcuts give the results of its own forward pass.

There are three ways to the results, from the least memory to the most: the head fused with the
loss, the model's own head on a few positions at a time, and the whole logits. The first two are
each tried against the third on a few tokens before they are used.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from crossent.evaluate.language_model import heads
from crossent.evaluate.language_model.batches import Batch, as_batch
from crossent.evaluate.language_model.heads import BatchStats
from crossent.evaluate.language_model.report import ModelInfo
from crossent.evaluate.language_model.rows import Window
from crossent.evaluate.language_model.runtimes.loading import LoadedModel, longest_context
from crossent.evaluate.language_model.runtimes.runtime import (
    CAUSALITY_TOKENS,
    Runtime,
    check_causal,
)
from crossent.evaluate.language_model.tokens import Ids
from crossent.hf.deferred import DeferredLogits, logits_deferred
from crossent.hf.head import language_model_in, through_head
from crossent.hf.overrides import body_replaced

# A head treats each position alone, so a few show what it does.
_HEAD_TOKENS = 10
# A CPU is busy once a batch's hidden states have this many values. More would only take memory.
_CPU_VALUES, _FEWEST_TOKENS = 1 << 19, 256
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")
_ADAPTER_WEIGHTS = "adapter_model.*"
_SETTINGS = ("config.json", "adapter_config.json", "*.py")


class TransformersModel(Runtime):
    """A Transformers model. Making one runs it on a few tokens, to check that it is causal."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.model = model = language_model_in(loaded.wrapped)
        self._wrapped, self.tokenizer = loaded.wrapped, loaded.tokenizer
        weights = [file for folder in loaded.folders for file in _weight_files(folder)]
        settings = (f for folder in loaded.folders for name in _SETTINGS for f in folder.glob(name))
        self.files = weights + sorted(settings)
        size = sum(file.stat().st_size for file in weights) or None
        runtime = f"Transformers {transformers.__version__}"
        self.facts = ModelInfo(loaded.name, _real_type(model), runtime, size)
        self.longest_context = longest_context(model.config)
        self.decoder_start = _decoder_start(model, loaded.name)
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        self._embeddings, width = model.get_input_embeddings().weight.shape
        if self.device.type == "cpu":
            self.batch_tokens = min(max(_CPU_VALUES // width, _FEWEST_TOKENS), self.batch_tokens)

        parameters = inspect.signature(model.forward).parameters.values()
        takes_use_cache = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
        self._options = {"return_dict": True} | ({"use_cache": False} if takes_use_cache else {})
        self._runs_head_in_pieces: bool | None = None
        with self.running():
            self.classes = self._check_causal()

    @property
    def token_limit(self) -> int:
        return min(self.classes, int(self._embeddings))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turn dropout off, then leave each of the caller's modules in the mode that it had."""
        modes = [(module, module.training) for module in self._wrapped.modules()]
        self._wrapped.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes:
                module.training = training

    def logits(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        if self._runs_head_in_pieces is None:
            self._runs_head_in_pieces = self._can_run_head_in_pieces(batch.windows[0])
        return (self._logits_in_pieces if self._runs_head_in_pieces else self.whole_logits)(
            batch, pieces
        )

    def measure(self, batch: Batch) -> BatchStats:
        if self.fused is None:
            self.fused = self._can_fuse_head(batch.windows[0])
        return self._fused(batch) if self.fused else super().measure(batch)

    def may_batch(self, longest: int) -> bool:
        return not (
            self.rounds_coarsely
            or self._reads_whole_input(self.model)
            or self._changes_with_length(longest)
        )

    def forward(self, batch: Batch) -> Any:
        """Call the model once, as it is, and return its logits."""
        return self._wrapped(**self._arguments(batch)).logits

    def whole_logits(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        """Do as `logits` does, from the whole logits of one plain call."""
        logits = self.forward(batch)
        for piece in pieces:
            yield logits[batch.rows[piece], batch.columns[piece]]

    @property
    def rounding(self) -> float:
        """The relative precision of its coarsest type."""
        types = {weight.dtype for weight in self.model.parameters() if weight.is_floating_point()}
        if torch.is_autocast_enabled(self.device.type):
            types.add(torch.get_autocast_dtype(self.device.type))
        return max(torch.finfo(dtype).eps for dtype in {torch.float32, *types})

    @property
    def rounds_coarsely(self) -> bool:
        """Whether it runs in 16 bits, where the order of arithmetic changes the results."""
        return self.rounding > torch.finfo(torch.float32).eps

    def _arguments(self, batch: Batch) -> dict[str, Any]:
        """Return the batch's inputs on the model's device. A shared prompt is encoded once."""
        inputs: dict[str, Any] = {
            name: x.to(self.device, self.model.dtype if x.is_floating_point() else None)
            for name, x in batch.inputs.items()
        }
        if batch.encoder_rows is not None:
            rows, mask = batch.encoder_rows.to(self.device), inputs["attention_mask"]
            encoded = self.model.get_encoder()(inputs.pop("input_ids"), attention_mask=mask)[0]
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded[rows])
            inputs["attention_mask"] = mask[rows]
        return inputs | self._options

    def _logits_in_pieces(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        """Do as `logits` does, by running the model's own head on a few positions at a time.

        The whole model is called for each piece, so that any scaling or capping after the head is
        its own. The layers under the head run only the first time.
        """
        arguments, outputs = self._arguments(batch), dict[Any, Any]()

        def run_body_once(body: Any, *args: Any, **kwargs: Any) -> Any:
            if body not in outputs:
                outputs[body] = body(*args, **kwargs)
            return outputs[body]

        for piece in pieces:

            def select(_: Any, args: tuple[Tensor], piece: slice = piece) -> Tensor:
                return args[0][batch.rows[piece], batch.columns[piece]][None]

            head = self.model.get_output_embeddings()
            with body_replaced(self.model, run_body_once), head.register_forward_pre_hook(select):
                logits = self._wrapped(**arguments).logits[0]
            if not outputs:
                raise ValueError("the model has no body to tell from its head")
            yield logits

    def _fused(self, batch: Batch) -> BatchStats:
        """Return the results from a call in which the head's product is put off and then fused."""
        with logits_deferred(self.model):
            logits: DeferredLogits = self.forward(batch)

        def measure(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> BatchStats:
            return heads.from_layer(hidden, weight, batch.targets, bias=bias, **logits.options())

        hidden = logits.hidden[batch.rows, batch.columns]
        measured: BatchStats = through_head(logits.head, hidden, measure)
        return measured

    def _can_fuse_head(self, window: Window) -> bool:
        # A head in 16 bits rounds its logits, and the fused layer would not.
        if self.rounds_coarsely:
            return False
        sample = head_sample(window.source, window.inputs)
        plain = heads.from_logits([self.whole_logits], sample, _HEAD_TOKENS)
        return heads.agree(heads.attempt(partial(self._fused, sample)), plain)

    def _can_run_head_in_pieces(self, window: Window) -> bool:
        head = self.model.get_output_embeddings()
        if head is None or self._reads_whole_input(head):
            return False
        sample = head_sample(window.source, window.inputs)
        plain = heads.from_logits([self.whole_logits], sample, _HEAD_TOKENS)
        half = (len(sample.targets) + 1) // 2
        found = heads.attempt(partial(heads.from_logits, [self._logits_in_pieces], sample, half))
        return heads.agree(found, plain, max(heads.ROUNDING, self.rounding))

    def _reads_whole_input(self, part: nn.Module) -> bool:
        """Whether `part` treats a token by what else is in the call, in ways a trial could miss.

        Dynamic quantisation scales by the largest value, and an activated LoRA starts at the last
        place where its tokens stand.
        """
        adapters = getattr(self.model, "peft_config", {}).values()
        activated = any(getattr(config, "alora_invocation_tokens", None) for config in adapters)
        kinds = ("torch.ao.", "peft.") if activated else ("torch.ao.",)
        return any(type(module).__module__.startswith(kinds) for module in part.modules())

    def _changes_with_length(self, longest: int) -> bool:
        """Whether it has LongRoPE, which changes all positions once any row is long enough."""
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        if "longrope" not in str(rope) or not isinstance(rope, dict):
            return False
        return bool(longest > rope.get("original_max_position_embeddings", 0))

    def _check_causal(self) -> int:
        """Refuse a model that sees later tokens. Otherwise return its number of classes."""
        tokens = (CAUSALITY_TOKENS % self._embeddings).to(self.device)
        inputs: dict[str, Tensor] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.decoder_start is not None:
            inputs |= {"input_ids": tokens[[0, 0]], "decoder_input_ids": tokens}
        # The PEFT wrapper is left out, because an activated LoRA looks ahead for its own tokens.
        logits = self.model(**inputs, **self._options).logits.float()
        check_causal(self.facts.model, logits, self.rounding)
        return int(logits.shape[-1])


def head_sample(source: Ids, inputs: Ids) -> Batch:
    """Return a batch of a few of a window's tokens, on which to try a head."""
    tokens = inputs[:_HEAD_TOKENS]
    columns, targets = np.arange(len(tokens)), np.roll(tokens, -1)
    return as_batch([[Window(source[-_HEAD_TOKENS:], tokens, columns, targets, columns)]])


def _weight_files(folder: Path) -> list[Path]:
    """Return the weight files that Transformers reads, as a folder may hold several formats."""
    plain = next(filter(None, (set(folder.glob(pattern)) for pattern in _WEIGHTS)), set[Path]())
    return sorted(plain | set(folder.glob(_ADAPTER_WEIGHTS)))


def _real_type(model: Any) -> str:
    """Return the type of the weights. `model.dtype` gives only that of the unquantised ones."""
    floats = str(model.dtype).removeprefix("torch.")
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if type(module).__module__.startswith("torch.ao.nn.quantized") and callable(weight):
            return f"{str(weight().dtype).removeprefix('torch.')} and {floats}"
        if type(weight).__module__.startswith("torchao."):
            return f"torchao {type(weight).__name__} and {floats}"
    if (method := getattr(model, "quantization_method", None)) is not None:
        return f"{getattr(method, 'value', method)} and {floats}"
    return floats


def _decoder_start(model: Any, name: str) -> int | None:
    """Return an encoder-decoder model's first decoder input, as `generate` chooses it."""
    if not model.config.is_encoder_decoder:
        return None
    for key in ("decoder_start_token_id", "bos_token_id"):
        for config in (model.config, model.generation_config):
            if (token := getattr(config, key, None)) is not None:
                return int(token)
    raise ValueError(f"{name} does not say which token its decoder starts from")
