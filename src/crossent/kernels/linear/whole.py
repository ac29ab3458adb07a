"""For layers whose rows are all multiplied, whether they count or not."""

from functools import cache

from crossent.arrays import Arrays, leaders
from crossent.formulas.layers import LAYER, as_logits, layers_in
from crossent.formulas.operands import MASK, Array, Kind, Operand, Values, total
from crossent.formulas.picks import IDS, PICKED
from crossent.formulas.rows import COUNTED
from crossent.kernels import picks, portable
from crossent.kernels.stages import Results, Run, complete

_of_logits = cache(as_logits)


def run(arrays: Arrays, run: Run, wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """With all the logits at once. The parts have one type."""
    layers, given, found = layers_in(inputs), _options(inputs), Results()
    logits = {
        side.logits: arrays.linear(inputs[hidden], inputs[weight], inputs.get(bias))
        for hidden, weight, bias, side in layers
    }
    if IDS in inputs:
        found, logits[LAYER.side.logits] = picks.take(
            arrays, wanted, logits[LAYER.side.logits], inputs[IDS]
        )
    found |= complete(run, _of_logits(wanted), {**logits, **given})
    for hidden, weight, bias, side in layers:
        if (gradient := found.get(side.logits.gradient)) is None:
            continue
        if PICKED.gradient in inputs:
            arrays.add_at(gradient, inputs[IDS], inputs[PICKED.gradient], in_place=True)
        if hidden.gradient in wanted:
            found[hidden.gradient] = gradient @ inputs[weight]
        if weight.gradient in wanted:
            found[weight.gradient] = _flat(gradient).T @ _flat(
                _counted(arrays, found, inputs[hidden])
            )
        if bias.gradient in wanted:
            found[bias.gradient] = _flat(gradient).sum(0)
    return found


def run_small(arrays: Arrays, kernels: Run, wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """Where cutting tiles and leaving out rows would take longer than the products."""
    found = run(arrays, kernels, (*wanted, COUNTED, total(COUNTED)), inputs)
    return {result: found[result] for result in wanted}


def _counted(arrays: Arrays, found: Values, hidden: Array) -> Array:
    """With zeros in the other rows, as 0 * NaN is NaN."""
    if total(COUNTED) not in found or found[total(COUNTED)].item() == len(_flat(hidden)):
        return hidden
    return arrays.xp.where(found[COUNTED][..., None], hidden, 0.0)


def _flat(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _options(inputs: Values) -> Results:
    return {o: value for o, value in inputs.items() if o.kind not in (Kind.LAYER, Kind.PICKS)}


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
