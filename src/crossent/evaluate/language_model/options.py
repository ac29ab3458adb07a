"""The options of a run, and the checks that need no model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crossent.evaluate.language_model.windows import check_windows

MANIFEST = "reference.json"
"""The file that makes a folder a saved reference."""
_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_SUFFIXES = (".gguf", ".onnx")


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `score_text` that concern the models. It describes each."""

    tokenizer: Any = None
    against: Any = None
    against_dtype: str | None = None
    protocol: str | None = None
    context: int | None = None
    stride: int | None = None
    batch_size: int | None = None
    device: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    needs_spans: bool = False
    skip_bad: bool = False

    def checked(self, model: Any) -> "Options":
        """Return the options with `against` as a list, or raise for a mistake, without PyTorch."""
        check_windows(self.protocol or "rolling", self.context, self.stride)
        if self.batch_size is not None and self.batch_size < 1:
            raise ValueError(f"--batch-size must be at least 1; got {self.batch_size}")
        for option, name in (("--dtype", self.dtype), ("--against-dtype", self.against_dtype)):
            if name is not None and name not in _DTYPES:
                raise ValueError(f"{option} must be one of {', '.join(_DTYPES)}; got {name!r}")
        against = self.against
        if not isinstance(against, list | tuple):
            against = [] if against is None else [against]
        if self.against_dtype is not None:
            against = against or [model]
            # Casting a copy would also round what loading keeps in float32, such as RoPE's angles.
            if not any(map(_is_transformers_name, against)):
                raise ValueError(
                    "--against-dtype is for loading a Transformers model, so --against needs a "
                    "name or a folder"
                )
        has_fixed_types = all(is_reference(m) or model_suffix(m) for m in (model, *against))
        if self.dtype is not None and has_fixed_types:
            raise ValueError("--dtype is for a Transformers model, and none is given")
        for each in against:
            if is_reference(each):
                raise ValueError(f"{each} is a saved reference, so give it first, as the model")
        for each in filter(model_suffix, [model, *against]):
            os.stat(each)  # This reports a missing file.
        # A reference was saved with any bad records already skipped.
        return replace(self, against=list(against), skip_bad=self.skip_bad or is_reference(model))


def is_reference(model: Any) -> bool:
    """Whether `model` is the folder of a saved reference."""
    return isinstance(model, str | os.PathLike) and Path(model, MANIFEST).is_file()


def model_suffix(model: Any) -> str | None:
    """Return the suffix of a GGUF or ONNX file, or `None` for any other model."""
    if not isinstance(model, str | os.PathLike) or os.path.isdir(model):
        return None
    suffix = Path(model).suffix.lower()
    return suffix if suffix in _SUFFIXES else None


def _is_transformers_name(model: Any) -> bool:
    is_name = isinstance(model, str | os.PathLike)
    return is_name and not is_reference(model) and model_suffix(model) is None
