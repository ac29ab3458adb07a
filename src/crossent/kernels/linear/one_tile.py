"""The route of a layer whose logits are one tile: one product, one kernel, two more products."""

import math
from typing import Any

from crossent.formulas.layers import LAYER, Layer, as_logits
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    LOGITS,
    Q_LOGITS,
    Array,
    Kind,
    Values,
    total,
)
from crossent.formulas.picks import IDS, PICKED
from crossent.formulas.rows import COUNTED
from crossent.kernels import picks
from crossent.kernels.linear.device import as_factor, as_type
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.rows import (
    MIN_SHARE_TO_SKIP_GATHER,
    CountedRows,
    options_of,
    placeholder_logits,
)
from crossent.kernels.linear.saved import NOTHING, Saved
from crossent.kernels.stages import Kernel, Results


class OneTileRoute:
    """One pass, for every call that has its plan.

    It keeps the kernels that its first call finds.
    """

    def __init__(self, plan: LinearPlan) -> None:
        self.plan, self.device = plan, plan.device
        self.asked = as_logits(plan.wanted)
        """What the kernel must give. It has the logits' gradient in place of the layer's."""
        if any(layer.weight in plan.wrt for layer in plan.layers):  # See `add_gradients`.
            self.asked += (COUNTED, total(COUNTED)) if plan.device.is_host else (COUNTED,)
        self.differentiated = [
            layer for layer in plan.layers if layer.side.logits.gradient in self.asked
        ]
        by_class = [result for result in self.asked if result.kind in (Kind.FULL, Kind.PER_CLASS)]
        self.overwritten: Any = None
        """The operand of the logits that their gradient is written over, if any."""
        if plan.settings.may_overwrite and len(by_class) == len(self.differentiated) == 1:
            self.overwritten = self.differentiated[0].side.logits
        self.kernel: Kernel | None = None
        self.counter: Kernel | None = None

    def counted_rows(self, inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        """Run the pass on the rows that count, or on all of them if nearly all do."""
        shape = inputs[LAYER.hidden].shape[:-1]
        asked = (COUNTED, total(COUNTED))
        flags = placeholder_logits(self.plan, inputs) | options_of(inputs)
        if self.counter is None:
            lacking = tuple(result for result in asked if result not in flags)
            self.counter = self.device.kernel_for(lacking, flags, None)
        flags |= self.counter(flags, None)
        count = int(flags[total(COUNTED)])
        if not 0 < count < MIN_SHARE_TO_SKIP_GATHER * math.prod(shape):
            return self.all_rows(inputs, saved)
        rows = CountedRows(self.device, shape, flags[COUNTED], count)
        gathered = {operand: rows.of(operand, value) for operand, value in inputs.items()}
        # Gathered rows have other layouts, and so a kernel of their own.
        found, saved = OneTileRoute(self.plan).all_rows(gathered, saved)
        return {result: rows.restored(result, found[result]) for result in self.plan.wanted}, saved

    def all_rows(self, inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        """Run the pass on all rows. The kernel gives zeros for those that do not count."""
        plan = self.plan
        device = self.device
        rows = inputs[LAYER.hidden].shape[:-1]
        factors = Results()
        given = options_of(inputs)
        found = Results()
        # First come the logits, which were saved or else take a product.
        for layer, logits in zip(plan.layers, (saved.logits, saved.q_logits), strict=False):
            hidden, weight, bias, side = layer
            if not plan.is_given_logits or layer in self.differentiated:
                states, weights = inputs[hidden], inputs[weight]
                states = states if len(rows) == 1 else states.reshape(-1, states.shape[-1])
                if states.dtype != plan.factor_type:
                    states = as_type(device, states, plan.factor_type)
                if plan.casts_weights_once or plan.casts_weights_by_block:
                    weights = as_factor(device, weights, plan.factor_type)
                factors[hidden], factors[weight] = states, weights
            if not plan.is_given_logits:
                logits = device.linear(states, weights, inputs.get(bias))
                logits = logits if len(rows) == 1 else logits.reshape(*rows, logits.shape[-1])
            given[side.logits] = logits
        if IDS in inputs and not plan.is_given_logits:
            in_place = plan.settings.may_overwrite
            found, given[LOGITS] = picks.take(
                device.arrays, plan.wanted, given[LOGITS], inputs[IDS], in_place=in_place
            )
        # Then the kernel runs, and two more products turn its gradient into the layer's.
        found |= given | self.run_kernel(given, given.get(self.overwritten))
        for layer in self.differentiated:
            self.add_gradients(layer, inputs, factors, found)
        if (by_class := found.get(CLASS_WEIGHTS.gradient)) is not None:
            found[CLASS_WEIGHTS.gradient] = by_class.reshape(-1, by_class.shape[-1]).sum(0)
        if plan.saves_logits:
            return found, Saved(given[LOGITS], given.get(Q_LOGITS))
        return found, NOTHING

    def run_kernel(self, inputs: Values, out: Array) -> Results:
        if self.kernel is None:
            lacking = tuple(dict.fromkeys(one for one in self.asked if one not in inputs))
            self.kernel = self.device.kernel_for(lacking, inputs, out)
        return self.kernel(inputs, out)

    def add_gradients(self, layer: Layer, inputs: Values, factors: Values, found: Results) -> None:
        """Replace the gradient of a layer's logits, in `found`, with the gradients of its parts.

        `factors` has its hidden states and its weight, as matrices in the type of the products.
        """
        plan, device, (hidden, weight, bias, side) = self.plan, self.device, layer
        gradient = found.pop(side.logits.gradient)
        xp = device.arrays.xp
        types = dict.fromkeys(plan.wrt, plan.sum_type) if plan.settings.returns_float32_sums else {}
        if PICKED.gradient in inputs:
            upstream = as_type(device, inputs[PICKED.gradient], gradient.dtype)
            device.arrays.add_at(gradient, inputs[IDS], upstream, in_place=True)
        if gradient.ndim != 2:
            gradient = gradient.reshape(-1, gradient.shape[-1])
        if bias in plan.wrt:
            sums = device.column_sums(gradient)
            found[bias.gradient] = as_type(device, sums, types.get(bias, inputs[bias].dtype))
        if gradient.dtype != plan.factor_type:
            gradient = as_type(device, gradient, plan.factor_type)
        if hidden in plan.wrt:
            like = inputs[hidden]
            product = device.product(gradient, factors[weight], types.get(hidden, like.dtype))
            found[hidden.gradient] = product if like.ndim == 2 else product.reshape(like.shape)
        if weight in plan.wrt:
            states = factors[hidden]
            count = found.get(total(COUNTED))
            # A row that does not count may hold NaN, which its gradient of 0 would not cancel.
            if count is None or count.item() < states.shape[0]:
                states = xp.where(found[COUNTED].reshape(-1, 1), states, 0.0)
            dtype = types.get(weight, inputs[weight].dtype)
            found[weight.gradient] = device.product(gradient.T, states, dtype)
