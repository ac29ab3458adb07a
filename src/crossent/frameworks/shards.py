"""Linear layers whose classes are split over processes, which only PyTorch has."""

import sys
from collections.abc import Sequence
from typing import Any

from crossent.formulas.operands import Array
from crossent.frameworks.conversion import dtensor_type, is_dtensor
from crossent.kernels.linear.settings import Shard


def local_parts(
    layers: Sequence[Any], group: Any, replicated: Sequence[Any]
) -> tuple[Sequence[Any], Shard | None]:
    """This process's parts of some layers; and its `Shard`, or None if it has all the classes.

    `layers` are the hidden states, weight and bias of each layer. `replicated` are further
    arguments, which must be the same in every process.
    """
    is_split = []
    if dtensor := dtensor_type():  # `is_dtensor` would cost two calls for each value.
        is_split = [isinstance(value, dtensor) for value in (*layers, *replicated)]
    if any(is_split[len(layers) :]):
        raise ValueError("all but the layers must be plain tensors, the same on every rank")
    if group is None and not any(is_split):
        return layers, None
    torch = sys.modules.get("torch")
    if torch is None or not any(isinstance(part, torch.Tensor) for part in layers):
        raise ValueError("group needs PyTorch tensors")
    from crossent.frameworks.torch.group import find_shard, unwrap_dtensors

    if any(is_split):
        layers, group = unwrap_dtensors(layers, group)
    return layers, find_shard(group, layers, replicated)


def placed_like(gradient: Array, given: Any) -> Array:
    """Make a local gradient a DTensor again, if the argument `given` was one."""
    if gradient is None or not is_dtensor(given):
        return gradient
    from crossent.frameworks.torch.group import wrap_like

    return wrap_like(gradient, given)
