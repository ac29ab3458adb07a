"""Takes chosen classes out of some logits, in the framework's own operations."""

import math

from crossent.arrays import Arrays
from crossent.formulas.operands import Array, Operand, Values
from crossent.formulas.picks import PICKED, TOP_IDS
from crossent.kernels.stages import Results


def among(arrays: Arrays, logits: Array, ids: Array) -> tuple[Array, Array]:
    """Whether each id is one of the logits' classes; and the ids, with 0 for those that are not."""
    inside = (ids >= 0) & (ids < arrays.shape(logits)[-1])
    return inside, arrays.xp.where(inside, ids, 0)


def picked(arrays: Arrays, logits: Array, ids: Array) -> Array:
    inside, index = among(arrays, logits, ids)
    return arrays.xp.where(inside, arrays.pick(logits, index), -math.inf)


def added(arrays: Arrays, logits: Array, ids: Array, values: Array, *, in_place: bool) -> Array:
    xp, (inside, index) = arrays.xp, among(arrays, logits, ids)
    values = xp.astype(xp.where(inside, values, 0.0), logits.dtype)
    return arrays.add_at(logits, index, values, in_place=in_place)


def masked(arrays: Arrays, logits: Array, ids: Array, *, in_place: bool = False) -> Array:
    nothing = arrays.xp.astype(ids, arrays.xp.float32) * 0.0 - math.inf
    return added(arrays, logits, ids, nothing, in_place=in_place)


def take(
    arrays: Arrays,
    wanted: tuple[Operand, ...],
    logits: Array,
    ids: Array,
    *,
    first: int = 0,
    in_place: bool = False,
) -> tuple[Results, Array]:
    """The picks of some logits that start at class `first`, and the logits that are left."""
    if TOP_IDS in wanted:
        index = arrays.largest(logits, min(ids.shape[-1], logits.shape[-1]))
        return {PICKED: arrays.pick(logits, index), TOP_IDS: index + first}, logits
    found = picked(arrays, logits, ids - first)
    return {PICKED: found}, masked(arrays, logits, ids - first, in_place=in_place)


def merge(arrays: Arrays, early: Values, late: Values, count: int) -> Results:
    """The picks of two parts of each row together."""
    xp = arrays.xp
    if TOP_IDS not in late:
        return {PICKED: xp.maximum(early[PICKED], late[PICKED])}
    both = {name: xp.concat([early[name], late[name]], axis=-1) for name in late}
    index = arrays.largest(both[PICKED], min(count, both[PICKED].shape[-1]))
    return {name: arrays.pick(values, index) for name, values in both.items()}
