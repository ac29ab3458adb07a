"""What the forward pass of a layer on a GPU leaves for its backward pass."""

import math

import torch
from torch import Tensor

from crossent.formulas.layers import BLOCK_PEAKS, LAYER, PACKED, Q_LAYER, ROW_COUNT, WHOLE
from crossent.formulas.operands import Operand, Values
from crossent.kernels.linear.budget import Budget, is_small
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.packing import kept_shape
from crossent.kernels.linear.tiling import LinearSettings


def logits_to_keep(device: Device, inputs: Values, settings: LinearSettings) -> tuple[Operand, ...]:
    """With these, three products give gradients that need no scaling afterwards."""
    if Q_LAYER.hidden in inputs:
        return ()
    if is_small(device, inputs, settings):
        return (WHOLE,)
    budget = Budget(device, inputs, (), settings)
    fits = budget.fuses and 2 * math.prod(kept_shape(PACKED, inputs)) <= budget.workspace
    return (PACKED, BLOCK_PEAKS) if fits else ()


def blank(kept: Operand, inputs: Values) -> Tensor:
    hidden: Tensor = inputs[LAYER.hidden]
    if kept is ROW_COUNT:
        return hidden.new_empty((), dtype=torch.int64, device="cpu")
    dtype = torch.float16 if kept is PACKED else torch.float32
    return hidden.new_empty(kept_shape(kept, inputs), dtype=dtype)
