"""A model's output layer: where it is, whether it is linear, and how to reach its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from crossent.hf.standins import shadowed


class NotFusable(ValueError):
    """The model does something that a fused linear layer and loss would not reproduce."""


def language_model_in(wrapper: Any) -> Any:
    """The Transformers model inside PEFT, DDP or `torch.compile`, or the model itself."""
    for module in wrapper.modules() if isinstance(wrapper, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise ValueError(f"expected a Transformers model; got {type(wrapper).__name__}")


def find_head(model: Any) -> tuple[nn.Module, str]:
    """The module that holds the head, and the head's name there.

    It is looked up for each call, since resizing embeddings and adding adapters replace it.
    """
    head = model.get_output_embeddings()
    found = None if head is None else _find_child(model, head)
    if found is None:
        raise NotFusable("it has no language-modelling head; load it with AutoModelForCausalLM")
    linear_layer(head)
    return found


def _find_child(parent: nn.Module, wanted: nn.Module) -> tuple[nn.Module, str] | None:
    for name, child in parent.named_children():
        if child is wanted:
            return parent, name
    for child in parent.children():
        if found := _find_child(child, wanted):
            return found
    return None


def linear_layer(head: Any) -> Any:
    """The `nn.Linear` whose result the head returns unchanged."""
    _check_hooks(head)
    kind = type(head)
    if any(base.__name__ == "ModulesToSaveWrapper" for base in kind.__mro__):
        # PEFT's trainable copy of the head.
        active = [name for name in head.active_adapters if name in head.modules_to_save]
        if head.disable_adapters or not active:
            return linear_layer(head.original_module)
        return linear_layer(head.modules_to_save[active[0]])
    if kind.__module__.startswith("peft."):
        raise NotFusable(
            "its head has an adapter; leave the head out of the adapter's targets, "
            'or train all of it with modules_to_save=["lm_head"]'
        )
    if kind.forward is not nn.Linear.forward:
        raise NotFusable(f"its head is a {kind.__module__}.{kind.__name__}, not a plain nn.Linear")
    own = head.__dict__.get(_forward_name(head))
    if own is not None and getattr(own, "__func__", None) is not nn.Linear.forward:
        raise NotFusable("its head's forward method has been replaced")
    if not _is_plain(head.weight) and not hasattr(head.weight, "device_mesh"):
        raise NotFusable(f"its head's weight is a {type(head.weight).__name__}, not a plain tensor")
    return head


def through_head(
    head: nn.Module, hidden: Tensor, function: Callable[[Tensor, Tensor, Tensor | None], Any]
) -> Any:
    """Call the head, with `function(hidden, weight, bias)` in place of its matrix product.

    FSDP and offloading provide the weights only inside that call, and they follow its result to
    provide them again for the backward pass.
    """
    layer = linear_layer(head)

    def forward(hidden: Tensor) -> Any:
        weight, bias = layer.weight, layer.bias
        if not _is_plain(weight):
            raise NotFusable("its head is split over devices by tensor parallelism")
        return function(hidden, weight, bias)

    with shadowed(layer, _forward_name(layer), forward):
        return head(hidden)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided


def _forward_name(module: nn.Module) -> str:
    """Accelerate's hooks wrap `forward`, and keep the module's own under another name."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def _check_hooks(head: nn.Module) -> None:
    for hooks in (head._forward_hooks, head._backward_hooks, head._backward_pre_hooks):
        for hook in hooks.values():
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                name = getattr(hook, "__qualname__", type(hook).__name__)
                raise NotFusable(f"its head has a hook that expects logits ({name})")
