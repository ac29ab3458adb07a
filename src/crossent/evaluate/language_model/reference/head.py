"""Takes a model's head out of it, so that saved hidden states can be turned back into logits."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from crossent.evaluate.language_model import heads
from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.runtimes.hugging_face import TransformersModel, head_sample
from crossent.hf.deferred import head_replaced
from crossent.hf.head import find_head, linear_layer, through_head
from crossent.hf.loss import LossLogits

Step = tuple[str, float | None]
"""An operation on the logits, with its constant if it has one."""

_OPERATIONS: dict[str, Any] = {
    "multiply": torch.mul,
    "divide": torch.div,
    "tanh": lambda logits, _: logits.tanh(),
    "float32": lambda logits, _: logits.float(),
}


class Head(NamedTuple):
    """A model's last layer, with what the model then does to that layer's result.

    Attributes:
        weight, bias: Those of the linear layer.
        steps: The operations after it. They are kept one by one, because in 16 bits each rounds.
        logit_scale, softcap: The same operations as options of the `linear_*` functions.
        padding: How many classes `with_classes` has added at the end.
    """

    weight: Tensor
    bias: Tensor | None
    steps: list[Step]
    logit_scale: float | None
    softcap: float | None
    padding: int = 0

    def with_classes(self, count: int) -> "Head":
        """Return the head for the `linear_*` functions, cut or padded with masked classes."""
        padding = count - len(self.weight)
        if padding <= 0:
            bias = None if self.bias is None else self.bias[:count]
            return self._replace(weight=self.weight[:count], bias=bias)
        bias = self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias
        return self._replace(
            weight=nn.functional.pad(self.weight, (0, 0, 0, padding)),
            bias=nn.functional.pad(bias, (0, padding), value=-math.inf),
            padding=padding,
        )

    def to(self, *where: Any) -> "Head":
        bias = None if self.bias is None else self.bias.to(*where)
        return self._replace(weight=self.weight.to(*where), bias=bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of hidden states, rounded as the model's own are."""
        logits = nn.functional.linear(hidden.to(self.weight.device), self.weight, self.bias)
        for name, constant in self.steps:
            logits = _OPERATIONS[name](logits, constant)
        return logits

    def measure(self, hidden: Tensor, batch: Batch) -> heads.BatchStats:
        """Return the batch's figures: fused, unless 16-bit rounding is part of the logits."""
        if self.weight.itemsize < 4:
            return self.measure_logits(hidden, batch)
        options = {"bias": self.bias, "logit_scale": self.logit_scale, "softcap": self.softcap}
        return heads.from_layer(
            hidden.to(self.weight.device), self.weight, batch.targets, **options
        )

    def measure_logits(self, hidden: Tensor, batch: Batch) -> heads.BatchStats:
        """Return the batch's figures from its logits, made a few positions at a time."""
        rows = heads.piece_rows(len(self.weight), self.weight.device)
        return heads.from_logits(
            [lambda _, pieces: (self.logits(hidden[piece]) for piece in pieces)], batch, rows
        )


class _RecordedLogits(LossLogits):
    """A stand-in for the head's result, which records each operation that the model does to it."""

    def __init__(self, *args: Any, steps: tuple[Step, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.steps = steps

    def _noted(self, changed: Self, name: str, constant: float | None = None) -> Self:
        return changed.changed(steps=(*self.steps, (name, constant)))

    def __mul__(self, factor: Any) -> Self:
        return self._noted(super().__mul__(factor), "multiply", factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Self:
        return self._noted(super().__mul__(1 / divisor), "divide", divisor)

    def tanh(self) -> Self:
        return self._noted(super().tanh(), "tanh")

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self.float() if torch.float32 in (*args, kwargs.get("dtype")) else self

    def float(self) -> Self:
        return self._noted(self, "float32")


def hidden_states(model: TransformersModel, batch: Batch) -> Tensor:
    """Return what the head would be given at the batch's scored positions."""
    return _recorded(model, batch).hidden[batch.rows, batch.columns]


def head_of(model: TransformersModel) -> Head:
    """Return the model's head, once it is shown to give the model's own logits on a few tokens."""
    tokens = np.arange(5, 15) % model.token_limit
    sample = head_sample(tokens[:0] if model.decoder_start is None else tokens, tokens)
    refusal = f"{model.facts.model} cannot be saved, as its head cannot be replayed"
    if torch.is_autocast_enabled(model.device.type):
        raise ValueError(f"{refusal}: it runs under autocast")
    try:
        linear_layer(getattr(*find_head(model.model)))
        logits = _recorded(model, sample)
        hidden = logits.hidden[sample.rows, sample.columns]
        head: Head = through_head(logits.head, hidden, partial(_as_head, logits))
    except Exception as error:  # A model's code may raise anything on meeting the stand-in.
        raise ValueError(f"{refusal}: {error}") from error
    own = heads.from_logits([model.whole_logits], sample, len(hidden))
    if not heads.agree(
        head.measure_logits(hidden, sample), own, max(heads.ROUNDING, model.rounding)
    ):
        raise ValueError(f"{refusal}: its logits are not those of its last layer")
    return head


def _recorded(model: TransformersModel, batch: Batch) -> _RecordedLogits:
    with head_replaced(model.model, partial(_RecordedLogits, loss=None)):
        logits: _RecordedLogits = model.forward(batch)
    return logits


def _as_head(logits: _RecordedLogits, _: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    bias = logits.with_offset(bias)
    bias = None if bias is None else bias.detach()
    return Head(weight.detach(), bias, list(logits.steps), **logits.options())
