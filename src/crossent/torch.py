"""Replacements for PyTorch's cross-entropy functions, and for their modules in `torch.nn`."""

from typing import Any

from crossent import linear
from crossent.arguments import binary
from crossent.arguments import logits as read
from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.losses import LossOptions
from crossent.arguments.options import Transform
from crossent.arguments.recipe import Recipe
from crossent.extras import needs_extra
from crossent.frameworks.dispatch import evaluate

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
    if isinstance(label_smoothing, Tensor):
        label_smoothing = label_smoothing.item()  # As PyTorch does, so it gets no gradient.
    options = ignore_index, reduction, label_smoothing
    loss: Tensor = evaluate(_read_loss, (input, target, weight), options)
    return loss


def _read_loss(
    logits: Argument,
    target: Argument,
    weight: Argument | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Recipe:
    is_one_label = len(logits.shape) == 1 and target.shape == (1,) and target.kind != "f"
    if is_one_label:
        target = target.map(lambda labels: labels[0], shape=())
    elif same_shape(target.shape, logits.shape) and target.kind != "f":
        raise ValueError(
            f"target has the shape of input, {logits.shape}, so it must hold probabilities in a "
            f"float type; got {target.dtype}. Class indices have no class axis"
        )
    options = LossOptions(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        follows_pytorch=True,
    )
    axis = 1 if len(logits.shape) > 1 else 0
    return read.loss(logits, target, None, weight, None, axis, Transform(), options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Any = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`torch.nn.functional.linear_cross_entropy`, with its arguments. `options` has no effect.

    With probabilities as targets, or a weight of more than two axes, it stores the logits.
    """
    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    if target.shape == shape and ignore_index is not None:
        raise ValueError("ignore_index needs class indices, but target holds probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index
    loss: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    if target.shape != shape and linear_weight.ndim <= 2:
        fused: Tensor = linear.linear_cross_entropy(
            input, linear_weight, target, bias=linear_bias, class_weights=weight, **loss
        )
        return fused
    if input.ndim > 2:
        raise ValueError(f"input must be [batch, features] for such targets; got {input.shape}")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = torch.nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
    return cross_entropy(logits.reshape(shape), target, weight, **loss)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Any = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`, with its arguments.

    It gives PyTorch's answer wherever that is finite.

    Args:
        input: Logits of any shape.
        target: Shaped like `input`. As in PyTorch, they are not checked to lie from 0 to 1.
        weight: Broadcast to `input`. Unlike `sigmoid_cross_entropy`'s `weights`, it leaves a
            mean's denominator alone, which is the number of elements.
        size_average, reduce: PyTorch's older way to give `reduction`.
        reduction: "mean", "sum" or "none".
        pos_weight: Broadcast to `input`, and multiplies the term of the positive class.

    Returns:
        The loss. That of 16-bit logits is float32.

    >>> binary_cross_entropy_with_logits(torch.tensor([2.0, -1.0]), torch.tensor([1.0, 0.0]))
    tensor(0.2201)
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    loss: Tensor = evaluate(_read_binary_loss, (input, target, weight, pos_weight), (reduction,))
    return loss


def _read_binary_loss(
    logits: Argument,
    target: Argument,
    weight: Argument | None,
    pos_weight: Argument | None,
    reduction: str,
) -> Recipe:
    options = binary.BinaryOptions(reduction, follows_pytorch=True)
    return binary.loss(logits, target, weight, pos_weight, None, options)


class BCEWithLogitsLoss(torch.nn.BCEWithLogitsLoss):
    """`torch.nn.BCEWithLogitsLoss` on crossent's kernels."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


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
