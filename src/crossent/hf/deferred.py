"""Logits that have not been computed.

A model's own `forward` runs with these in place of its head's result. They note the scaling and
soft-capping that it applies and refuse anything else, so no list of architectures is needed.
"""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from crossent.hf.head import NotFusable, find_head, linear_layer
from crossent.hf.standins import StandIn, shadowed


class DeferredLogits:
    """`scale * head(hidden)`, or after a tanh, `cap * tanh(scale * head(hidden))`."""

    def __init__(
        self, head: nn.Module, hidden: Tensor, scale: float = 1.0, cap: float | None = None
    ) -> None:
        self.head, self.hidden, self._scale, self._cap = head, hidden, scale, cap

    def options(self, prefix: str = "") -> dict[str, Any]:
        """What has been applied, as options of the `linear_*` functions."""
        scale = self._scale if self._cap is None else self._scale * self._cap
        return {
            f"{prefix}logit_scale": None if scale == 1 else scale,
            f"{prefix}softcap": self._cap,
        }

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], linear_layer(self.head).out_features])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype

    def __mul__(self, factor: Any) -> "DeferredLogits":
        if not isinstance(factor, int | float) or not factor > 0:
            _refuse("a factor that is not a positive constant")
        if self._cap is None:
            return DeferredLogits(self.head, self.hidden, self._scale * factor)
        return DeferredLogits(self.head, self.hidden, self._scale, self._cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLogits":
        return self.__mul__(1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self._cap is not None:
            _refuse("a second tanh")
        return DeferredLogits(self.head, self.hidden, self._scale, 1.0)

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """Type, device and layout change no value, rounding aside."""
        return self

    float = contiguous = to

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.tanh:
            _refuse(function.__name__)
        return args[0].tanh()

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexing")

    __iter__ = None  # or Python would iterate by indexing

    def __getattr__(self, name: str) -> NoReturn:
        # Libraries look through a model's outputs with `hasattr`, which needs this type of error.
        raise AttributeError(_reason(f".{name}"))


def logits_deferred(model: nn.Module) -> AbstractContextManager[None]:
    """Make the model's head return `DeferredLogits`."""
    parent, name = find_head(model)
    return shadowed(parent, name, StandIn(getattr(parent, name), DeferredLogits))


def _reason(operation: str) -> str:
    return f"it applies {operation} to its logits, and only scaling and soft-capping can be fused"


def _refuse(operation: str) -> NoReturn:
    raise NotFusable(_reason(operation))
