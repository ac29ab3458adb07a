"""For layers whose rows are all multiplied, whether they count or not."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from crossent.arrays import Arrays, leaders
from crossent.formulas.layers import (
    LAYER,
    PACKED,
    Q_LAYER,
    ROW_COUNT,
    USED_ONCE,
    WHOLE,
    as_logits,
    layers_in,
)
from crossent.formulas.operands import LOGITS, MASK, Array, Kind, Operand, Values, total
from crossent.formulas.picks import IDS, PICKED
from crossent.formulas.rows import COUNTED
from crossent.kernels import picks, portable
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.packing import in_vectors
from crossent.kernels.linear.rows import Rows
from crossent.kernels.stages import Kernel, Results, Run, complete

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
    found[WHOLE] = logits[LOGITS]
    return _with_gradients(arrays, wanted, inputs, factors, found)


class Planned:
    """A `Kernel`, for where cutting tiles and leaving out rows would take longer than it saves."""

    def __init__(
        self, device: Device, wanted: tuple[Operand, ...], factor_type: Any, *, fuses: bool
    ) -> None:
        self.device, self.factor_type, self.fuses = device, factor_type, fuses
        self.wanted = self.asked = tuple(result for result in wanted if result is not ROW_COUNT)
        if LAYER.weight.gradient in wanted or Q_LAYER.weight.gradient in wanted:
            self.asked += (COUNTED, total(COUNTED)) if device.is_at_hand else (COUNTED,)
        self.kernel: Kernel | None = None

    def __call__(self, inputs: Values, out: Array) -> Results:
        if self.fuses:
            return self._run_fused(inputs)
        with np.errstate(all="ignore"):
            found = run(self.device.arrays, self._run_kernel, self.asked, inputs, self.factor_type)
        return {result: found[result] for result in self.wanted}

    def _run_kernel(
        self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None
    ) -> Results:
        self.kernel = self.kernel or self.device.kernel_for(wanted, inputs, out)
        return self.kernel(inputs, out)

    def _run_fused(self, inputs: Values) -> Results:
        device, hidden = self.device, inputs[LAYER.hidden]
        rows = Rows(device, hidden.shape[:-1], None, math.prod(hidden.shape[:-1]))
        factors = {
            LAYER.hidden: in_vectors(device, rows.flat(hidden), self.factor_type),
            LAYER.weight: in_vectors(device, inputs[LAYER.weight], self.factor_type),
        }
        given = {o: rows.of(o, value) for o, value in inputs.items() if o is not ROW_COUNT}
        kept = [result for result in self.wanted if result.kind is Kind.KEPT]
        room = None
        if PACKED in inputs and USED_ONCE in inputs:
            given[PACKED] = inputs[PACKED][:, : len(factors[LAYER.weight])]
            room = given[PACKED].view(self.factor_type)
        kernel = partial(self._run_kernel, out=room)
        found = complete(kernel, (*_of_logits(self.asked), *kept), given | factors)
        found = _with_gradients(device.arrays, self.wanted, inputs, factors, found)
        return {
            r: rows.restore(found[r])
            if r.kind is Kind.PER_ROW or r is LAYER.hidden.gradient
            else found[r]
            for r in self.wanted
        }


def _with_gradients(
    arrays: Arrays, wanted: tuple[Operand, ...], inputs: Values, factors: Values, found: Results
) -> Results:
    """Those by the parts of each layer, from that by its logits."""
    for hidden, weight, bias, side in layers_in(inputs):
        if (gradient := found.get(side.logits.gradient)) is None:
            continue
        if PICKED.gradient in inputs:
            arrays.add_at(gradient, inputs[IDS], inputs[PICKED.gradient], in_place=True)
        if bias.gradient in wanted:
            sums = _flat(gradient).sum(0, dtype=arrays.working_type(gradient))
            found[bias.gradient] = _as_type(arrays, sums, inputs[bias].dtype)
        gradient = _as_type(arrays, gradient, factors[weight].dtype)
        if hidden.gradient in wanted:
            found[hidden.gradient] = arrays.product(gradient, factors[weight], inputs[hidden].dtype)
        if weight.gradient in wanted:
            states = _flat(_counted(arrays, found, factors[hidden]))
            found[weight.gradient] = arrays.product(_flat(gradient).T, states, inputs[weight].dtype)
    return found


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
