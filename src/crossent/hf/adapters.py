"""A head with an adapter, as one linear layer.

The adapter's own `forward` runs, with a placeholder for each product that has one column a class.
LoRA's `x @ W.T + u @ B.T` is then `[x, u] @ [W, B].T`, whatever made `u`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class NotLinear(Exception):
    """An adapter does more to its products than scale and add them."""


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None


def as_one_layer(forward: Callable[[Tensor], Any], hidden: Tensor, classes: int) -> Layer:
    with _Deferring(classes):
        result = forward(hidden)
    if not isinstance(result, _Products):
        raise NotLinear("a product of its own")
    first, *others = layers = result.layers
    if not others:
        return first
    biases = [layer.bias for layer in layers if layer.bias is not None]
    # PEFT keeps adapters in float32 beside a 16-bit head, which must not be widened.
    return Layer(
        torch.cat([layer.input.to(first.input.dtype) for layer in layers], dim=-1),
        torch.cat([layer.weight.to(first.weight.dtype) for layer in layers], dim=-1),
        sum(biases[1:], biases[0]) if biases else None,
    )


class _Deferring(TorchFunctionMode):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear:
            layer = Layer(*args, **(kwargs or {}))
            if isinstance(layer.input, Tensor) and len(layer.weight) == self.classes:
                return _Products([layer])
        return function(*args, **(kwargs or {}))


class _Products:
    """The sum of some linear layers' results."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.dtype = layers, layers[0].input.dtype

    def __add__(self, other: Any) -> "_Products":
        if not isinstance(other, _Products):
            raise NotLinear("+ with a tensor")
        return _Products(self.layers + other.layers)

    def __mul__(self, factor: Any) -> "_Products":
        if not isinstance(factor, int | float):
            raise NotLinear("a factor that is not a constant")
        return _Products(
            [Layer(x * factor, w, None if b is None else b * factor) for x, w, b in self.layers]
        )

    __rmul__ = __mul__

    def to(self, *args: Any, **kwargs: Any) -> "_Products":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise NotLinear(function.__name__)
