"""A causal language model and its tokenizer, by name or folder."""

import os
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossent.hf.head import language_model_in

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_CONTEXT_NAMES = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len")


class Loaded(NamedTuple):
    name: str
    model: Any
    tokenizer: Any

    @property
    def longest_context(self) -> int | None:
        config = self.model.config.get_text_config()
        return next(filter(None, (getattr(config, name, None) for name in _CONTEXT_NAMES)), None)


def load(
    model: Any, tokenizer: Any, device: str | None, dtype: str | None, trust_remote_code: bool
) -> Loaded:
    """Load those of `model` and `tokenizer` that are names. Loaded ones are used as they are."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        model = _load_model(name, _device(device), dtype, trust_remote_code)
    elif device is not None or dtype is not None:
        raise ValueError("device and dtype are for loading a model; move a loaded one yourself")
    elif getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("a learned prompt takes up context, so such a PEFT model is not supported")
    else:
        model = language_model_in(model)
        name = model.name_or_path
    if model.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model, not a causal language model")
    if tokenizer is None and not name:
        raise ValueError("this model was not loaded by name, so pass its tokenizer too")
    tokenizer = name if tokenizer is None else tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _from_pretrained(AutoTokenizer, os.fspath(tokenizer), trust_remote_code)
    # For a folder without a tokenizer's files, Transformers makes one with no vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"{name} has no tokenizer files; name a tokenizer with --tokenizer")
    return Loaded(name or type(model).__name__, model, tokenizer)


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {name}: {_first_line(error)}") from None
    return torch.device(name)


def _load_model(name: str, device: torch.device, dtype: str | None, trusted: bool) -> Any:
    if dtype is None:
        # A CPU is slow in 16 bits, and widening the stored weights loses nothing.
        dtype = "float32" if device.type == "cpu" else "auto"
    if dtype not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}")
    model, report = _from_pretrained(
        AutoModelForCausalLM,
        name,
        trusted,
        dtype=dtype,
        device_map=device,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} is not a whole causal language model: it lacks {len(missing)} of the weights "
            f"of {type(model).__name__}, such as {missing[0]}, which would be random"
        )
    return model


def _from_pretrained(loader: Any, name: str, trusted: bool, **options: Any) -> Any:
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file, but a model is a folder or a name on the Hub")
    if not os.path.isdir(name) and (name.startswith(".") or os.path.isabs(name)):
        raise ValueError(f"there is no folder {name}")
    try:
        return loader.from_pretrained(name, trust_remote_code=trusted, **options)
    except Exception as error:  # the Hub, safetensors and tokenizers each have their own types
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} needs to run code of its own; if you trust it, pass --trust-remote-code"
            ) from error
        what = "tokenizer" if loader is AutoTokenizer else "causal language model"
        raise ValueError(f"cannot load {name} as a {what}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
