"""A rehearsal of a training call, so that `patch` refuses a model at once.

The layers under the head are not run. So it is quick at any size, needs no other rank, and works
on weights that are sharded, offloaded or not yet loaded.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from crossent.hf.deferred import DeferredLogits, logits_deferred
from crossent.hf.head import NotFusable, find_head
from crossent.hf.loss import check_logits, check_loss, fused_loss
from crossent.hf.standins import body_replaced, shadowed

_POSITIONS = 4


def rehearse(model: Any) -> None:
    """Raise `ValueError`, with the reason, unless the model's head and loss can be fused."""
    try:
        check_loss(model)
        _check_split(model)
        _run_head_and_loss(model)
        _compare_losses()
    except NotFusable as reason:
        raise ValueError(f"cannot patch {type(model).__name__}: {reason}") from None
    except Exception as error:  # whatever a model's code raises on meeting deferred logits
        raise ValueError(
            f"cannot patch {type(model).__name__}: its head and loss do not run fused ({error})"
        ) from error


def _check_split(model: Any) -> None:
    weight = getattr(model.get_output_embeddings(), "weight", None)
    sharded = any(hasattr(module, "unshard") for module in model.modules())
    if not sharded and hasattr(weight, "device_mesh"):
        raise NotFusable("its head is split over devices by tensor parallelism")


class _BodyOutput:
    """Hidden states, by name or position, and None for whatever else a model asks for."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None

    def get(self, name: str, default: Any = None) -> Any:
        return self.__dict__.get(name, default)


def _run_head_and_loss(model: Any) -> None:
    weight = getattr(*find_head(model)).weight
    device = "cpu" if weight.is_meta else weight.device
    width = getattr(model.config.get_text_config(), "hidden_size", weight.shape[-1])
    hidden = torch.zeros(1, _POSITIONS, width, dtype=weight.dtype, device=device)
    tokens = torch.zeros(1, _POSITIONS, dtype=torch.long, device=device)
    losses = []

    def note_loss(logits: Any, labels: Any, vocab_size: int, *_: Any, **__: Any) -> Tensor:
        check_logits(logits, vocab_size)
        losses.append(torch.zeros((), device=device))
        return losses[-1]

    # A second `patch` rehearses the model's own `forward` too.
    patched = model.__dict__.get("_crossent_forward")
    with (
        torch.no_grad(),
        body_replaced(model, lambda *_, **__: _BodyOutput(hidden)),
        logits_deferred(model),
        shadowed(model, "_loss_function", note_loss),
        shadowed(model, "training", True),
    ):
        (patched.__wrapped__ if patched else model.forward)(input_ids=tokens, labels=tokens)
    if not losses:
        raise NotFusable("it computes its loss without Transformers' loss function")


def _compare_losses() -> None:
    """Notice a version of Transformers, or another library's patch, that changes the loss."""
    head = nn.Linear(3, 5, bias=False, device="meta")
    weight = torch.arange(15.0, dtype=torch.float32, device="cpu").reshape(5, 3).cos()
    head.weight = nn.Parameter(weight, requires_grad=False)
    hidden, labels = 3 * weight[None, :_POSITIONS], weight.new_tensor([[0, 4, -100, 2]]).long()
    for count in (None, 7):
        arguments: dict[str, Any] = {"labels": labels, "vocab_size": 5, "num_items_in_batch": count}
        with torch.autocast("cpu", enabled=False):
            own = ForCausalLMLoss(head(hidden), **arguments)
        if not torch.isclose(own, fused_loss(DeferredLogits(head, hidden), **arguments)):
            raise NotFusable("Transformers' ForCausalLMLoss has been changed from cross-entropy")
