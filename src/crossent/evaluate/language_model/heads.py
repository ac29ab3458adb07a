"""Three ways through a model's head: its own logits, whole or in pieces, or a fused layer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossent import (
    TokenStats,
    linear_kl_divergence,
    linear_token_stats,
    softmax_kl_divergence,
    token_stats,
)
from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.predictor import Predictor
from crossent.hf.deferred import DeferredLogits, logits_deferred
from crossent.hf.head import through_head
from crossent.hf.standins import body_replaced

_LOGITS_IN_A_PIECE = 1 << 23
# Bytes. With no gradients to add up, small tiles cost little time.
_CPU_WORKSPACE, _ACCELERATOR_WORKSPACE = 16 << 20, 256 << 20


class Measured(NamedTuple):
    """`[models, targets]` of each statistic, and for two models each target's KL divergence."""

    log_prob: NDArray[np.float64]
    entropy: NDArray[np.float64]
    logsumexp: NDArray[np.float64]
    top: NDArray[np.float64]
    divergence: NDArray[np.float64]


Measure = Callable[[Batch], Measured]
LogitSource = Callable[[Predictor, Batch, list[slice]], Iterator[Tensor]]
"""Gives the logits of each slice of a batch's targets."""


def whole_logits(model: Predictor, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
    """The plain path: the model is called once, untouched."""
    logits = model.logits(model.arguments(batch))
    for piece in pieces:
        yield logits[batch.rows[piece], batch.columns[piece]]


def logits_in_pieces(model: Predictor, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
    """The model's own head, on a few positions at a time. The layers under it run once."""
    arguments, outputs = model.arguments(batch), dict[Any, Any]()

    def remembered(body: Any, *args: Any, **kwargs: Any) -> Any:
        if body not in outputs:
            outputs[body] = body(*args, **kwargs)
        return outputs[body]

    for piece in pieces:

        def select(_: Any, args: tuple[Tensor], piece: slice = piece) -> Tensor:
            return args[0][batch.rows[piece], batch.columns[piece]][None]

        head = model.model.get_output_embeddings()
        with body_replaced(model.model, remembered), head.register_forward_pre_hook(select):
            logits = model.logits(arguments)[0]
        if not outputs:
            raise ValueError("the model has no body to tell from its head")
        yield logits


def from_logits(
    sources: Sequence[tuple[Predictor, LogitSource]], batch: Batch, step: int | None = None
) -> Measured:
    step = step or max(_LOGITS_IN_A_PIECE // sources[0][0].classes, 1)
    pieces = [slice(start, start + step) for start in range(0, len(batch.targets), step)]
    streams = [source(model, batch, pieces) for model, source in sources]
    found = []
    for piece, *each in zip(pieces, *streams, strict=True):
        logits = [values.to(each[0].device) for values in each]
        targets = batch.targets[piece].to(logits[0].device)
        divergence = _divergence(*logits) if len(logits) == 2 else None
        found.append(_measured([token_stats(values, targets) for values in logits], divergence))
    return Measured(*(np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True)))


def fused(models: Sequence[Predictor], batch: Batch) -> Measured:
    """The head's product and its statistics in one step, which stores no logits."""
    deferred = [_deferred(model, batch) for model in models]
    workspace = _CPU_WORKSPACE if deferred[0].hidden.is_cpu else _ACCELERATOR_WORKSPACE

    def counted(logits: DeferredLogits) -> Tensor:
        return logits.hidden[batch.rows, batch.columns]

    def stats_of(logits: DeferredLogits) -> Any:
        def stats(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> TokenStats:
            options: dict[str, Any] = logits.options() | {"bias": bias, "workspace": workspace}
            return linear_token_stats(hidden, weight, batch.targets.to(hidden.device), **options)

        return through_head(logits.head, counted(logits), stats)

    each = [stats_of(logits) for logits in deferred]
    if len(deferred) == 1:
        return _measured(each, None)
    p, q = deferred

    def divergence(p_hidden: Tensor, p_weight: Tensor, p_bias: Tensor | None) -> Any:
        def against(*layer: Tensor | None) -> Any:
            hidden, weight, bias = (None if x is None else x.to(p_hidden.device) for x in layer)
            options = p.options("p_") | q.options("q_") | {"workspace": workspace}
            return linear_kl_divergence(
                p_hidden, p_weight, hidden, weight, p_bias=p_bias, q_bias=bias, **options
            )

        if q.head is p.head:  # its call is already under way
            return against(counted(q), p_weight, p_bias)
        return through_head(q.head, counted(q), against)

    return _measured(each, through_head(p.head, counted(p), divergence))


def _divergence(p_logits: Tensor, q_logits: Tensor) -> Any:
    # Two precisions of one model can be closer than float32 resolves. Apple's GPUs have no float64.
    wide = torch.float32 if p_logits.is_mps else torch.float64
    return softmax_kl_divergence(p_logits.to(wide), q_logits.to(wide))


def _deferred(model: Predictor, batch: Batch) -> DeferredLogits:
    arguments = model.arguments(batch)
    with logits_deferred(model.model):
        logits: DeferredLogits = model.logits(arguments)
    return logits


def _measured(each: Sequence[TokenStats], divergence: Tensor | None) -> Measured:
    def stacked(name: str) -> NDArray[np.float64]:
        return np.stack([getattr(stats, name).cpu().double().numpy() for stats in each])

    if divergence is None:
        divergence = torch.zeros(len(each[0].log_prob))
    statistics = (stacked(name) for name in ("log_prob", "entropy", "logsumexp", "argmax"))
    return Measured._make([*statistics, divergence.cpu().double().numpy()])
