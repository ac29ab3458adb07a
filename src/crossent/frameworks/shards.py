"""Linear layers whose classes are split over processes, which only PyTorch has."""

import sys
from collections.abc import Sequence
from typing import Any

from crossent.formulas.operands import Array
from crossent.kernels.linear.settings import Shard

_DTENSORS = "torch.distributed.tensor"
"""Without this module there are none, and it is slow to import."""


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get(_DTENSORS)
    return module is not None and isinstance(value, module.DTensor)


def local_parts(
    layers: Sequence[Any], group: Any, replicated: Sequence[Any]
) -> tuple[Sequence[Any], Shard | None]:
    """This process's parts of some layers; and its `Shard`, unless it has them whole.

    `layers` are the hidden states, weight and bias of each. `replicated` are further arguments,
    which must be the same in every process.
    """
    module, values = sys.modules.get(_DTENSORS), (*layers, *replicated)
    is_split = [isinstance(value, module.DTensor) for value in values] if module else []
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
    """Undo for a gradient what `local_parts` did to the argument `given`."""
    if gradient is None or not is_dtensor(given):
        return gradient
    from crossent.frameworks.torch.group import wrap_like

    return wrap_like(gradient, given)
