"""A dry run of a training call, so that `patch` can refuse a model before training starts.

Only the head and the loss run, on placeholders. So it is quick at any size, needs no other rank,
and works on weights that are sharded, offloaded or not yet loaded.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from crossent.hf.deferred import head_replaced
from crossent.hf.forward import Patch
from crossent.hf.head import NotFusable, find_head, has_adapter, through_head
from crossent.hf.loss import LossLogits
from crossent.hf.overrides import attribute_replaced, body_replaced

_POSITIONS = 4


def dry_run(model: Any) -> None:
    """Raise `ValueError`, with the reason, unless the model's head and loss can be fused."""
    try:
        _check_not_tensor_parallel(model)
        _run_head_and_loss(model)
    except NotFusable as reason:
        raise ValueError(f"cannot patch {type(model).__name__}: {reason}") from None
    except Exception as error:  # A model's own code may raise anything on deferred logits.
        raise ValueError(
            f"cannot patch {type(model).__name__}: its head and loss do not run fused ({error})"
        ) from error


def _check_not_tensor_parallel(model: Any) -> None:
    # FSDP and tensor parallelism both make the weight a `DTensor`, but only FSDP gathers it again.
    weight = getattr(model.get_output_embeddings(), "weight", None)
    uses_fsdp = any(hasattr(module, "unshard") for module in model.modules())
    if not uses_fsdp and hasattr(weight, "device_mesh"):
        raise NotFusable("its head is split over devices by tensor parallelism")


class _BodyOutput:
    """Stands for the output of the layers under the head. All but the hidden states are None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None

    def get(self, name: str, default: Any = None) -> Any:
        return self.__dict__.get(name, default)


def _run_head_and_loss(model: Any) -> None:
    parent, name = find_head(model)
    head = getattr(parent, name)
    weight = head.weight
    device = "cpu" if weight.is_meta else weight.device
    width = getattr(model.config.get_text_config(), "hidden_size", weight.shape[-1])
    hidden = torch.zeros(1, _POSITIONS, width, dtype=weight.dtype, device=device)
    # The tokens differ, because mBART needs some that are not padding.
    tokens = torch.arange(_POSITIONS, device=device)[None]
    losses = []

    def record_loss(logits: LossLogits, labels: Tensor, *, reduction: str, **_: Any) -> Tensor:
        _run_adapter(head, logits.hidden)
        losses.append(torch.zeros(labels.shape if reduction == "none" else (), device=device))
        return losses[-1]

    with (
        torch.no_grad(),
        torch.random.fork_rng([] if hidden.is_cpu else [device], device_type=hidden.device.type),
        body_replaced(model, lambda *_, **__: _BodyOutput(hidden)),
        head_replaced(model, partial(LossLogits, loss=record_loss)),
        attribute_replaced(model, "training", True),
        Patch.suspended(model),  # If it is patched already, its own `forward` is still what runs.
    ):
        model.forward(**{model.main_input_name: tokens}, labels=tokens)
    if not losses:
        raise NotFusable("its loss is not a cross-entropy computed from its head's result")


def _run_adapter(head: nn.Module, hidden: Tensor) -> None:
    """Check that an adapter is linear. Without its weights, the first training call does that."""
    has_weights = not any(p.is_meta or hasattr(p, "device_mesh") for p in head.parameters())
    if has_adapter(head) and has_weights:
        through_head(head, hidden, lambda hidden, *_: hidden)
