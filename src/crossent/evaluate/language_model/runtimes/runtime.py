"""The interface between `lm` and a model, whichever library runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.digests import digest, file_digest
from crossent.evaluate.language_model.heads import BatchStats, from_logits, piece_rows
from crossent.evaluate.language_model.report import ModelInfo

CAUSALITY_TOKENS = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]])
"""Two rows that agree in their first half, so a causal model's logits there must agree too."""


class Runtime(ABC):
    """An open model. A subclass must set the attributes without defaults, and define `logits`."""

    facts: ModelInfo
    tokenizer: Any
    classes: int
    """The width of its logits."""
    files: list[Path]
    """The files that decide its results. There are none if it was given already loaded."""
    longest_context: int | None = None
    decoder_start: int | None = None
    """An encoder-decoder model's first decoder input. It is `None` for a causal model."""
    device = torch.device("cpu")
    batch_tokens = 1 << 13
    """How many tokens make a good batch."""
    fused: bool | None = None
    """Whether `measure` fuses the head with the loss. It is `None` until that has been tried."""

    @abstractmethod
    def logits(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        """Yield the logits of each slice of the batch's targets, as `[targets, classes]`."""

    def measure(self, batch: Batch) -> BatchStats:
        """Return the batch's results under this model alone."""
        return from_logits([self.logits], batch, piece_rows(self.classes, self.device))

    def may_batch(self, longest: int) -> bool:
        """Whether it is worth trying to put windows of up to `longest` tokens in one call."""
        return False

    @property
    def token_limit(self) -> int:
        """One more than the largest token id that it can both read and predict."""
        return self.classes

    def running(self) -> AbstractContextManager[None]:
        """Return the context in which the model must be called."""
        return nullcontext()

    def digest(self) -> str:
        """Return a checksum that tells it from any other model, even one of the same name."""
        return digest([self.facts.dtype, *map(file_digest, self.files)])


def check_causal(name: str, logits: Tensor, rounding: float) -> None:
    """Refuse a model whose `logits` for `CAUSALITY_TOKENS` depend on later tokens.

    `rounding` is the relative precision of its arithmetic.
    """
    tolerance = max(1e-4, 8 * rounding) * logits.nan_to_num(0.0, 0.0, 0.0).abs().max()
    if ((logits[0, :2] - logits[1, :2]).abs() > tolerance).any():
        raise ValueError(f"{name} is not a causal model: it sees the tokens that it predicts")
