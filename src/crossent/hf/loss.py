"""Transformers' causal language-modelling loss, on deferred logits."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from crossent.hf.deferred import DeferredLogits
from crossent.hf.head import NotFusable, through_head
from crossent.linear import linear_cross_entropy


def check_loss(model: Any) -> None:
    """Refuse a model whose loss function is not the one that `fused_loss` replaces."""
    if model.config.is_encoder_decoder:
        raise NotFusable("it is an encoder-decoder model, not a causal language model")
    # As `model.loss_function`, without its warning, which `torch.compile` cannot trace.
    usual = LOSS_MAPPING.get(getattr(model, "loss_type", ""), LOSS_MAPPING["ForCausalLM"])
    function = getattr(model, "_loss_function", usual)
    if function is not ForCausalLMLoss:
        name = getattr(function, "__name__", type(function).__name__)
        raise NotFusable(f"its loss function is {name}, not Transformers' ForCausalLMLoss")


def fused_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Takes the arguments of `ForCausalLMLoss`."""
    check_logits(logits, vocab_size)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    if shift_labels.numel() == math.prod(logits.hidden.shape[:-1]):
        shift_labels = shift_labels.reshape(logits.hidden.shape[:-1])  # it may come flattened

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        targets, factor = shift_labels, None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            targets, factor = _without_raising(targets, vocab_size, ignore_index)
        value: Tensor = linear_cross_entropy(
            hidden,
            weight,
            targets.to(hidden.device),
            bias=bias,
            ignore_index=ignore_index,
            normalizer=_on(hidden.device, num_items_in_batch),
            **logits.options(),
        )
        return value if factor is None else value * factor.to(value)

    result: Tensor = through_head(logits.head, logits.hidden, loss)
    return result


def check_logits(logits: Any, vocab_size: int) -> None:
    if not isinstance(logits, DeferredLogits):
        raise NotFusable("its loss is not computed from its head's result")
    if logits.shape[-1] != vocab_size:
        raise NotFusable(f"its head has {logits.shape[-1]} classes, and its loss {vocab_size}")


def _on(device: torch.device, count: Tensor | int | None) -> Tensor | int | None:
    return count.to(device) if isinstance(count, Tensor) else count


def _without_raising(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Labels in range, and a factor for the loss: NaN if any was not, else 1.

    An error on one rank would leave the others waiting for its gradients.
    """
    bad = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if labels.is_cpu and not torch.compiler.is_compiling() and bad.any():
        warnings.warn(
            f"label {labels[bad][0].item()} is out of range for {classes} classes on rank "
            f"{torch.distributed.get_rank()}, so the loss and its gradients are NaN",
            RuntimeWarning,
            stacklevel=2,
        )
    return labels.masked_fill(bad, 0), torch.where(bad.any(), math.nan, 1.0)
