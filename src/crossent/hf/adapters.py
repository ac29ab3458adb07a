"""Rewrites a head that has a PEFT adapter as one linear layer, so that it can be fused.

The adapter's own `forward` runs, but each matrix product that would give logits is recorded and
not computed. A sum of such products is one wider product: LoRA's `x @ W.T + u @ B.T` equals
`[x, u] @ [W, B].T`, however the adapter made `u`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class NotLinear(Exception):
    """An adapter does more to its products than scale and add them."""


class LinearArguments(NamedTuple):
    """The arguments of one call of `torch.nn.functional.linear`, under its names."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None


def as_one_layer(forward: Callable[[Tensor], Any], hidden: Tensor, classes: int) -> LinearArguments:
    """The arguments of a single linear layer whose result equals `forward(hidden)`."""
    with _RecordProducts(classes):
        result = forward(hidden)
    if not isinstance(result, _SumOfProducts):
        raise NotLinear("a product of its own")
    layers = result.layers
    first = layers[0]
    if len(layers) == 1:
        return first
    biases = [layer.bias for layer in layers if layer.bias is not None]
    # PEFT keeps adapters in float32 beside a 16-bit head. The head is much the larger, so the
    # adapters take its type.
    return LinearArguments(
        torch.cat([layer.input.to(first.input.dtype) for layer in layers], dim=-1),
        torch.cat([layer.weight.to(first.weight.dtype) for layer in layers], dim=-1),
        sum(biases[1:], biases[0]) if biases else None,
    )


class _RecordProducts(TorchFunctionMode):
    """While it is active, a linear layer with one output for each class is only recorded."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear:
            layer = LinearArguments(*args, **(kwargs or {}))
            if isinstance(layer.input, Tensor) and len(layer.weight) == self.classes:
                return _SumOfProducts([layer])
        return function(*args, **(kwargs or {}))


class _SumOfProducts:
    """Stands for the sum of some linear layers' results. It can only be scaled and added."""

    def __init__(self, layers: list[LinearArguments]) -> None:
        self.layers = layers
        self.dtype = layers[0].input.dtype

    def __add__(self, other: Any) -> "_SumOfProducts":
        if not isinstance(other, _SumOfProducts):
            raise NotLinear("+ with a tensor")
        return _SumOfProducts(self.layers + other.layers)

    def __mul__(self, factor: Any) -> "_SumOfProducts":
        if not isinstance(factor, int | float):
            raise NotLinear("a factor that is not a constant")
        scaled = [
            LinearArguments(hidden * factor, weight, None if bias is None else bias * factor)
            for hidden, weight, bias in self.layers
        ]
        return _SumOfProducts(scaled)

    __rmul__ = __mul__

    def to(self, *args: Any, **kwargs: Any) -> "_SumOfProducts":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise NotLinear(function.__name__)
