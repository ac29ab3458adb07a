"""For layers whose rows are all multiplied, whether they count or not."""

from functools import cache
from typing import Any

from crossent.arrays import Arrays, leaders
from crossent.formulas.layers import LAYER, Q_LAYER, WHOLE, as_logits, layers_in
from crossent.formulas.operands import MASK, Array, Kind, Operand, Values, total
from crossent.formulas.picks import IDS
from crossent.formulas.rows import COUNTED
from crossent.kernels import picks, portable
from crossent.kernels.linear.device import Device
from crossent.kernels.stages import Results, Run, complete

_of_logits = cache(as_logits)
_NO_OPTIONS = Kind.LAYER, Kind.PICKS, Kind.KEPT


def run(
    arrays: Arrays, run: Run, wanted: tuple[Operand, ...], inputs: Values, factor_type: Any
) -> Results:
    """With all the logits at once."""
    layers, given, found = layers_in(inputs), _options(inputs), Results()
    factors = {o: _as_type(arrays, v, factor_type) for o, v in inputs.items() if o.leads}
    logits = {
        side.logits: inputs[WHOLE]
        if WHOLE in inputs
        else arrays.linear(factors[hidden], factors[weight], inputs.get(bias))
        for hidden, weight, bias, side in layers
    }
    if IDS in inputs:
        found, logits[LAYER.side.logits] = picks.take(
            arrays, wanted, logits[LAYER.side.logits], inputs[IDS]
        )
    found |= complete(run, _of_logits(wanted), {**logits, **given})
    found[WHOLE] = logits[LAYER.side.logits]
    for hidden, weight, bias, side in layers:
        if (gradient := found.get(side.logits.gradient)) is None:
            continue
        if bias.gradient in wanted:
            found[bias.gradient] = _as_type(arrays, _flat(gradient).sum(0), inputs[bias].dtype)
        gradient = _as_type(arrays, gradient, factor_type)
        if hidden.gradient in wanted:
            found[hidden.gradient] = arrays.product(gradient, factors[weight], inputs[hidden].dtype)
        if weight.gradient in wanted:
            states = _flat(_counted(arrays, found, factors[hidden]))
            found[weight.gradient] = arrays.product(_flat(gradient).T, states, inputs[weight].dtype)
    return found


def run_small(
    device: Device, kernels: Run, wanted: tuple[Operand, ...], inputs: Values, factor_type: Any
) -> Results:
    """Where cutting tiles and leaving out rows would take longer than the products."""
    facts: tuple[Operand, ...] = ()
    if LAYER.weight.gradient in wanted or Q_LAYER.weight.gradient in wanted:
        facts = (COUNTED, total(COUNTED)) if device.is_at_hand else (COUNTED,)
    found = run(device.arrays, kernels, (*wanted, *facts), inputs, factor_type)
    return {result: found[result] for result in wanted}


def _counted(arrays: Arrays, found: Values, hidden: Array) -> Array:
    """With zeros in the other rows, as 0 * NaN is NaN."""
    count = found.get(total(COUNTED))
    if COUNTED not in found or (count is not None and count.item() == len(_flat(hidden))):
        return hidden
    return arrays.xp.where(found[COUNTED][..., None], hidden, 0.0)


def _as_type(arrays: Arrays, array: Array, dtype: Any) -> Array:
    return array if array.dtype == dtype else arrays.xp.astype(array, dtype)


def _flat(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _options(inputs: Values) -> Results:
    return {o: value for o, value in inputs.items() if o.kind not in _NO_OPTIONS}


def with_stand_ins(arrays: Arrays, inputs: Values) -> Results:
    """The inputs, with logits whose values mean nothing in place of each layer."""
    xp, hidden = arrays.xp, inputs[LAYER.hidden]
    zero = xp.astype(arrays.number(0.0, hidden), arrays.working_type(*leaders(inputs)))
    logits = xp.broadcast_to(zero, (*hidden.shape[:-1], inputs[LAYER.weight].shape[0]))
    return {layer.side.logits: logits for layer in layers_in(inputs)} | _options(inputs)


def without_stray_rows(arrays: Arrays, inputs: Values) -> Results:
    """Masks and clears each row that does not count and is not finite, as 0 * NaN is NaN."""
    xp, found = arrays.xp, dict(inputs)
    counted = portable.run(arrays, (COUNTED,), with_stand_ins(arrays, inputs))[COUNTED]
    for layer in layers_in(inputs):
        kept = counted | xp.all(xp.isfinite(inputs[layer.hidden]), axis=-1)
        found[layer.hidden] = xp.where(kept[..., None], inputs[layer.hidden], 0.0)
        found[MASK] = found[MASK] & kept if MASK in found else kept
    return found
