"""One call of a patched model that computes its loss and skips its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from crossent.hf.deferred import DeferredLogits, head_replaced
from crossent.hf.head import NotFusable
from crossent.hf.loss import LossLogits

SMOOTHING = "crossent_smoothing"
"""The keyword argument by which `Trainer` passes a `Smoothing` to a patched model."""


class Smoothing(NamedTuple):
    """Asks for the sum of the tokens' label-smoothed losses, in place of the model's own loss."""

    labels: Tensor
    epsilon: float
    ignore_index: int
    shift: bool


def fused_call(
    model: Any,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    smoothing: Smoothing | None,
    loss: Callable[..., Tensor],
) -> Any:
    """Run `forward(*args, **kwargs)` with `loss` for its cross-entropy and None for its logits."""
    try:
        with head_replaced(model, partial(LossLogits, loss=loss)):
            output = forward(*args, **_with_nonzero_count(kwargs))
        total = None if smoothing is None else _smoothed_sum(output, smoothing)
        return _without_logits(output, total)
    except NotFusable as reason:
        if model.training:
            raise ValueError(
                f"this patched {type(model).__name__} cannot be trained: {reason}. "
                "crossent.hf.unpatch(model) restores its own loss"
            ) from None
    except (AttributeError, TypeError):
        # Python itself raises these where the model uses an operation that deferred logits lack.
        if model.training:
            raise
    # Evaluation may use the logits in ways that training does not, so it falls back on real ones.
    return forward(*args, **kwargs)


def _with_nonzero_count(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give a batch without labels the loss 0 / 1, since 0 / 0 would make its gradients NaN."""
    count = kwargs.get("num_items_in_batch")
    return kwargs if count is None else {**kwargs, "num_items_in_batch": at_least_one(count)}


def at_least_one(count: Any) -> Any:
    """Turn 0 into 1, for a number or a tensor, without a branch that would wait for a GPU."""
    return count + (count == 0)


def _without_logits(output: Any, loss: Tensor | None) -> Any:
    """The model's output with None for its logits, and `loss`, if given, as its loss."""
    if isinstance(output, tuple):
        items = tuple([None if isinstance(item, DeferredLogits) else item for item in output])
        return items if loss is None else (loss, *items)
    if not isinstance(output, dict):
        return output
    kept = {name: item for name, item in output.items() if not isinstance(item, DeferredLogits)}
    if loss is not None:
        kept["loss"] = loss
    return type(output)(**kept)


def _smoothed_sum(output: Any, smoothing: Smoothing) -> Tensor:
    logits = output["logits"] if isinstance(output, dict) else output[0]
    if not isinstance(logits, LossLogits):
        raise NotFusable("its logits are not its head's result")
    return logits.loss(
        logits,
        smoothing.labels,
        ignore_index=smoothing.ignore_index,
        label_smoothing=smoothing.epsilon,
        shift=smoothing.shift,
        reduction="sum",
    )
