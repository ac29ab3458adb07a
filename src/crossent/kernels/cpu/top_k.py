"""Finds the largest values of each row, by keeping a sorted list of the largest so far.

Few of a row's values ever enter that list. So a whole vector of them is compared with its last
entry, and only those above it are inserted.
"""

import ctypes
import math
from functools import cache

import numpy as np

from crossent.formulas.operands import Array
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu import threads, vectors
from crossent.kernels.cpu.library import load_integer_function, processor
from crossent.kernels.cpu.memory import Memory
from crossent.kernels.cpu.storage import Storage
from crossent.kernels.cpu.structures import StructFields, structure
from crossent.kernels.cpu.vectors import INT64, DType, State, Value, for_range, load, store, where
from crossent.kernels.sizes import ceil_div

MAX_COUNT = 256
"""An insertion moves the whole list, so beyond this a framework's own selection is faster."""
_SCANNED_LANES = 32
_ELEMENTS_PER_CHUNK = 8192
_ELEMENTS_PER_ENTRY = 64
"""The insertions that fill one entry of the list take about as long as this many logits do."""

# `logits` and `ids` are addresses. `claimed` counts the rows that threads have taken.
_FIELDS = "rows", "chunk_rows", "classes", "count", "logits", "row_stride", "ids"
_Job = structure(**dict.fromkeys(("claimed", *_FIELDS), ctypes.c_int64))


def largest(memory: Memory, array: Array, count: int) -> Array | None:
    """`Arrays.largest` of some floats, where NaN ranks as +inf; or None if they do not suit."""
    *rows, classes = array.shape
    matrix = array.reshape(math.prod(rows), classes)
    strides = memory.byte_strides(matrix)
    if count > MAX_COUNT or classes >= 2**31 or strides is None or strides[1] != matrix.itemsize:
        return None
    ids = memory.empty((*rows, count), memory.xp.int64)
    row_work = classes + count * _ELEMENTS_PER_ENTRY
    job = _Job(
        rows=matrix.shape[0],
        chunk_rows=ceil_div(_ELEMENTS_PER_CHUNK, row_work),
        classes=classes,
        count=count,
        logits=memory.address(matrix),
        row_stride=strides[0],
        ids=memory.address(ids),
    )
    team = threads.team_for(job.rows * row_work)
    threads.run(_function(memory.stored(matrix.dtype)[0]), ctypes.addressof(job), team)
    return ids


@cache
def _function(stored: str) -> int:
    return load_integer_function(_select_in_rows, 1, stored)


def _select_in_rows(stored: str, address: Value) -> None:
    """Record a thread's loop, which claims rows of a `_Job` until none is left."""
    fields = StructFields(_Job, address)
    job = {name: load(getattr(fields, name), INT64) for name in _FIELDS}
    top = _SortedList(job["count"], np.dtype("float64" if stored == "float64" else "float32"))

    def select(row: Value) -> None:
        top.clear()
        _insert_row(top, stored, job["logits"] + row * job["row_stride"], job["classes"])
        top.write_ids(job["ids"] + row * job["count"] * INT64.itemsize)

    def claim(state: State) -> tuple[State, Value]:
        start = vectors.atomic("add", fields.claimed, job["chunk_rows"])
        stop = xp.minimum(start + job["chunk_rows"], job["rows"])
        for_range(start, stop, 1, select)
        return state, stop < job["rows"]

    vectors.do_while(address.builder, {}, claim)


def _insert_row(top: "_SortedList", stored: str, row: Value, classes: Value) -> None:
    """Record the scan of the row at an address."""
    one, many = Storage(processor(), stored, 1), Storage(processor(), stored, _SCANNED_LANES)

    def insert(index: Value) -> None:
        value = one.read(row + index * one.itemsize)
        top.insert(where(value == value, value, math.inf), index)

    def scan(start: Value) -> None:
        values = many.read(row + start * many.itemsize)
        vectors.for_true_lanes(_displaces(values, top.last()), lambda lane: insert(start + lane))

    whole = classes // _SCANNED_LANES * _SCANNED_LANES
    for_range(classes.constant(0), whole, _SCANNED_LANES, scan)
    for_range(whole, classes, 1, insert)


def _displaces(value: Value, entry: Value) -> Value:
    """Whether a value belongs before an entry of the list. Unlike `>`, it is true beside NaN."""
    return ~(value <= entry)


class _SortedList:
    """Records a list of values and their ids on the stack, largest first.

    An empty place holds NaN, so that even -inf takes it.
    """

    def __init__(self, count: Value, dtype: DType) -> None:
        # Ids are as wide as values, so that one mask selects both.
        self.dtype, self.id_type = dtype, np.dtype(f"i{dtype.itemsize}")
        self.count, self.lanes = count, processor().vector_bytes // dtype.itemsize
        self.values = vectors.stack_space(count.builder, MAX_COUNT * dtype.itemsize)
        self.ids = vectors.stack_space(count.builder, MAX_COUNT * dtype.itemsize)

    def clear(self) -> None:
        empty = self.count.constant([math.nan] * self.lanes, self.dtype)

        def clear_vector(place: Value) -> None:
            store(self.values + place * self.dtype.itemsize, empty)

        for_range(self.count.constant(0), self.count, self.lanes, clear_vector)

    def last(self) -> Value:
        return load(self.values + (self.count - 1) * self.dtype.itemsize, self.dtype)

    def insert(self, value: Value, id: Value) -> None:
        """Move each smaller entry down one place, and put the value in the gap that this opens.

        It visits the whole list, as a mispredicted branch would take longer.
        """
        lanes = self.lanes
        one_place_down = range(lanes - 1, 2 * lanes - 1)

        def update_vector(place: Value, previous: State) -> State:
            offset = place * self.dtype.itemsize
            values = load(self.values + offset, self.dtype, lanes)
            ids = load(self.ids + offset, self.id_type, lanes)
            values_above = previous["values"].shuffle(one_place_down, values)
            ids_above = previous["ids"].shuffle(one_place_down, ids)
            moves, above_moves = _displaces(value, values), _displaces(value, values_above)
            new_values = where(above_moves, values_above, value)
            new_ids = where(above_moves, ids_above, id.astype(self.id_type))
            store(self.values + offset, where(moves, new_values, values))
            store(self.ids + offset, where(moves, new_ids, ids))
            return {"values": values, "ids": ids}

        before_the_list = {
            "values": value.constant([math.inf] * lanes),
            "ids": id.constant([0] * lanes, self.id_type),
        }
        vectors.loop(id.constant(0), self.count, lanes, before_the_list, update_vector)

    def write_ids(self, out: Value) -> None:
        def write(place: Value) -> None:
            id = load(self.ids + place * self.id_type.itemsize, self.id_type)
            store(out + place * INT64.itemsize, id.astype(INT64))

        for_range(self.count.constant(0), self.count, 1, write)
