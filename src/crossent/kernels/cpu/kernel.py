"""A kernel's outer loops: threads claim runs of tiles, and the program runs on each tile."""

from collections.abc import Callable

import numpy as np

from crossent.core.program import evaluate
from crossent.core.tile import Point
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.layouts import LAYOUTS
from crossent.kernels.cpu.storage import Processor, Storage
from crossent.kernels.cpu.tile import Frame, Matrix
from crossent.kernels.cpu.variant import FULL_ARRAYS, NUMBER, Variant
from crossent.kernels.cpu.vectors import (
    INT32,
    INT64,
    State,
    Value,
    branch,
    each,
    fetch_and_add,
    prefetch,
    repeat_while,
    stack_space,
    store,
)


def record_kernel(variant: Variant, processor: Processor, arguments: State) -> None:
    """One thread's work. Full arrays are [slab, row, class], and the others are contiguous.

    `arguments` holds each input or its address under its name, `<name>.stride<axis>` for the full
    arrays, `result.<measure>`, the three sizes, `threads`, and `counter`: the address of the
    number of tiles claimed so far, or 0 for a thread that works alone.
    """
    lanes = processor.vector_bytes // np.dtype(variant.dtype).itemsize
    if variant.classes:
        arguments = arguments | {"classes": arguments["rows"].constant(variant.classes)}
    height = lanes if LAYOUTS[variant.layout].rows_in_lanes else 1
    tiles_a_slab = (arguments["rows"] + (height - 1)) // height
    tiles = arguments["slabs"] * tiles_a_slab
    # Short runs even out threads of unequal speed; rows do not depend on who computes them.
    run = xp.maximum(tiles // (arguments["threads"] * 16), 1)

    own_counter = stack_space(tiles.builder, 8)
    store(own_counter, tiles.constant(0))
    counter = xp.where(arguments["counter"] == 0, own_counter, arguments["counter"])

    def one_tile(tile: Value) -> None:
        slab = tile // tiles_a_slab
        row = (tile - slab * tiles_a_slab) * height
        _record_tile(variant, Storage(processor, variant.dtype, lanes), arguments, slab, row)

    def claim() -> Value:
        first = fetch_and_add(counter, run)
        each(first, xp.minimum(first + run, tiles), 1, one_tile)
        return first + run < tiles

    repeat_while(tiles.builder, claim)


def _record_tile(
    variant: Variant, plain: Storage, arguments: State, slab: Value, row: Value
) -> None:
    tile_type, dtype = LAYOUTS[variant.layout], np.dtype(variant.dtype)
    index_type = INT64 if variant.long_rows else INT32
    rows_left, classes = arguments["rows"] - row, arguments["classes"]
    row_lanes, row_count = (plain.lanes, rows_left) if tile_type.rows_in_lanes else (1, None)

    def per_row(name: str, stored: str) -> tuple[Storage, Value]:
        storage = plain._replace(stored=stored, lanes=row_lanes)
        address = arguments[name] + (slab * arguments["rows"] + row) * storage.itemsize
        if tile_type.rows_in_lanes:  # The processor does not see these coming by itself.
            prefetch(address + 2048, row_lanes * storage.itemsize)
        return storage, address

    given, matrices = {}, {}
    for name, stored in variant.inputs:
        if stored == NUMBER:
            given[name] = arguments[name]
        elif name in FULL_ARRAYS:
            strides = [arguments[f"{name}.stride{axis}"] for axis in range(3)]
            address = arguments[name] + slab * strides[0] + row * strides[1]
            matrices[name] = Matrix(plain._replace(stored=stored), address, *strides[1:])
        elif name == "class_weights":
            zero = row.constant(0)
            matrices[name] = Matrix(plain._replace(stored=stored), arguments[name], zero, zero)
        else:
            storage, address = per_row(name, stored)
            value = storage.read(address, row_count)
            if name == "labels":  # Out of range becomes -1 before any bits are dropped.
                value = xp.where((value >= 0) & (value < classes), value, -1).astype(index_type)
            given[name] = value if name in ("labels", "counted") else value.astype(dtype)

    names = [name for name, _ in variant.inputs]
    frame = Frame(names, given, matrices, rows_left, classes, dtype, index_type, plain.lanes)
    tile = tile_type(frame)

    def finish(results: State, formula: Callable[[Point], Value] | None) -> State:
        for measure, value in results.items():
            storage, address = per_row(f"result.{measure}", variant.result_type(measure))
            storage.write(address, value, row_count)
        if formula is not None:
            tile.fill(formula)
        return {}

    def compute() -> State:
        return finish(*evaluate(tile, variant.task))

    def skip() -> State:
        zero, task = row.constant(0.0, dtype), variant.task
        return finish(dict.fromkeys(task.measures, zero), (lambda _: zero) if task.fill else None)

    if "counted" in given and not tile_type.rows_in_lanes:
        branch(given["counted"], compute, skip)
    else:
        compute()
