"""A model's output layer: where it is, whether it is linear, and how to reach its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from crossent.hf.adapters import Layer, NotLinear, as_one_layer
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
        raise NotFusable(
            "it has no language-modelling head; load it with AutoModelForCausalLM, "
            "AutoModelForMaskedLM or AutoModelForSeq2SeqLM"
        )
    if has_adapter(head):
        _check_adapter(head)
    else:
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


def has_adapter(head: nn.Module) -> bool:
    from_peft = any(base.__module__.startswith("peft.") for base in type(head).__mro__)
    return from_peft and not _is_saved_copy(head)


def _is_saved_copy(head: nn.Module) -> bool:
    """Whether it is PEFT's trainable copy of a head."""
    return any(base.__name__ == "ModulesToSaveWrapper" for base in type(head).__mro__)


def count_classes(head: nn.Module) -> int:
    # An adapter's own layers come after the one that it adapts.
    layers = (part for part in head.modules() if isinstance(part, nn.Linear))
    return len((next(layers) if has_adapter(head) else linear_layer(head)).weight)


def _check_adapter(head: nn.Module) -> None:
    _check_hooks(head)
    layers = [part for part in head.modules() if isinstance(part, nn.Linear)]
    if not layers:
        raise NotFusable("its head's adapter is not on a plain nn.Linear")
    for layer in layers:
        linear_layer(layer)
        if hasattr(layer, "unshard"):  # Its weights would be gone before the loss needs them.
            raise NotFusable("FSDP shards parts of its head separately; shard the head as a whole")


def linear_layer(head: Any) -> Any:
    """The `nn.Linear` whose result the head returns unchanged."""
    _check_hooks(head)
    kind = type(head)
    if _is_saved_copy(head):
        active = [name for name in head.active_adapters if name in head.modules_to_save]
        if head.disable_adapters or not active:
            return linear_layer(head.original_module)
        return linear_layer(head.modules_to_save[active[0]])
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
    adapted = has_adapter(head)
    layer: Any = head if adapted else linear_layer(head)
    own = getattr(layer, _forward_name(layer))

    def forward(hidden: Tensor) -> Any:
        if adapted:
            hidden, weight, bias = _adapted_layer(own, hidden, count_classes(head))
        else:
            weight, bias = layer.weight, layer.bias
        if not _is_plain(weight):
            raise NotFusable("its head is split over devices by tensor parallelism")
        return function(hidden, weight, bias)

    with shadowed(layer, _forward_name(layer), forward):
        return head(hidden)


def _adapted_layer(forward: Callable[[Tensor], Any], hidden: Tensor, classes: int) -> Layer:
    try:
        return as_one_layer(forward, hidden, classes)
    except (NotLinear, AttributeError, TypeError) as error:
        raise NotFusable(
            f"its head's adapter is not a sum of linear layers ({error}); use plain LoRA there, "
            'or train all of the head with modules_to_save=["lm_head"]'
        ) from None


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided


def _forward_name(module: nn.Module) -> str:
    """Accelerate's hooks wrap `forward`, and keep the module's own under another name."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def foreign_hooks(module: nn.Module) -> list[Any]:
    """The hooks that are given a module's result or its gradient, but for FSDP's."""
    kinds = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return [
        hook
        for hooks in kinds
        for hook in hooks.values()
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
    ]


def _check_hooks(head: nn.Module) -> None:
    if hooks := foreign_hooks(head):
        name = getattr(hooks[0], "__qualname__", type(hooks[0]).__name__)
        raise NotFusable(f"its head has a hook that expects logits ({name})")
