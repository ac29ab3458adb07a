"""Takes chosen classes out of some logits, in the framework's own operations."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from crossent.arrays import Arrays
from crossent.formulas.operands import Array, Operand, Values
from crossent.formulas.picks import PICKED, TOP_IDS
from crossent.kernels.stages import Results

_TABLE_ENTRIES = 1 << 22
_MAX_COMPARED = 32
"""Up to this many ids a row are compared each with each.

That takes no more memory than sorting, which is slow on a GPU.
"""


class Ids(NamedTuple):
    """The ids of `log_probs_at`, made safe to index with.

    The last two fields are None where all the ids are known to be classes.
    """

    classes: Array
    """The ids, all in range: padding has become a repeat of its row's `label`."""
    one_copy: Array
    """True for one of the copies of each id."""
    padding: Array | None = None
    label: Array | None = None
    """An id for the kernel's range check: a row's highest, or too high if any is out of range."""


def read_ids(arrays: Arrays, ids: Array, classes: Any) -> Ids:
    """Find the padding and the repeats among some ids."""
    xp = arrays.xp
    extremes = arrays.extremes(ids)
    if extremes and extremes[0] >= 0 and extremes[1] < classes:
        return Ids(ids, _one_copy_by_table(arrays, ids, classes))
    padding = ids == -1
    label = xp.max(xp.where(ids < -1, classes, ids), axis=-1, keepdims=True)
    ids = xp.where(padding, label, ids) % classes
    if extremes:
        return Ids(ids, _one_copy_by_table(arrays, ids, classes), padding, label[..., 0])
    # On an accelerator, the copy whose write to a table lasts would differ from run to run.
    count = arrays.static_shape(ids)[-1]
    is_short = isinstance(count, int) and count <= _MAX_COMPARED
    one_copy = (_one_copy_by_comparing if is_short else _one_copy_by_sorting)(arrays, ids)
    return Ids(ids, one_copy, padding, label[..., 0])


def _one_copy_by_table(arrays: Arrays, ids: Array, classes: int) -> Array:
    """Each copy writes its place to the same entry of a table, and one reads its own back."""
    xp = arrays.xp
    *rows, count = ids.shape
    step = max(_TABLE_ENTRIES // classes, 1)
    if math.prod(rows) > step:
        flat = ids.reshape(-1, count)
        pieces = (flat[start : start + step] for start in range(0, len(flat), step))
        return xp.concat([_one_copy_by_table(arrays, p, classes) for p in pieces]).reshape(
            ids.shape
        )
    places = xp.arange(count, dtype=xp.uint8 if count <= 256 else xp.int32, device="cpu")
    table = xp.empty((*rows, classes), dtype=places.dtype, device="cpu")
    arrays.put_at(table, ids, places)
    return arrays.pick(table, ids) == places


def _one_copy_by_comparing(arrays: Arrays, ids: Array) -> Array:
    places = arrays.class_indices(ids)[(None,) * (len(ids.shape) - 1)]
    differ = ids[..., None] != ids[..., None, :]
    return arrays.xp.all(differ | (places[..., None] <= places[..., None, :]), axis=-1)


def _one_copy_by_sorting(arrays: Arrays, ids: Array) -> Array:
    xp = arrays.xp
    order = arrays.xp.argsort(ids, axis=-1)
    ordered = arrays.pick(ids, order)
    before = xp.concat([~ordered[..., :1], ordered[..., :-1]], axis=-1)
    return arrays.pick(ordered > before, xp.argsort(order, axis=-1))


def within_tile(arrays: Arrays, logits: Array, ids: Array) -> tuple[Array, Array]:
    """Whether each id is one of the logits' classes; and the ids, with any class for those not."""
    index = ids % logits.shape[-1]
    return index == ids, index


def split(
    arrays: Arrays, logits: Array, ids: Array, *, in_place: bool = False
) -> tuple[Array, Array]:
    """The logits at some of their classes, and the logits with those masked."""
    picked = arrays.pick(logits, ids)
    # Adding passes a gradient on without a copy, and leaves NaN where a row has NaN or +inf.
    return picked, arrays.add_at(
        logits, ids, arrays.xp.full_like(picked, -math.inf), in_place=in_place
    )


def largest(arrays: Arrays, logits: Array, count: int) -> Results:
    """The `count` largest logits of each row, and their ids."""
    index = arrays.largest(logits, min(count, logits.shape[-1]))
    return {PICKED: arrays.pick(logits, index), TOP_IDS: index}


def take(
    arrays: Arrays,
    wanted: Collection[Operand],
    logits: Array,
    ids: Array,
    *,
    in_place: bool = False,
) -> tuple[Results, Array]:
    """The picks of whole rows, and the logits that are left."""
    if TOP_IDS in wanted:
        found = largest(arrays, logits, ids.shape[-1])
    else:
        picked, logits = split(arrays, logits, ids, in_place=in_place)
        found = {PICKED: picked}
    if logits.dtype.itemsize == 2:
        found[PICKED] = arrays.xp.astype(found[PICKED], arrays.xp.float32)
    return found, logits


def merge(arrays: Arrays, early: Values, late: Values, count: int) -> Results:
    """The picks of two parts of each row together."""
    xp = arrays.xp
    if TOP_IDS not in late:
        return {PICKED: xp.maximum(early[PICKED], late[PICKED])}
    both = {name: xp.concat([early[name], late[name]], axis=-1) for name in late}
    index = arrays.largest(both[PICKED], min(count, both[PICKED].shape[-1]))
    return {name: arrays.pick(values, index) for name, values in both.items()}
