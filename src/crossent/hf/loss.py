"""Catches a model's call of PyTorch's cross-entropy on deferred logits, and fuses it."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from crossent.hf.deferred import DeferredLogits, refuse
from crossent.hf.head import NotFusable, through_head
from crossent.linear import linear_cross_entropy


class LossLogits(DeferredLogits):
    """Deferred logits on their way to a loss, which can also take a bias and be reshaped or sliced.

    Attributes:
        loss: What runs when the model passes these logits to PyTorch's `cross_entropy`.
        offset: A bias that the model has added after its head, or None.
    """

    def __init__(
        self,
        head: nn.Module,
        hidden: Tensor,
        scale: float = 1.0,
        cap: float | None = None,
        *,
        loss: Callable[..., Tensor],
        offset: Tensor | None = None,
    ) -> None:
        super().__init__(head, hidden, scale, cap)
        self.loss, self.offset = loss, offset

    def __add__(self, bias: Any) -> Self:
        is_bias = isinstance(bias, Tensor) and 0 < bias.ndim <= self.hidden.ndim
        if not (is_bias and bias.numel() == bias.shape[-1] == self.shape[-1]):
            refuse("+ with something other than one value a class")
        if self.cap is not None:
            refuse("+ after a tanh")
        # The offset is applied before the scale, as the head's own bias is.
        offset = bias.flatten() if self.scale == 1 else bias.flatten() / self.scale
        return self.changed(offset=offset if self.offset is None else self.offset + offset)

    def with_offset(self, bias: Tensor | None) -> Tensor | None:
        """The head's own bias, with any that the model has added."""
        if self.offset is None:
            return bias
        offset = self.offset.to(self.hidden.device)
        return offset if bias is None else bias + offset

    def view(self, *shape: Any) -> Self:
        # As for a tensor, the sizes come either one by one or as one sequence.
        is_sequence = len(shape) == 1 and not isinstance(shape[0], int)
        *rows, classes = shape[0] if is_sequence else shape
        if classes != self.shape[-1]:
            raise NotFusable(f"its head has {self.shape[-1]} classes, and its loss {classes}")
        return self.changed(hidden=self.hidden.reshape(*rows, self.hidden.shape[-1]))

    reshape = view

    def __getitem__(self, index: Any) -> Self:
        """Select some rows, as in `logits[..., :-1, :]`. Every class must be kept."""
        parts = index if isinstance(index, tuple) else (index,)
        is_sliced = all(part is ... or isinstance(part, slice) for part in parts)
        reaches_last_axis = ... in parts or len(parts) == self.hidden.ndim
        if not is_sliced or (reaches_last_axis and parts[-1] not in (..., slice(None))):
            refuse("indexing")
        return self.changed(hidden=self.hidden[index])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.cross_entropy:
            return _cross_entropy(*args, **(kwargs or {}))
        # `bias + logits` arrives here, and under `torch.compile` so does `logits + bias`.
        if function.__name__ == "add" and not kwargs:
            logits, bias = args if isinstance(args[0], LossLogits) else args[::-1]
            return logits.__add__(bias)
        return DeferredLogits.__torch_function__(function, types, args, kwargs)


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Pass the arguments of `torch.nn.functional.cross_entropy` on to the logits' `loss`."""
    if not isinstance(target, Tensor) or target.is_floating_point() or len(input.shape) != 2:
        raise NotFusable("its loss does not take [rows, classes] logits and one label a row")
    if size_average is not None or reduce is not None:
        raise NotFusable("its loss is given size_average or reduce, in place of reduction")
    loss: Tensor = input.loss(
        input,
        target,
        class_weights=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss


def fused_cross_entropy(
    logits: LossLogits, labels: Tensor, *, ignore_index: int, **options: Any
) -> Tensor:
    """`linear_cross_entropy` of the layer that would make `logits`."""

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        targets, factor = labels.to(hidden.device), None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            targets, factor = _replace_bad_labels(targets, len(weight), ignore_index)
        value: Tensor = linear_cross_entropy(
            hidden,
            weight,
            targets,
            bias=logits.with_offset(bias),
            ignore_index=ignore_index,
            **(logits.options() | options),
        )
        return value if factor is None else value * factor.to(value)

    result: Tensor = through_head(logits.head, logits.hidden, loss)
    return result


def _replace_bad_labels(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Labels that are all in range, and a factor for the loss: NaN if one was replaced, else 1.

    A bad label must not raise, as an error on one rank would leave the others waiting for its
    gradients.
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
