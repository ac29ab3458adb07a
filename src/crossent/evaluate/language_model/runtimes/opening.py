"""Opens a model with the runtime that it needs, and checks that two can be compared."""

import os
from pathlib import Path
from typing import Any

from crossent.evaluate.language_model.options import Options, is_reference, model_suffix
from crossent.evaluate.language_model.runtimes.hugging_face import TransformersModel
from crossent.evaluate.language_model.runtimes.loading import has_tokenizer, load
from crossent.evaluate.language_model.runtimes.runtime import Runtime
from crossent.evaluate.language_model.vocabulary import (
    check_same_vocabulary,
    is_padded,
    unpadded_size,
)
from crossent.extras import needs_extra


def open_model(model: Any, options: Options, first: Runtime | None = None) -> Runtime:
    """Open the first model, or with `first` a candidate that is to be compared with it."""
    tokenizer, trusted = options.tokenizer, options.trust_remote_code
    if is_reference(model):
        from crossent.evaluate.language_model.runtimes.saved import SavedModel

        return SavedModel(Path(model), options.device, trusted)
    runtime: Runtime
    if model_suffix(model) == ".gguf":
        with needs_extra("gguf"):
            from crossent.evaluate.language_model.runtimes.gguf import GgufModel
        runtime = GgufModel(os.fspath(model), None if first else tokenizer, options.device, trusted)
    elif model_suffix(model) == ".onnx":
        with needs_extra("onnx"):
            from crossent.evaluate.language_model.runtimes.onnx import OnnxModel
        runtime = OnnxModel(os.fspath(model), tokenizer, options.device, trusted, first)
    elif first is None:
        runtime = TransformersModel(load(model, tokenizer, options.device, options.dtype, trusted))
    else:
        if tokenizer is None and _lacks_tokenizer(model):
            tokenizer = first.tokenizer
        dtype = options.against_dtype or options.dtype
        runtime = TransformersModel(load(model, tokenizer, options.device, dtype, trusted))
    if first is not None:
        _check_comparable(first, runtime)
    return runtime


def _lacks_tokenizer(model: Any) -> bool:
    """Whether it was built in Python, or is a whole model's folder without a tokenizer's files."""
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "name_or_path", None) == ""
    return Path(model, "config.json").is_file() and not has_tokenizer(os.fspath(model))


def _check_comparable(first: Runtime, candidate: Runtime) -> None:
    """Refuse two models unless each logit stands for the same token in both."""
    names = f"{first.facts.model} and {candidate.facts.model}"
    check_same_vocabulary(first.tokenizer, candidate.tokenizer, names)
    if first.decoder_start != candidate.decoder_start:
        raise ValueError(
            f"{names} must both be causal, "
            "or both be encoder-decoder models whose decoders start from the same token"
        )
    widths = first.classes, candidate.classes
    if first.classes != candidate.classes and not is_padded(
        unpadded_size(first.tokenizer), *widths
    ):
        raise ValueError(
            f"{names} predict {first.classes:,} and {candidate.classes:,} tokens, "
            "so their distributions cannot be compared"
        )
