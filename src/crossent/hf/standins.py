"""Stand-ins for parts of a model, which last for one call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@contextmanager
def shadowed(module: object, name: str, value: Any) -> Iterator[None]:
    """Make `module.name` give `value`. The module's parameters and children stay as they are."""
    attributes = module.__dict__
    existed, previous = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if existed:
            attributes[name] = previous
        else:
            del attributes[name]


class StandIn:
    """Has a module's attributes, but a call runs `instead(module, ...)` and none of its hooks."""

    def __init__(self, module: nn.Module, instead: Callable[..., Any]) -> None:
        self._module, self._instead = module, instead

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._instead(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        # Some models, such as OPT, call `self.model.decoder` in place of `self.model`.
        return StandIn(value, self._instead) if isinstance(value, PreTrainedModel) else value


@contextmanager
def body_replaced(model: nn.Module, instead: Callable[..., Any]) -> Iterator[None]:
    """Run `instead(body, ...)` where the model would run the layers under its head."""
    with ExitStack() as stack:
        for name, child in model.named_children():
            if isinstance(child, PreTrainedModel):
                stack.enter_context(shadowed(model, name, StandIn(child, instead)))
        yield
