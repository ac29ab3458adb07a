"""For frameworks that multiply all rows of a layer, whether they count or not."""

from crossent.arrays import Arrays, leaders
from crossent.formulas.layers import LAYER, layers_in
from crossent.formulas.operands import MASK, Kind, Values
from crossent.formulas.rows import COUNTED
from crossent.kernels import portable
from crossent.kernels.stages import Results


def with_stand_ins(arrays: Arrays, inputs: Values) -> Results:
    """The inputs, with logits whose values mean nothing in place of each layer."""
    xp, hidden = arrays.xp, inputs[LAYER.hidden]
    zero = xp.astype(arrays.number(0.0, hidden), arrays.working_type(*leaders(inputs)))
    logits = xp.broadcast_to(zero, (*hidden.shape[:-1], inputs[LAYER.weight].shape[0]))
    others = {operand: value for operand, value in inputs.items() if operand.kind is not Kind.LAYER}
    return {layer.side.logits: logits for layer in layers_in(inputs)} | others


def without_stray_rows(arrays: Arrays, inputs: Values) -> Results:
    """Masks and clears each row that does not count and is not finite, as 0 * NaN is NaN."""
    xp, found = arrays.xp, dict(inputs)
    counted = portable.run(arrays, (COUNTED,), with_stand_ins(arrays, inputs))[COUNTED]
    for layer in layers_in(inputs):
        kept = counted | xp.all(xp.isfinite(inputs[layer.hidden]), axis=-1)
        found[layer.hidden] = xp.where(kept[..., None], inputs[layer.hidden], 0.0)
        found[MASK] = found[MASK] & kept if MASK in found else kept
    return found
