"""Layers whose kernels make the logits themselves, and keep them in 16 bits or not at all."""

import math
from typing import Any

from crossent.arrays import is_number
from crossent.formulas.layers import BLOCK, LAYER, PACKED, Q_LAYER, WHOLE
from crossent.formulas.operands import Array, Operand, Values
from crossent.formulas.picks import IDS
from crossent.formulas.sides import P
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.tiling import LinearSettings, allows_accumulator

# A cap would make a far class matter, and an array of temperatures has no known range.
_UNFUSED = frozenset((Q_LAYER.hidden, IDS, P.squeeze, P.row_scale))
_VECTOR = 8
_SCALES = 2.0**-8, 2.0**8
"""Between these, float16 has the range for every distance whose exponential is not 0 or 1."""


def can_fuse(device: Device, inputs: Values, settings: LinearSettings, factor_type: Any) -> bool:
    weight, scale = inputs[LAYER.weight], inputs.get(P.scale, 1.0)
    return (
        device.fuses
        and factor_type == device.arrays.xp.bfloat16
        and weight.is_contiguous()
        and weight.shape[1] % _VECTOR == 0 < weight.shape[1]
        and (weight.dtype == factor_type or allows_accumulator(settings, weight.shape[1]))
        and not settings.shard.group
        and _UNFUSED.isdisjoint(inputs)
        and is_number(scale)
        and _SCALES[0] <= scale <= _SCALES[1]
    )


def in_vectors(device: Device, factor: Array, dtype: Any) -> Array:
    """As the copy engine needs it: itself, or a copy."""
    is_dense = factor.dtype == dtype and factor.stride() == (factor.shape[1], 1)
    if is_dense and not factor.data_ptr() % (2 * _VECTOR):
        return factor
    return device.convert(factor, device.empty(factor.shape, dtype))


def kept_shape(kept: Operand, inputs: Values) -> tuple[int, ...]:
    """It follows from the shapes alone, so rows that do not count leave room unused."""
    rows, classes = inputs[LAYER.hidden].shape[:-1], inputs[LAYER.weight].shape[0]
    if kept is WHOLE:
        return *rows, classes
    blocks = -(-classes // BLOCK)
    return math.prod(rows), blocks * BLOCK if kept is PACKED else blocks
