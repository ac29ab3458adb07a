"""What a CPU kernel is compiled for."""

from typing import Any, NamedTuple

import numpy as np

from crossent.core.tile import FULL_INPUTS, Task

FULL_ARRAYS = frozenset((*FULL_INPUTS, "out"))
NUMBER = "number"
"""Stands for a stored type where an input is a Python float."""
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])
"""How to pass bfloat16 without ml_dtypes."""
MOST_FEW_CLASSES = 16
MOST_NARROW_CLASSES = 256
MOST_MEDIUM_CLASSES = 2048


class Variant(NamedTuple):
    """Strides are not part of it, nor are sizes, except for the class count of the layout "few"."""

    task: Task
    inputs: tuple[tuple[str, str], ...]
    """The name and stored type of each input, and of `out`."""
    dtype: str
    long_rows: bool
    """Whether class indices need 64 bits."""
    layout: str = ""
    classes: int = 0

    def result_type(self, measure: str) -> str:
        return "int64" if measure in ("argmax", "peak_index") else self.dtype


def stored_type(dtype: np.dtype[Any] | None) -> str:
    return NUMBER if dtype is None else "bfloat16" if dtype.kind == "V" else dtype.name


def result_type(*dtypes: Any) -> np.dtype[Any]:
    """float32 for floats of up to 32 bits; otherwise float64."""
    narrow = all(dtype.kind in "fV" and dtype.itemsize <= 4 for dtype in dtypes)
    return np.dtype(np.float32 if narrow else np.float64)
