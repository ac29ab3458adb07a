"""A model's head, or output layer: where it is, whether it is linear, and its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from crossent.hf.adapters import LinearArguments, NotLinear, as_one_layer
from crossent.hf.overrides import attribute_replaced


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
    """Whether PEFT has put an adapter, such as LoRA, on the head."""
    from_peft = any(base.__module__.startswith("peft.") for base in type(head).__mro__)
    return from_peft and not _is_saved_copy(head)


def _is_saved_copy(head: nn.Module) -> bool:
    """Whether the head is the trainable copy that PEFT makes for `modules_to_save`."""
    return any(base.__name__ == "ModulesToSaveWrapper" for base in type(head).__mro__)


def count_classes(head: nn.Module) -> int:
    if not has_adapter(head):
        return len(linear_layer(head).weight)
    # The adapted layer comes first, before the adapter's own layers.
    layers = (part for part in head.modules() if isinstance(part, nn.Linear))
    return len(next(layers).weight)


def _check_adapter(head: nn.Module) -> None:
    _check_hooks(head)
    layers = [part for part in head.modules() if isinstance(part, nn.Linear)]
    if not layers:
        raise NotFusable("its head's adapter is not on a plain nn.Linear")
    for layer in layers:
        linear_layer(layer)
        # FSDP would free such a layer's weights again before the loss could use them.
        if hasattr(layer, "unshard"):
            raise NotFusable("FSDP shards parts of its head separately; shard the head as a whole")


def linear_layer(head: Any) -> Any:
    """The `nn.Linear` whose result the head returns unchanged. Any other head is `NotFusable`."""
    _check_hooks(head)
    kind = type(head)
    if _is_saved_copy(head):
        active = [name for name in head.active_adapters if name in head.modules_to_save]
        if head.disable_adapters or not active:
            return linear_layer(head.original_module)
        return linear_layer(head.modules_to_save[active[0]])
    if kind.forward is not nn.Linear.forward:
        raise NotFusable(f"its head is a {kind.__module__}.{kind.__name__}, not a plain nn.Linear")
    method = head.__dict__.get(_forward_name(head))
    if method is not None and getattr(method, "__func__", None) is not nn.Linear.forward:
        raise NotFusable("its head's forward method has been replaced")
    # FSDP turns a distributed weight into a plain one for the length of each call.
    is_distributed = hasattr(head.weight, "device_mesh")
    if not _is_plain(head.weight) and not is_distributed:
        raise NotFusable(f"its head's weight is a {type(head.weight).__name__}, not a plain tensor")
    return head


def through_head(
    head: nn.Module, hidden: Tensor, function: Callable[[Tensor, Tensor, Tensor | None], Any]
) -> Any:
    """Call the head, with `function(hidden, weight, bias)` in place of its matrix product.

    The weights cannot simply be read from the head. FSDP and offloading provide them only inside
    its call, and put hooks on its result to provide them again for the backward pass.
    """
    adapted = has_adapter(head)
    layer: Any = head if adapted else linear_layer(head)
    own_forward = getattr(layer, _forward_name(layer))

    def forward(hidden: Tensor, **options: Any) -> Any:
        if options:  # PEFT passes these where an adapter applies to only some tokens or rows.
            raise NotFusable(f"its head's adapter depends on {', '.join(options)}")
        if adapted:
            hidden, weight, bias = _adapted_layer(own_forward, hidden, count_classes(head))
        else:
            weight, bias = layer.weight, layer.bias
        if not _is_plain(weight):
            raise NotFusable("its head is split over devices by tensor parallelism")
        return function(hidden, weight, bias)

    with attribute_replaced(layer, _forward_name(layer), forward):
        return head(hidden)


def _adapted_layer(
    forward: Callable[[Tensor], Any], hidden: Tensor, classes: int
) -> LinearArguments:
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
    """The name of the module's own `forward`, which Accelerate moves when it adds a hook."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def foreign_hooks(module: nn.Module) -> list[Any]:
    """The hooks that are given a module's result or its gradient, other than FSDP's."""
    registries = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    return [
        hook
        for hooks in registries
        for hook in hooks.values()
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
    ]


def _check_hooks(head: nn.Module) -> None:
    if hooks := foreign_hooks(head):
        name = getattr(hooks[0], "__qualname__", type(hooks[0]).__name__)
        raise NotFusable(f"its head has a hook that expects logits ({name})")
