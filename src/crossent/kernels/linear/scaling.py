"""Keeps a tile's gradient within float16's range, which is narrow.

A mean over 8,192 tokens makes a probability of 1e-4 a gradient of 1e-8, which float16 rounds to 0,
and a loss scale may push others past 65,504. So the upstream gradients are multiplied by a factor
that brings the largest possible entry near the top of the range. The float32 sums of the matrix
products are divided by it.
"""

from crossent.formulas.layers import STEEPEST
from crossent.formulas.operands import CLASS_WEIGHTS, SMOOTHING, Array, Gradient, Values
from crossent.formulas.picks import PICKED
from crossent.kernels.linear.device import Device
from crossent.kernels.stages import Results

_TOP = 2.0**15


def fit_to_float16(device: Device, inputs: Values) -> tuple[Results, Array]:
    """The inputs with their upstream gradients scaled, and the factor. Nothing waits for it."""
    xp, bounds = device.arrays.xp, device.run((STEEPEST,), inputs)[STEEPEST]
    if 0 in bounds.shape:
        return dict(inputs), None
    largest = xp.max(bounds)
    if CLASS_WEIGHTS in inputs and SMOOTHING in inputs:
        largest = largest * xp.clip(xp.max(xp.abs(inputs[CLASS_WEIGHTS])), min=1.0)
    if PICKED.gradient in inputs:
        largest = largest + xp.max(xp.sum(xp.abs(inputs[PICKED.gradient]), axis=-1))
    factor = xp.astype(_TOP / xp.where(largest > 1e-30, largest, _TOP), bounds.dtype)
    scaled: Results = {o: value * factor for o, value in inputs.items() if isinstance(o, Gradient)}
    return {**inputs, **scaled}, factor
