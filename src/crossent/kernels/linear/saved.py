"""What a layer's forward pass leaves for its backward pass, beside the rows' statistics."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from crossent.formulas.operands import Array, Values
from crossent.kernels.stages import Results


class Saved(NamedTuple):
    """Each field is None unless it was saved."""

    logits: Array = None
    """The logits of the rows that were multiplied. A fused layer's are packed."""
    q_logits: Array = None
    block_peaks: Array = None
    """What packed logits are measured from."""
    row_count: Any = None
    """The number of rows that count, if they were counted. It spares the backward pass a wait."""


NOTHING = Saved()

LinearKernel: TypeAlias = Callable[[Values, Saved], tuple[Results, Saved]]
"""One pass over a layer. A forward pass is given `NOTHING`, and a backward pass what that saved."""

_held: dict[Any, int] = {}


def hold(saved: Saved) -> None:
    """Count some logits in `bytes_held`, for as long as they live."""
    for logits in saved.logits, saved.q_logits:
        if logits is not None:
            _held[weakref.ref(logits, _held.pop)] = logits.nbytes


def bytes_held() -> int:
    """The size of the logits that calls have saved by choice, and that are still alive."""
    return sum(_held.values())
