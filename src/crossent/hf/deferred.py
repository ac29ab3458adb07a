"""A placeholder for logits that have not been computed.

A model's own `forward` runs with one in place of its head's result. It records the scaling and
soft-capping that the model applies and refuses anything else, so no list of architectures is
needed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from crossent.hf.head import NotFusable, count_classes, find_head, linear_layer
from crossent.hf.overrides import ModuleProxy, attribute_replaced


class DeferredLogits:
    """Stands for `scale * head(hidden)`, or after a tanh for `cap * tanh(scale * head(hidden))`."""

    def __init__(
        self, head: nn.Module, hidden: Tensor, scale: float = 1.0, cap: float | None = None
    ) -> None:
        self.head, self.hidden, self.scale, self.cap = head, hidden, scale, cap

    def changed(self, **changes: Any) -> Self:
        """A copy with new values for some attributes."""
        return type(self)(**{**self.__dict__, **changes})

    def options(self, prefix: str = "") -> dict[str, Any]:
        """The recorded operations, as keyword arguments of the `linear_*` functions."""
        # Those compute `softcap * tanh(logit_scale * x / softcap)`, so the cap joins the scale.
        scale = self.scale if self.cap is None else self.scale * self.cap
        return {
            f"{prefix}logit_scale": None if scale == 1 else scale,
            f"{prefix}softcap": self.cap,
        }

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], count_classes(self.head)])

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype

    def __mul__(self, factor: Any) -> Self:
        if not isinstance(factor, int | float) or not factor > 0:
            refuse("a factor that is not a positive constant")
        if self.cap is None:
            return self.changed(scale=self.scale * factor)
        return self.changed(cap=self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Self:
        return self.__mul__(1 / divisor)

    def tanh(self) -> Self:
        if self.cap is not None:
            refuse("a second tanh")
        return self.changed(cap=1.0)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A change of type, device or layout alters no value but by rounding, so it is ignored."""
        return self

    float = contiguous = to

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.tanh:
            refuse(function.__name__)
        return args[0].tanh()

    def __getitem__(self, index: Any) -> Self:
        refuse("indexing")

    __iter__ = None  # Without this, Python would iterate by calling `__getitem__`.

    def __getattr__(self, name: str) -> NoReturn:
        # Libraries look through a model's outputs with `hasattr`, which needs this type of error.
        raise AttributeError(_reason(f".{name}"))


def logits_deferred(model: nn.Module) -> AbstractContextManager[None]:
    """Make the model's head, a plain linear layer, return `DeferredLogits`."""
    parent, name = find_head(model)
    linear_layer(getattr(parent, name))  # This refuses a head that has an adapter.
    return head_replaced(model, DeferredLogits)


def head_replaced(
    model: nn.Module, replacement: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Run `replacement(head, hidden)` where the model would run its head."""
    parent, name = find_head(model)
    return attribute_replaced(parent, name, ModuleProxy(getattr(parent, name), replacement))


def _reason(operation: str) -> str:
    return f"it applies {operation} to its logits, which cannot be fused"


def refuse(operation: str) -> NoReturn:
    raise NotFusable(_reason(operation))
