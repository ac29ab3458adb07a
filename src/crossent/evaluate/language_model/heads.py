"""Reduces a model's logits to a few figures per token, without ever holding all the logits.

The head is the model's last layer, which makes the logits. `from_logits` takes them a piece at a
time, and `from_layer` fuses the head with the reduction. `attempt` and `agree` try a shortcut
against the plain path.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossent import TokenStats, linear_token_stats, softmax_kl_divergence, token_stats
from crossent.evaluate.language_model.batches import Batch

_LOGITS_IN_A_PIECE = 1 << 23
# An accelerator needs taller pieces to be kept busy.
_ACCELERATOR_FACTOR = 8
# These are bytes. With no gradients to add up, small tiles cost little time.
_CPU_WORKSPACE, _ACCELERATOR_WORKSPACE = 16 << 20, 256 << 20
# This tolerance is relative to a logit's size. Summing in another order stays well within it.
ROUNDING = 64 * float(np.finfo(np.float32).eps)


class BatchStats(NamedTuple):
    """The figures of a batch's scored tokens, each as `[models, targets]`.

    Attributes:
        log_prob: The log-probability of the target.
        entropy: The entropy of the predicted distribution.
        logsumexp: The logarithm of the softmax's denominator.
        top: The likeliest token.
        divergence: KL(first model, this model), which is 0 for the first.
    """

    log_prob: NDArray[np.float64]
    entropy: NDArray[np.float64]
    logsumexp: NDArray[np.float64]
    top: NDArray[np.float64]
    divergence: NDArray[np.float64]


Measure = Callable[[Batch], BatchStats]
LogitSource = Callable[[Batch, list[slice]], Iterator[Tensor]]
"""A function that yields one model's logits for each slice of a batch's targets."""


def piece_rows(classes: int, device: torch.device) -> int:
    """Return how many positions' logits to hold at once."""
    factor = 1 if device.type == "cpu" else _ACCELERATOR_FACTOR
    return max(factor * _LOGITS_IN_A_PIECE // classes, 1)


def from_logits(sources: Sequence[LogitSource], batch: Batch, rows: int) -> BatchStats:
    """Return the figures of the models in `sources`, taking `rows` positions' logits at a time."""
    pieces = [slice(start, start + rows) for start in range(0, len(batch.targets), rows)]
    found = []
    for piece, *each in zip(pieces, *(source(batch, pieces) for source in sources), strict=True):
        logits = [values.to(each[0].device) for values in each]
        targets = batch.targets[piece].to(logits[0].device)
        stats = [token_stats(values, targets) for values in logits]
        found.append(_stacked(stats, [_divergence(logits[0], q) for q in logits[1:]]))
    return BatchStats(*(np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True)))


def from_layer(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> BatchStats:
    """Return one model's figures from its last hidden states and its head, storing no logits."""
    workspace = _CPU_WORKSPACE if hidden.is_cpu else _ACCELERATOR_WORKSPACE
    targets = targets.to(hidden.device)
    return _stacked([linear_token_stats(hidden, weight, targets, workspace=workspace, **options)])


def _divergence(p_logits: Tensor, q_logits: Tensor) -> Any:
    # Classes that only one has are padding, which no text is made of.
    classes = min(p_logits.shape[-1], q_logits.shape[-1])
    wide = torch.promote_types(torch.result_type(p_logits, q_logits), torch.float32)
    return softmax_kl_divergence(p_logits[:, :classes].to(wide), q_logits[:, :classes].to(wide))


def _stacked(each: Sequence[TokenStats], divergences: Sequence[Tensor] = ()) -> BatchStats:
    columns = [list(column) for column in zip(*each, strict=True)]
    columns.append([torch.zeros_like(each[0].log_prob), *divergences])
    return BatchStats(*(np.stack([x.cpu().double().numpy() for x in column]) for column in columns))


def attempt(shortcut: Callable[[], BatchStats]) -> BatchStats | None:
    """Return the shortcut's figures, or `None` if the model cannot take it."""
    try:
        return shortcut()
    except Exception:  # A model's code may raise anything on input that it was not written for.
        return None


def agree(found: BatchStats | None, plain: BatchStats, rounding: float = ROUNDING) -> bool:
    """Whether a shortcut gave the figures of the plain path."""
    if found is None or found.log_prob.shape != plain.log_prob.shape:
        return False
    size: Any = np.abs(plain.logsumexp) + np.abs(plain.log_prob) + 1
    tolerance = rounding * np.where(np.isfinite(size), size, 1)
    return all(
        np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True).all()
        for one, other in [(found.log_prob, plain.log_prob), (found.entropy, plain.entropy)]
    )
