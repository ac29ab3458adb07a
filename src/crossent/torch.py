"""Drop-in replacements for PyTorch's cross-entropy functions, and for their modules in `torch.nn`.

They keep PyTorch's signatures, and give its answer wherever that is finite.
"""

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

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "linear_cross_entropy",
]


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
    """A drop-in replacement for `torch.nn.functional.cross_entropy`: `-log softmax(input)[target]`.

    It gives PyTorch's answer wherever that is finite. `crossent.softmax_cross_entropy` has more
    options, but takes its classes on the last axis.

    Args:
        input: Logits, and not probabilities: `[classes]`, `[batch, classes]` or
            `[batch, classes, ...]`. The classes are on axis 1.
        target: Integer class indices, shaped like `input` without its class axis. Or probabilities
            in a float type, shaped like `input`.
        weight: One factor for each class. `softmax_cross_entropy` calls it `class_weights`.
        size_average, reduce: PyTorch's older way to give `reduction`.
        ignore_index: A label whose rows are left out.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target, from 0 to 1, that is spread over the classes.

    Returns:
        The loss. That of 16-bit logits is float32, and a mean of no rows is 0 and not NaN.

    Raises:
        ValueError: A shape or option is wrong, a label is out of range, or a mean's weights cancel
            to 0. On a GPU or under `torch.compile`, the last two give NaN instead.

    Example:
        >>> cross_entropy(torch.tensor([[3.0, 1.0, -3.0]]), torch.tensor([0]))
        tensor(0.1291)
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if isinstance(label_smoothing, Tensor):
        label_smoothing = label_smoothing.item()  # PyTorch gives it no gradient either.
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
    """Check a call by PyTorch's rules, and read it as one of `softmax_cross_entropy`."""
    # For a single row of logits, PyTorch takes a label of shape [1] as well as a scalar.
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
    """A drop-in replacement for `torch.nn.functional.linear_cross_entropy`.

    It is `cross_entropy(input @ linear_weight.T + linear_bias, target)`, without storing the
    logits. They are stored after all if `target` holds probabilities, or if `linear_weight` has
    more than two axes.

    Args:
        input: Hidden states, `[..., features]`.
        linear_weight: The output layer's matrix, `[classes, features]`.
        target: Integer class indices, shaped like `input` without its last axis. Or probabilities,
            `[batch, classes]`.
        linear_bias: The layer's bias, `[classes]`.
        weight: One factor for each class. It is not the layer's matrix, as the `weight` of
            `crossent.linear_cross_entropy` is.
        reduction, label_smoothing: As in `cross_entropy`.
        ignore_index: A label whose rows are left out. None stands for -100.
        options: Has no effect. In PyTorch it chooses how the work is split.

    Returns:
        The loss, as in `cross_entropy`.

    Raises:
        ValueError: As in `cross_entropy`, or `ignore_index` is given with probabilities.

    Example:
        >>> hidden, matrix = torch.tensor([[1.0, 2.0]]), torch.tensor([[2.0, 0.0], [0.0, 1.0]])
        >>> linear_cross_entropy(hidden, matrix, torch.tensor([0]))
        tensor(0.6931)
    """
    logits_shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    has_probabilities = target.shape == logits_shape
    if has_probabilities and ignore_index is not None:
        raise ValueError("ignore_index needs class indices, but target holds probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index
    loss_options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    if not has_probabilities and linear_weight.ndim <= 2:
        return linear.linear_cross_entropy(
            input, linear_weight, target, bias=linear_bias, class_weights=weight, **loss_options
        )
    if input.ndim > 2:
        raise ValueError(f"input must be [batch, features] for such targets; got {input.shape}")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = torch.nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
    return cross_entropy(logits.reshape(logits_shape), target, weight, **loss_options)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Any = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """A drop-in replacement for `torch.nn.functional.binary_cross_entropy_with_logits`.

    Each logit z with target t costs `-t log sigmoid(z) - (1 - t) log sigmoid(-z)`. It gives
    PyTorch's answer wherever that is finite.

    Args:
        input: Logits of any shape, with no sigmoid applied.
        target: Shaped like `input`. As in PyTorch, it is not checked to lie from 0 to 1.
        weight: Factors that broadcast to `input`. Unlike `sigmoid_cross_entropy`'s `weights`, they
            leave a mean's denominator alone, which is the number of elements.
        size_average, reduce: PyTorch's older way to give `reduction`.
        reduction: "mean", "sum" or "none".
        pos_weight: Broadcasts to `input`, and multiplies the term of the positive class.

    Returns:
        The loss. That of 16-bit logits is float32.

    Raises:
        ValueError: A shape does not fit, or `reduction` is unknown.

    Example:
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
    """A drop-in replacement for `torch.nn.BCEWithLogitsLoss`, of which it is a subclass.

    Args:
        weight, size_average, reduce, reduction, pos_weight: As in
            `binary_cross_entropy_with_logits`.

    Example:
        >>> criterion = BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
        >>> criterion(torch.tensor([2.0, -1.0]), torch.tensor([1.0, 0.0]))
        tensor(0.3470)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Override PyTorch's method with crossent's `binary_cross_entropy_with_logits`."""
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """A drop-in replacement for `torch.nn.CrossEntropyLoss`, of which it is a subclass.

    Args:
        weight, size_average, ignore_index, reduce, reduction, label_smoothing: As in
            `cross_entropy`.

    Example:
        >>> criterion = CrossEntropyLoss(label_smoothing=0.1)
        >>> criterion(torch.tensor([[3.0, 1.0, -3.0]]), torch.tensor([0]))
        tensor(0.3958)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Override PyTorch's method with crossent's `cross_entropy`."""
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
