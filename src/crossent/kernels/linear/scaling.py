"""Keeps a tile's gradient within float16's range, which is narrow.

A mean over 8,192 tokens makes a probability of 1e-4 a gradient of 1e-8, which float16 rounds to 0,
and a loss scale may push others past 65,504. So the upstream gradients are multiplied by a factor
that brings the largest possible entry near the top of the range. The float32 sums of the matrix
products are divided by it.
"""

from crossent.formulas.layers import GRADIENT_BOUND
from crossent.formulas.operands import CLASS_WEIGHTS, SMOOTHING, Array, Gradient, Values
from crossent.formulas.picks import PICKED
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.rows import CountedRows
from crossent.kernels.stages import Results

_TARGET_MAX = 2.0**15


def fit_to_float16(
    plan: LinearPlan, inputs: Values, parts: Values, rows: CountedRows
) -> tuple[Results, Array]:
    """The inputs with their upstream gradients scaled, and the factor, as a device array."""
    xp = plan.device.arrays.xp
    bounds = plan.device.run((GRADIENT_BOUND,), inputs)[GRADIENT_BOUND]
    largest = xp.max(bounds)
    if CLASS_WEIGHTS in inputs and SMOOTHING in inputs:
        largest = largest * xp.clip(xp.max(xp.abs(inputs[CLASS_WEIGHTS])), min=1.0)
    if PICKED.gradient in inputs:
        largest = largest + xp.max(xp.sum(xp.abs(inputs[PICKED.gradient]), axis=-1))
    if plan.device.rounds_products:
        largest = largest * _product_growth(plan, parts, rows, bounds)
    float16_scale = xp.astype(
        _TARGET_MAX / xp.where(largest > 1e-30, largest, _TARGET_MAX), bounds.dtype
    )
    scaled: Results = {
        o: value * float16_scale for o, value in inputs.items() if isinstance(o, Gradient)
    }
    return {**inputs, **scaled}, float16_scale


def _product_growth(plan: LinearPlan, parts: Values, rows: CountedRows, bounds: Array) -> Array:
    """How much larger than the gradient its products can be, which must fit float16 too.

    The sizes of a row's entries add up to about twice their bound. A column's may all reach it.
    """
    xp = plan.device.arrays.xp
    found = [plan.device.arrays.xp.ones_like(bounds.reshape(-1)[0])]
    for layer in plan.layers:
        weight = parts[layer.weight]
        if layer.hidden in plan.wrt and weight.shape[1]:
            found.append(2.0 * xp.astype(xp.maximum(weight.max(), -weight.min()), bounds.dtype))
        if layer.weight in plan.wrt and weight.shape[1]:
            sizes = xp.abs(rows.kept(parts[layer.hidden].reshape(*rows.shape, -1)))
            found.append(xp.max(xp.sum(xp.nan_to_num(sizes, 0.0, 0.0), axis=0, dtype=bounds.dtype)))
    return xp.max(xp.stack(found))
