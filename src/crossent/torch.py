"""Replacements for `torch.nn.functional.cross_entropy` and `torch.nn.CrossEntropyLoss`."""

from typing import Any

from crossent.extras import needs_extra
from crossent.logits import softmax_cross_entropy

with needs_extra("torch"):
    import torch
    from torch import Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with its arguments and its class axis, 1.

    It gives PyTorch's answer wherever that is finite. The loss of 16-bit logits is float32.
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    axis = 1 if input.ndim > 1 else 0
    soft = target.shape == input.shape and (input.shape != (1,) or target.is_floating_point())
    if input.ndim == 1 and target.shape == (1,) and not soft:
        target = target[0]
    # For soft targets PyTorch's mean divides by the row count, whatever the class weights.
    by_rows = soft and reduction == "mean" and input.shape[axis] > 0
    loss: Tensor = softmax_cross_entropy(
        input,
        target,
        axis=axis,
        class_weights=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        normalizer=input.numel() // input.shape[axis] if by_rows else None,
    )
    return loss


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on crossent's kernels."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
