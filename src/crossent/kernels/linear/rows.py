"""The rows that count. The others are dropped, and cost no matrix product."""

import math
from typing import Any

from crossent.arrays import Arrays, is_number, primary_inputs
from crossent.formulas.layers import LAYER, Q_LAYER, layers_in
from crossent.formulas.operands import MASK, Array, Kind, Operand, Values
from crossent.formulas.rows import COUNTED
from crossent.kernels import portable
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.stages import Results

MIN_SHARE_TO_SKIP_GATHER = 15 / 16
"""If at least this share of one tile's rows count, gathering them costs more than it saves."""
_NO_OPTIONS = Kind.LAYER, Kind.PICKS
_STATES = LAYER.hidden, Q_LAYER.hidden, LAYER.hidden.gradient, Q_LAYER.hidden.gradient


def has_rows(operand: Operand) -> bool:
    """Whether an operand of a layer has an entry for each row."""
    return operand.kind in (Kind.PER_ROW, Kind.PICKS) or operand in _STATES


class CountedRows:
    """Gathers the rows that count, and scatters their results back.

    `shape` is that of the row axes, and `counted` flags `count` of those rows. Slices of rows, here
    and in the tiled route, index the gathered rows.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], counted: Array, count: int) -> None:
        self.device = device
        self.shape = shape
        self.total = math.prod(shape)
        self.count = count
        is_all = count == self.total
        self._positions = None if is_all else device.positions(counted.reshape(-1), count)

    def flat(self, array: Array) -> Array:
        """The array with its row axes joined into one."""
        axes = len(self.shape)
        return array if axes == 1 else array.reshape(self.total, *array.shape[axes:])

    def index(self, rows: slice) -> Any:
        """Where some counted rows are in a flat array."""
        return rows if self._positions is None else self._positions[rows]

    def kept(self, array: Array) -> Array:
        """The counted rows of an array."""
        return self.flat(array) if self._positions is None else self.flat(array)[self._positions]

    def of(self, operand: Operand, value: Any) -> Any:
        """The counted rows of any input. One that has no rows is returned as it is."""
        if is_number(value) or not has_rows(operand):
            return value
        if operand.kind is Kind.PER_ROW and value.shape != self.shape:
            value = self.device.arrays.xp.broadcast_to(value, self.shape)
        return self.kept(value)

    def restore(self, kept: Array) -> Array:
        """Undo `kept`, with zeros in the rows that do not count."""
        spread = kept
        if self._positions is not None:
            spread = self.device.zeros((self.total, *kept.shape[1:]), kept.dtype)
            spread[self._positions] = kept
        return spread if len(self.shape) == 1 else spread.reshape((*self.shape, *kept.shape[1:]))

    def restored(self, result: Operand, value: Array) -> Array:
        """`restore` for any result. One that has no rows is returned as it is."""
        return self.restore(value) if has_rows(result) else value


def options_of(inputs: Values) -> Results:
    """The inputs that kernels on logits take as they are."""
    return {o: value for o, value in inputs.items() if o.kind not in _NO_OPTIONS}


def placeholder_logits(plan: LinearPlan, inputs: Values) -> Results:
    """Logits that take no memory, for a kernel that needs only their shape, as to check labels."""
    shape = (*inputs[LAYER.hidden].shape[:-1], plan.settings.shard.all_classes)
    return {
        layer.side.logits: plan.device.placeholder(shape, plan.sum_type) for layer in plan.layers
    }


def with_placeholder_logits(arrays: Arrays, inputs: Values) -> Results:
    """The options, with traceable logits whose values mean nothing in place of each layer."""
    xp, hidden = arrays.xp, inputs[LAYER.hidden]
    zero = xp.astype(arrays.number(0.0, hidden), arrays.working_type(*primary_inputs(inputs)))
    logits = xp.broadcast_to(zero, (*hidden.shape[:-1], inputs[LAYER.weight].shape[0]))
    return {layer.side.logits: logits for layer in layers_in(inputs)} | options_of(inputs)


def mask_non_finite_rows(arrays: Arrays, inputs: Values) -> Results:
    """Mask and zero each row that does not count and is not finite, as 0 * NaN would be NaN.

    It is for the paths that cannot drop rows, because they are traced with fixed shapes.
    """
    xp = arrays.xp
    found = dict(inputs)
    counted = portable.run(arrays, (COUNTED,), with_placeholder_logits(arrays, inputs))[COUNTED]
    for layer in layers_in(inputs):
        kept = counted | xp.all(xp.isfinite(inputs[layer.hidden]), axis=-1)
        found[layer.hidden] = xp.where(kept[..., None], inputs[layer.hidden], 0.0)
        found[MASK] = found[MASK] & kept if MASK in found else kept
    return found
