"""A kernel's outer loops: for each pass, threads claim chunks of tiles and run the program on them.

Chunks depend on the shape alone, and their sums are added in order. So no result depends on the
number of threads.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from crossent.formulas.losses import Fault
from crossent.formulas.operands import Holds, Operand, Total
from crossent.formulas.program import Program
from crossent.formulas.rows import counted
from crossent.formulas.schedule import Pass, schedule_for
from crossent.formulas.scopes import BY_CLASS, Row
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.arguments import Arguments
from crossent.kernels.cpu.layouts import LAYOUTS, NOTE_BYTES, LongTile, Share, SharedTile
from crossent.kernels.cpu.processor import Processor
from crossent.kernels.cpu.storage import first_lanes
from crossent.kernels.cpu.tile import Frame, VectorTile
from crossent.kernels.cpu.variant import MOST_PARTS, Variant
from crossent.kernels.cpu.vectors import (
    BOOL,
    CACHE_LINE,
    FLOAT64,
    INT32,
    INT64,
    State,
    Value,
    address_of,
    atomic,
    branch,
    call,
    call_c,
    define,
    each,
    load,
    loop,
    new_module,
    only_if,
    repeat,
    stack_space,
    store,
)

_MOST_CHUNKS = 512
_FEWEST_CHUNK_ELEMENTS = 8192
_ROWS_WORTH_SHARING = 50_000
"""Of a pass that visits no classes."""


class _Board:
    """What a kernel's threads share, on the stack of the one that called it."""

    def __init__(self, address: Value, totals: list[Total]) -> None:
        self.fixed, self.varying, self.threads = address, address + 8, address + 16
        self.totals = {total: address + 24 + 8 * k for k, total in enumerate(totals)}
        start = address + self._header_bytes(totals)
        self.claimed = start - CACHE_LINE
        """The number of chunks, which has a cache line to itself."""
        self.sums = {total: start + 8 * _MOST_CHUNKS * k for k, total in enumerate(totals)}
        self.notes = start + 8 * _MOST_CHUNKS * len(totals)

    @staticmethod
    def _header_bytes(totals: list[Total]) -> int:
        return (2 + (3 + len(totals)) * 8 // CACHE_LINE) * CACHE_LINE

    @classmethod
    def size(cls, totals: list[Total], *, has_notes: bool) -> int:
        sums = 8 * _MOST_CHUNKS * len(totals)
        return cls._header_bytes(totals) + sums + has_notes * MOST_PARTS * NOTE_BYTES

    def read_totals(self) -> State:
        return {total: load(address, FLOAT64) for total, address in self.totals.items()}


def record_kernel(name: str, variant: Variant, processor: Processor) -> Any:
    """A module with the function `name(fixed, varying)`."""
    module, schedule = new_module(), schedule_for(variant.wanted, variant.given)
    totals = [total for one in schedule.passes for total in one.totals]

    def worker(one: Pass, round: int, noted: list[State]) -> Callable[[Value], None]:
        def work(address: Value) -> None:
            board = _Board(address, totals)
            blocks = (load(block, INT64) for block in (board.fixed, board.varying))
            arguments = Arguments(variant, processor, *blocks)
            _Round(variant, arguments, board, one, round, noted).work()

        return work

    def entry(fixed: Value, varying: Value) -> Value | None:
        arguments = Arguments(variant, processor, fixed, varying)
        address = stack_space(
            fixed.builder, _Board.size(totals, has_notes=variant.layout == "shared")
        )
        board = _Board(address, totals)
        store(board.fixed, fixed)
        store(board.varying, varying)
        for one in schedule.passes:
            noted: list[State] = []
            last = len(one.program.sweeps) if variant.layout == "shared" else 0
            for round in range(last + 1):
                function = address_of(
                    define(module, "", 1, worker(one, round, noted)), fixed.builder
                )
                _run_on_team(arguments, board, function, address, one.program.visits_classes)
            _Round(variant, arguments, board, one, last, noted).add_up()

        given = arguments.uniform | board.read_totals()
        frame = Frame(given, {}, {}, arguments.rows, arguments.classes, arguments.dtype, INT64, 1)
        row, fault = Row(VectorTile(frame), frozenset((*variant.given, *totals))), None
        for scalar in schedule.scalars:
            if isinstance(scalar, Fault):
                fault = row[scalar]
            else:
                arguments.storage(scalar, 1).write(arguments.addresses[scalar], row[scalar])
        return fault

    define(module, name, 2, entry)
    return module


def _run_on_team(
    arguments: Arguments, board: _Board, function: Value, address: Value, visits_classes: bool
) -> None:
    threads = arguments.threads
    if not visits_classes:
        threads = xp.where(arguments.slabs * arguments.rows < _ROWS_WORTH_SHARING, 1, threads)
    store(board.threads, threads)
    store(board.claimed, threads.constant(0))
    only_if(threads == 1, lambda: call(function, address))
    only_if(
        threads > 1, lambda: call(arguments.start_team, function, address, threads, arguments.team)
    )


class _Round:
    """One pass over the rows. Where threads share rows, it takes one round more than its sweeps."""

    def __init__(
        self,
        variant: Variant,
        arguments: Arguments,
        board: _Board,
        one: Pass,
        round: int,
        noted: list[State],
    ) -> None:
        self.variant, self.arguments, self.board = variant, arguments, board
        self.program, self.totals, self.round, self.noted = one.program, one.totals, round, noted
        self.tile_type = LAYOUTS[variant.layout if one.program.visits_classes else "rows"]
        self.is_shared = self.tile_type is SharedTile
        self.heap: Value | None = None
        if self.is_shared:
            last = len(one.program.sweeps)
            if round != (0 if one.program.may_fill_in_sweep else last):
                self.program = self.program._replace(per_class=())
            if round < last:
                sweeps = one.program.sweeps[: round + 1]
                self.program, self.totals = self.program._replace(sweeps=sweeps, per_row=()), ()

        self.known = arguments.uniform | board.read_totals()
        self.rows = arguments.rows
        slabs, elements = arguments.slabs, arguments.classes
        if not one.program.visits_classes:
            self.rows, slabs, elements = slabs * self.rows, slabs.constant(1), slabs.constant(1)
        self.height = arguments.lanes if self.tile_type.rows_in_lanes else 1
        self.tiles_a_slab = (self.rows + (self.height - 1)) // self.height
        self.tiles = slabs * self.tiles_a_slab * (arguments.parts if self.is_shared else 1)
        fewest = elements.constant(_FEWEST_CHUNK_ELEMENTS) // (elements * self.height) + 1
        self.chunk = xp.maximum((self.tiles + (_MOST_CHUNKS - 1)) // _MOST_CHUNKS, fewest)
        self.chunks = (self.tiles + self.chunk - 1) // self.chunk

    def work(self) -> None:
        """One thread's. Claims shrink as the end nears, which evens out the threads' speeds."""
        board, chunks = self.board, self.chunks
        share = load(board.threads, INT64) * 2 - 1

        def claim(state: State) -> tuple[State, Value]:
            count = (chunks - xp.minimum(atomic("add", board.claimed, 0), chunks)) // share + 1
            first = atomic("add", board.claimed, count)
            each(first, xp.minimum(first + count, chunks), 1, self._run_chunk)
            return state, first + count < chunks

        if self.tile_type is not LongTile:
            repeat(chunks.builder, {}, claim)
            return
        # With room to align the start, and for the last vector to be whole.
        size = self.arguments.classes * self.arguments.dtype.itemsize + 2 * CACHE_LINE
        room = call_c("PyMem_RawMalloc", size)
        self.heap = (room + (CACHE_LINE - 1)) & -CACHE_LINE
        repeat(chunks.builder, {}, claim)
        call_c("PyMem_RawFree", room)

    def add_up(self) -> None:
        zero = self.chunks.constant(0.0, FLOAT64)

        def add(chunk: Value, sums: State) -> State:
            return {t: sums[t] + load(self.board.sums[t] + chunk * 8, FLOAT64) for t in sums}

        sums = loop(self.chunks.constant(0), self.chunks, 1, dict.fromkeys(self.totals, zero), add)
        for total, value in sums.items():
            store(self.board.totals[total], value)

    def _run_chunk(self, chunk: Value) -> None:
        zero = chunk.constant(0.0, FLOAT64).broadcast(self.height)
        first = chunk * self.chunk
        stop = xp.minimum(first + self.chunk, self.tiles)
        sums = loop(first, stop, 1, dict.fromkeys(self.totals, zero), self._run_tile)
        for total, value in sums.items():
            store(self.board.sums[total] + chunk * 8, xp.across_lanes(value, operator.add))

    def _run_tile(self, index: Value, sums: State) -> State:
        arguments, program, part = self.arguments, self.program, None
        if self.is_shared:
            whole = index // arguments.parts
            index, part = whole, index - whole * arguments.parts
        slab = index // self.tiles_a_slab
        row = (index - slab * self.tiles_a_slab) * self.height
        first = slab * self.rows + row
        left = self.rows - row if self.tile_type.rows_in_lanes else None

        frame = self._frame(slab, row, first, left)
        if part is None:
            tile = self.tile_type(frame)
        else:
            notes = self.board.notes + first * arguments.parts * NOTE_BYTES
            tile = SharedTile(frame, Share(part, arguments.parts, self.round, notes, self.noted))
        results = _run_program(program, tile, self.height)
        for result in self.variant.results:
            if result.operand in results:
                arguments.write_rows(result.operand, results[result.operand], first, left)

        terms = {total: results[total.of].astype(FLOAT64) for total in sums}
        if left is not None or part is not None:
            adds: Any = part == 0 if left is None else first_lanes(left, self.height)
            terms = {total: xp.where(adds, term, 0.0) for total, term in terms.items()}
        return {total: sums[total] + terms[total] for total in sums}

    def _frame(self, slab: Value, row: Value, first: Value, left: Value | None) -> Frame:
        arguments, known = self.arguments, self.known
        given, inputs = {}, {}
        for operand in self.program.reads:
            if operand in known:
                given[operand] = known[operand]
            elif operand.kind in BY_CLASS:
                inputs[operand] = arguments.matrix(operand, slab, row)
            else:
                given[operand] = arguments.read_rows(operand, first, left)
        outputs = {result: arguments.matrix(result, slab, row) for result in self.program.per_class}
        index_type = INT64 if self.variant.long_rows else INT32
        sizes = self.rows - row, arguments.classes
        return Frame(
            given, inputs, outputs, *sizes, arguments.dtype, index_type, arguments.lanes, self.heap
        )


def _run_program(program: Program, tile: VectorTile, height: int) -> State:
    """Write the per-class results, and give the per-row ones."""
    row = Row(tile, program.given)

    def type_of(result: Operand) -> Any:
        types = {Holds.WIDE: FLOAT64, Holds.INDEX: INT64, Holds.FLAG: BOOL}
        return types.get(result.holds, tile.dtype)

    def compute() -> State:
        results: State = {}
        fill = partial(tile.fill, partial(program.fill, row))
        if program.may_fill_in_sweep:
            fill(lambda: results.update(program.measure(row)))
        else:
            results = program.measure(row)
            if program.per_class:
                fill()
        return {r: value.astype(type_of(r)).broadcast(height) for r, value in results.items()}

    def skip() -> State:
        zero = tile.ones().constant(0.0)
        if program.per_class:
            tile.fill(lambda _: dict.fromkeys(program.per_class, zero))
        return {result: zero.constant(0, type_of(result)) for result in program.per_row}

    counts = counted(row)
    return compute() if counts is None or tile.rows_in_lanes else branch(counts, compute, skip)
