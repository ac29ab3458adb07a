"""A kernel's outer loops: for each pass, threads claim chunks of tiles and run the program on them.

Chunks depend on the shape alone, and their sums are added in order. So no result depends on the
number of threads.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from crossent.formulas.faults import Fault
from crossent.formulas.operands import Operand, Total, ValueType
from crossent.formulas.program import Program
from crossent.formulas.rows import counted
from crossent.formulas.schedule import Pass, schedule_for
from crossent.formulas.scopes import BY_CLASS, Row
from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.arguments import KernelArguments
from crossent.kernels.cpu.layouts import LAYOUTS, PARTIAL_BYTES, LongTile, RowPart, SharedTile
from crossent.kernels.cpu.processor import Processor
from crossent.kernels.cpu.storage import first_lanes
from crossent.kernels.cpu.tile import TileFrame, VectorTile
from crossent.kernels.cpu.variant import MAX_PARTS, CpuVariant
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
    do_while,
    for_range,
    if_then,
    load,
    loop,
    new_module,
    stack_space,
    store,
)

_MAX_CHUNKS = 512
_MIN_CHUNK_ELEMENTS = 8192
_ROWS_WORTH_SHARING = 50_000
"""A pass that visits no classes runs on one thread below this many rows."""


class _SharedState:
    """The addresses of what a kernel's threads share, on the stack of the one that called it."""

    def __init__(self, address: Value, totals: list[Total]) -> None:
        self.fixed = address
        self.varying = address + 8
        self.threads = address + 16
        self.totals = {total: address + 24 + 8 * k for k, total in enumerate(totals)}
        start = address + self._header_bytes(totals)
        self.claimed = start - CACHE_LINE
        """The count of the chunks that threads have claimed. It has a cache line to itself."""
        self.sums = {total: start + 8 * _MAX_CHUNKS * k for k, total in enumerate(totals)}
        """For each total, an array of each chunk's part of it."""
        self.partials = start + 8 * _MAX_CHUNKS * len(totals)
        """The statistics of the parts of rows, where threads share rows."""

    @staticmethod
    def _header_bytes(totals: list[Total]) -> int:
        return (2 + (3 + len(totals)) * 8 // CACHE_LINE) * CACHE_LINE

    @classmethod
    def size(cls, totals: list[Total], *, has_partials: bool) -> int:
        sums = 8 * _MAX_CHUNKS * len(totals)
        return cls._header_bytes(totals) + sums + (MAX_PARTS * PARTIAL_BYTES if has_partials else 0)

    def read_totals(self) -> State:
        return {total: load(address, FLOAT64) for total, address in self.totals.items()}


def record_kernel(name: str, variant: CpuVariant, processor: Processor) -> Any:
    """Record a module with the function `name(fixed, varying)`."""
    module = new_module()
    schedule = schedule_for(variant.wanted, variant.given)
    totals = [total for one in schedule.passes for total in one.totals]

    def worker(one: Pass, round: int, partial_types: list[State]) -> Callable[[Value], None]:
        """The body of the function that each thread runs, for one round of one pass."""

        def work(address: Value) -> None:
            shared = _SharedState(address, totals)
            blocks = (load(block, INT64) for block in (shared.fixed, shared.varying))
            arguments = KernelArguments(variant, processor, *blocks)
            _Round(variant, arguments, shared, one, round, partial_types).work()

        return work

    def entry(fixed: Value, varying: Value) -> Value | None:
        arguments = KernelArguments(variant, processor, fixed, varying)
        address = stack_space(
            fixed.builder, _SharedState.size(totals, has_partials=variant.layout == "shared")
        )
        shared = _SharedState(address, totals)
        store(shared.fixed, fixed)
        store(shared.varying, varying)
        for one in schedule.passes:
            partial_types: list[State] = []
            last = len(one.program.sweeps) if variant.layout == "shared" else 0
            for round in range(last + 1):
                function = address_of(
                    define(module, "", 1, worker(one, round, partial_types)), fixed.builder
                )
                _run_on_team(arguments, shared, function, address, one.program.visits_classes)
            _Round(variant, arguments, shared, one, last, partial_types).add_up()

        # The scalar results follow from the totals, on the calling thread.
        given = arguments.uniform | shared.read_totals()
        frame = TileFrame(
            given, {}, {}, arguments.rows, arguments.classes, arguments.dtype, INT64, 1
        )
        row = Row(VectorTile(frame), frozenset((*variant.given, *totals)))
        fault = None
        for scalar in schedule.scalars:
            if isinstance(scalar, Fault):
                fault = row[scalar]
            else:
                arguments.storage(scalar, 1).write(arguments.addresses[scalar], row[scalar])
        return fault

    define(module, name, 2, entry)
    return module


def _run_on_team(
    arguments: KernelArguments,
    shared: _SharedState,
    function: Value,
    address: Value,
    visits_classes: bool,
) -> None:
    """Record a call of `function(address)` on each thread of the team."""
    threads = arguments.threads
    if not visits_classes:
        threads = xp.where(arguments.slabs * arguments.rows < _ROWS_WORTH_SHARING, 1, threads)
    store(shared.threads, threads)
    store(shared.claimed, threads.constant(0))
    if_then(threads == 1, lambda: call(function, address))
    if_then(
        threads > 1, lambda: call(arguments.start_team, function, address, threads, arguments.team)
    )


class _Round:
    """One run of the threads over all the rows. A pass is usually one round.

    Where threads share rows, they must meet after each sweep. A pass then has a round for each
    sweep, and a last one for the results.
    """

    def __init__(
        self,
        variant: CpuVariant,
        arguments: KernelArguments,
        shared: _SharedState,
        one: Pass,
        round: int,
        partial_types: list[State],
    ) -> None:
        self.variant, self.arguments, self.shared = variant, arguments, shared
        self.program = one.program
        self.totals = one.totals
        self.round = round
        self.partial_types = partial_types
        self.tile_type = LAYOUTS[variant.layout if one.program.visits_classes else "rows"]
        self.is_shared = self.tile_type is SharedTile
        self.heap: Value | None = None
        if self.is_shared:
            last = len(one.program.sweeps)
            if round != (0 if one.program.may_write_in_sweep else last):
                self.program = self.program._replace(per_class=())
            if round < last:
                sweeps = one.program.sweeps[: round + 1]
                self.program = self.program._replace(sweeps=sweeps, per_row=())
                self.totals = ()

        self.known = arguments.uniform | shared.read_totals()
        self.rows = arguments.rows
        slabs, elements = arguments.slabs, arguments.classes
        if not one.program.visits_classes:
            self.rows, slabs, elements = slabs * self.rows, slabs.constant(1), slabs.constant(1)
        self.height = arguments.lanes if self.tile_type.rows_in_lanes else 1
        self.tiles_per_slab = (self.rows + (self.height - 1)) // self.height
        self.tiles = slabs * self.tiles_per_slab * (arguments.parts if self.is_shared else 1)
        fewest = elements.constant(_MIN_CHUNK_ELEMENTS) // (elements * self.height) + 1
        self.chunk = xp.maximum((self.tiles + (_MAX_CHUNKS - 1)) // _MAX_CHUNKS, fewest)
        self.chunks = (self.tiles + self.chunk - 1) // self.chunk

    def work(self) -> None:
        """Record one thread's loop.

        It claims fewer chunks as the end nears, so that all finish together.
        """
        shared, chunks = self.shared, self.chunks
        divisor = load(shared.threads, INT64) * 2 - 1

        def claim(state: State) -> tuple[State, Value]:
            count = (chunks - xp.minimum(atomic("add", shared.claimed, 0), chunks)) // divisor + 1
            first = atomic("add", shared.claimed, count)
            for_range(first, xp.minimum(first + count, chunks), 1, self._run_chunk)
            return state, first + count < chunks

        if self.tile_type is not LongTile:
            do_while(chunks.builder, {}, claim)
            return
        # A long row keeps its exponentials on the heap, with room to align both of its ends.
        size = self.arguments.classes * self.arguments.dtype.itemsize + 2 * CACHE_LINE
        room = call_c("PyMem_RawMalloc", size)
        self.heap = (room + (CACHE_LINE - 1)) & -CACHE_LINE
        do_while(chunks.builder, {}, claim)
        call_c("PyMem_RawFree", room)

    def add_up(self) -> None:
        """Record the sum of each total over the chunks, in order."""
        zero = self.chunks.constant(0.0, FLOAT64)

        def add(chunk: Value, sums: State) -> State:
            return {t: sums[t] + load(self.shared.sums[t] + chunk * 8, FLOAT64) for t in sums}

        sums = loop(self.chunks.constant(0), self.chunks, 1, dict.fromkeys(self.totals, zero), add)
        for total, value in sums.items():
            store(self.shared.totals[total], value)

    def _run_chunk(self, chunk: Value) -> None:
        zero = chunk.constant(0.0, FLOAT64).broadcast(self.height)
        first = chunk * self.chunk
        stop = xp.minimum(first + self.chunk, self.tiles)
        sums = loop(first, stop, 1, dict.fromkeys(self.totals, zero), self._run_tile)
        for total, value in sums.items():
            store(self.shared.sums[total] + chunk * 8, xp.across_lanes(value, operator.add))

    def _run_tile(self, index: Value, sums: State) -> State:
        """Record the program on one tile, and add its terms to the chunk's `sums`."""
        arguments, program, part = self.arguments, self.program, None
        if self.is_shared:
            whole = index // arguments.parts
            index, part = whole, index - whole * arguments.parts
        slab = index // self.tiles_per_slab
        row = (index - slab * self.tiles_per_slab) * self.height
        first = slab * self.rows + row
        remaining = self.rows - row if self.tile_type.rows_in_lanes else None

        frame = self._frame(slab, row, first, remaining)
        if part is None:
            tile = self.tile_type(frame)
        else:
            partials = self.shared.partials + first * arguments.parts * PARTIAL_BYTES
            tile = SharedTile(
                frame, RowPart(part, arguments.parts, self.round, partials, self.partial_types)
            )
        results = _run_program(program, tile, self.height)
        for result in self.variant.results:
            if result.operand in results:
                arguments.write_rows(result.operand, results[result.operand], first, remaining)

        terms = {total: results[total.of].astype(FLOAT64) for total in sums}
        if remaining is not None or part is not None:
            # Only one part of a shared row adds its term, and only the lanes that hold a row.
            adds: Any = part == 0 if remaining is None else first_lanes(remaining, self.height)
            terms = {total: xp.where(adds, term, 0.0) for total, term in terms.items()}
        return {total: sums[total] + terms[total] for total in sums}

    def _frame(self, slab: Value, row: Value, first: Value, remaining: Value | None) -> TileFrame:
        arguments, known = self.arguments, self.known
        given, inputs = {}, {}
        for operand in self.program.reads:
            if operand in known:
                given[operand] = known[operand]
            elif operand.kind in BY_CLASS:
                inputs[operand] = arguments.matrix(operand, slab, row)
            else:
                given[operand] = arguments.read_rows(operand, first, remaining)
        outputs = {result: arguments.matrix(result, slab, row) for result in self.program.per_class}
        index_type = INT64 if self.variant.needs_64_bit_indices else INT32
        sizes = self.rows - row, arguments.classes
        return TileFrame(
            given, inputs, outputs, *sizes, arguments.dtype, index_type, arguments.lanes, self.heap
        )


def _run_program(program: Program, tile: VectorTile, height: int) -> State:
    """Record the writing of the per-class results, and give the per-row ones.

    A tile of one row that does not count skips its sweeps.
    """
    row = Row(tile, program.given)

    def type_of(result: Operand) -> Any:
        types = {ValueType.WIDE: FLOAT64, ValueType.INDEX: INT64, ValueType.FLAG: BOOL}
        return types.get(result.value_type, tile.dtype)

    def compute() -> State:
        results: State = {}
        write_per_class = partial(tile.write_per_class, partial(program.per_class_results, row))
        if program.may_write_in_sweep:
            write_per_class(lambda: results.update(program.per_row_results(row)))
        else:
            results = program.per_row_results(row)
            if program.per_class:
                write_per_class()
        return {r: value.astype(type_of(r)).broadcast(height) for r, value in results.items()}

    def skip() -> State:
        zero = tile.ones().constant(0.0)
        if program.per_class:
            tile.write_per_class(lambda _: dict.fromkeys(program.per_class, zero))
        return {result: zero.constant(0, type_of(result)) for result in program.per_row}

    counts = counted(row)
    return compute() if counts is None or tile.rows_in_lanes else branch(counts, compute, skip)
