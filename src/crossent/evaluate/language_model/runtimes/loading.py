"""Loads a Transformers model and its tokenizer by name or folder, with one-line errors."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)
from transformers.utils.hub import cached_file, has_file
from transformers.utils.peft_utils import find_adapter_config_file

from crossent.hf.head import language_model_in

_CONTEXT_NAMES = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tekken.json"),
    *("tokenizer.model", "vocab.json"),
)


class LoadedModel(NamedTuple):
    """A model that is ready to run.

    Attributes:
        name: Its name, for the report.
        wrapped: The model in any PEFT wrapper. The wrapper is what must be called, because it may
            decide when an adapter acts.
        tokenizer: Its tokenizer.
        folders: The folders of the model and its adapter, or none if it was given already loaded.
    """

    name: str
    wrapped: Any
    tokenizer: Any
    folders: list[Path]


def longest_context(config: Any) -> int | None:
    """Return the most tokens that a configuration allows, or `None` if it sets no limit."""
    config = config.get_text_config()
    return next(filter(None, (getattr(config, name, None) for name in _CONTEXT_NAMES)), None)


def load(
    model: Any, tokenizer: Any, device: str | None, dtype: str | None, trusted: bool
) -> LoadedModel:
    """Load those of `model` and `tokenizer` that are names. Loaded ones are used as they are."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        base = _base_of_adapter(name)
        wrapped = _load_model(base or name, choose_device(device), dtype, trusted)
        if base is not None:
            wrapped = _with_adapter(wrapped, name)
        if tokenizer is None:
            tokenizer = name if base is None or has_tokenizer(name) else base
        folders = [_folder(base or name, "config.json")]
        folders += [] if base in (None, name) else [_folder(name, "adapter_config.json")]
    elif device is not None or dtype is not None:
        raise ValueError("device and dtype are for loading a model; move a loaded one yourself")
    else:
        wrapped, folders = _unwrapped(model), []
        name = language_model_in(wrapped).name_or_path
    if getattr(getattr(wrapped, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("a learned prompt takes up context, so such a PEFT model is not supported")
    tokenizer = load_tokenizer(tokenizer, name, trusted)
    return LoadedModel(
        name or type(language_model_in(wrapped)).__name__, wrapped, tokenizer, folders
    )


def _folder(name: str, file: str) -> Path:
    """Return the local folder of a model that has just been loaded, perhaps from the Hub."""
    return Path(cached_file(name, file, local_files_only=True) or file).parent


def _unwrapped(model: Any) -> Any:
    """Remove the wrappers that only spread or compile the work. Others may change the logits."""
    spreading = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    while isinstance(model, spreading) or type(model).__name__ == "OptimizedModule":
        (model,) = model.children()
    return model


def choose_device(name: str | None) -> torch.device:
    """Return the named device once it is shown to work, or by default any accelerator."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {name}: {first_line(error)}") from None
    return torch.device(name)


def _load_model(name: str, device: torch.device, dtype: str | None, trusted: bool) -> Any:
    """Load a model, and refuse one whose files lack some of its weights."""
    if dtype is None:
        # A CPU is slow in 16 bits, and widening the stored weights loses nothing.
        dtype = "float32" if device.type == "cpu" else "auto"
    with _loading(name, "a language model"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trusted)
        loader: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model, report = loader.from_pretrained(
            name,
            trust_remote_code=trusted,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
        )
    # Keys with ".default" belong to an adapter in the model's own folder, which PEFT checks.
    if missing := sorted(key for key in report["missing_keys"] if ".default" not in key):
        raise ValueError(
            f"{name} is not a whole language model: it lacks {len(missing)} of the weights "
            f"of {type(model).__name__}, such as {missing[0]}, which would be random"
        )
    return model


def _base_of_adapter(name: str) -> str | None:
    """Return the model under the PEFT adapter `name`, or `None` if that is no adapter."""
    with _loading(name, "a language model"):
        if (path := find_adapter_config_file(name)) is None:
            return None
        if any(Path(name).glob("model*.safetensors")) or any(Path(name).glob("pytorch_model*.bin")):
            return name
        base: str | None = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{name} is an adapter that does not name its base model")
    return base


def _with_adapter(model: Any, name: str) -> Any:
    """Add the adapter through PEFT, as Transformers' loader never turns on an activated LoRA."""
    try:
        from peft import PeftModel
    except ModuleNotFoundError:
        raise ValueError(f"{name} is an adapter, which needs PEFT: pip install peft") from None
    with _loading(name, "an adapter"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
        return PeftModel.from_pretrained(model, name, torch_device=str(model.device))


def has_tokenizer(name: str) -> bool:
    with _loading(name, "a tokenizer"):
        return any(has_file(name, file) for file in _TOKENIZER_FILES)


def load_tokenizer(tokenizer: Any, name: str, trusted: bool) -> Any:
    """Return `tokenizer`, loaded if it is a name. By default it is that of the model `name`."""
    if tokenizer is None and not name:
        raise ValueError("this model was not loaded by name, so pass its tokenizer too")
    tokenizer = name if tokenizer is None else tokenizer
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    with _loading(os.fspath(tokenizer), "a tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trusted)
    # For a folder without a tokenizer's files, Transformers makes one with no vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"{name} has no tokenizer files; name a tokenizer with --tokenizer")
    return tokenizer


@contextmanager
def _loading(name: str, what: str) -> Iterator[None]:
    """Turn whatever goes wrong inside the block into one line that names the cause."""
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file, but a model is a folder or a name on the Hub")
    if not os.path.isdir(name) and (name.startswith(".") or os.path.isabs(name)):
        raise ValueError(f"there is no folder {name}")
    try:
        yield
    except Exception as error:  # The Hub, safetensors and tokenizers have their own types.
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} needs to run code of its own; if you trust it, pass --trust-remote-code"
            ) from error
        raise ValueError(f"cannot load {name} as {what}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:400]
