"""Context managers that replace a part of a model for the length of one call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@contextmanager
def attribute_replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Make `owner.name` give `value` inside the block.

    This writes to `__dict__` and bypasses `nn.Module.__setattr__`, so a module's registered
    parameters and children stay as they are.
    """
    attributes = owner.__dict__
    existed, previous = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if existed:
            attributes[name] = previous
        else:
            del attributes[name]


class ModuleProxy:
    """Has a module's attributes, but a call runs `replacement(module, ...)` and no hooks."""

    def __init__(self, module: nn.Module, replacement: Callable[..., Any]) -> None:
        self._module, self._replacement = module, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        # Some models, such as OPT, call `self.model.decoder` in place of `self.model`.
        if isinstance(value, PreTrainedModel):
            return ModuleProxy(value, self._replacement)
        return value


@contextmanager
def body_replaced(model: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Run `replacement(body, ...)` where the model would run its body: all but its head."""
    with ExitStack() as stack:
        for name, child in model.named_children():
            if isinstance(child, PreTrainedModel):
                proxy = ModuleProxy(child, replacement)
                stack.enter_context(attribute_replaced(model, name, proxy))
        yield
