"""OpenBLAS's matrix product, on the threads that run the kernels.

OpenBLAS's own threads spin for a long while after a product, on the cores that the next kernel or
the program's next layer needs. So for the length of a product it is held to one thread, and each
of ours multiplies blocks of the result. Called directly, it can also add to that result.
"""

import ctypes
import os
import struct
import sys
import threading
import time
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from crossent.formulas.operands import Array
from crossent.kernels.cpu import threads, vectors
from crossent.kernels.cpu.library import load_integer_function
from crossent.kernels.cpu.memory import Memory
from crossent.kernels.cpu.vectors import INT64, State, Value, atomic, call, if_then, load
from crossent.kernels.sizes import ceil_div, round_up, slices

_MAX_BLOCK_ROWS = 2048  # Each thread's buffer in OpenBLAS grows with a block's rows.
_PRODUCTS_PER_ELEMENT = 32  # This many multiplications take as long as a kernel does for one logit.

# A job is an array of 64-bit integers: a header, and then the arguments of each block.
_HEADER = "claimed", "count", "gemm", "alpha", "beta", "a", "b", "c"
_BLOCK = "trans_a", "trans_b", "m", "n", "k", "lda", "ldb", "ldc", "a", "b", "c"
_pack_header = struct.Struct(f"{len(_HEADER)}q").pack


def _multiply_blocks(job: Value) -> None:
    """Record a thread's loop, which claims blocks of a job and calls `gemm` on each.

    Fortran takes the address of every argument. A block has offsets into the three matrices.
    """
    header = {name: load(job + 8 * k, INT64) for k, name in enumerate(_HEADER) if k}

    def multiply(block: Value) -> None:
        start = job + (block * len(_BLOCK) + len(_HEADER)) * 8
        at = {name: start + 8 * k for k, name in enumerate(_BLOCK)}
        a, b, c = (header[name] + load(at[name], INT64) for name in "abc")
        sizes = [at[name] for name in _BLOCK[:5]]
        factors = header["alpha"], a, at["lda"], b, at["ldb"]
        call(header["gemm"], *sizes, *factors, header["beta"], c, at["ldc"])

    def iteration(state: State) -> tuple[State, Value]:
        block = atomic("add", job, 1)
        if_then(block < header["count"], lambda: multiply(block))
        return state, block < header["count"]

    vectors.do_while(job.builder, {}, iteration)


class OpenBlas:
    def __init__(self, library: Any, prefix: str, suffix: str) -> None:
        self._job = load_integer_function(_multiply_blocks, 1)
        # threadpoolctl's own setter does nothing in all but one of the program's threads.
        self._get_threads, self._set_threads = (
            library.dynlib[f"{prefix}openblas_{verb}_num_threads{suffix}"]
            for verb in ("get", "set")
        )
        self._numbers = [np.array([0, 1], dtype) for dtype in ("float32", "float64")]
        self._by_item_size = {}
        """The addresses of `gemm`, and of 0 and 1."""
        for numbers, name in zip(self._numbers, ("sgemm_", "dgemm_"), strict=True):
            gemm = ctypes.cast(library.dynlib[f"{prefix}{name}{suffix}"], ctypes.c_void_p).value
            zero = numbers.ctypes.data
            self._by_item_size[numbers.itemsize] = gemm, zero, zero + numbers.itemsize
        self._lock = threading.Lock()
        self._callers = 0
        self._allowed = 1
        self._gate = threading.Lock()
        if sys.platform != "win32":
            release = self._gate.release
            os.register_at_fork(before=self._drain, after_in_parent=release, after_in_child=release)

    def multiply(self, memory: Memory, left: Array, right: Array, out: Array, *, add: bool) -> bool:
        """Store `left @ right` in `out`, or add it.

        Return False if their strides do not suit BLAS.
        """
        work = out.shape[0] * out.shape[1] * left.shape[1] // _PRODUCTS_PER_ELEMENT
        team = threads.team_for(work)
        *_, count = team
        # The thread count is the whole process's, so the last caller restores it.
        with self._gate, self._lock:
            if not self._callers:
                self._allowed = self._get_threads()
                self._set_threads(1)
            self._callers += 1
        try:
            parts = min(count, self._allowed)
            strides = map(memory.byte_strides, (left, right, out))
            blocks = _describe(*left.shape, out.shape[1], out.itemsize, parts, *strides)
            if blocks is None:
                return False
            gemm, zero, one = self._by_item_size[out.itemsize]
            # Fortran sees each matrix transposed, so `right` comes first.
            matrices = map(memory.address, (right, left, out))
            arguments = (
                0,
                len(blocks) // (8 * len(_BLOCK)),
                gemm,
                one,
                one if add else zero,
                *matrices,
            )
            job = bytearray(_pack_header(*arguments) + blocks)
            address = ctypes.addressof(ctypes.c_char.from_buffer(job))
            threads.run(self._job, address, threads.ALONE if parts == 1 else team)
            return True
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._set_threads(self._allowed)

    def _drain(self) -> None:
        """Wait for all products before a fork, or the child would hang on a lock in OpenBLAS."""
        self._gate.acquire()
        while self._callers or self._lock.locked():
            time.sleep(0.001)


@lru_cache(1024)
def _describe(
    rows: int, depth: int, columns: int, item: int, parts: int, *strides: tuple[int, int]
) -> bytes | None:
    """The packed arguments of each block, for two factors and a result with these byte strides."""
    left, right, out = strides
    shapes = (depth, columns), (rows, depth), (rows, columns)
    orders = [_order(*pair, item) for pair in zip(shapes, (right, left, out), strict=True)]
    if None in orders or max(rows, depth, columns) >= 2**31:
        return None
    (trans_a, lda), (trans_b, ldb), (trans_c, ldc) = orders  # type: ignore[misc]
    if trans_c != ord("N"):
        return None
    arguments: list[int] = []
    parts = min(parts, threads.max_threads_for(rows * depth * columns // _PRODUCTS_PER_ELEMENT))
    for down, across in _blocks(rows, columns, parts):
        sizes = across.stop - across.start, down.stop - down.start, depth
        corner = down.start * out[0] + across.start * out[1]
        offsets = across.start * right[1], down.start * left[0], corner
        arguments += trans_a, trans_b, *sizes, lda, ldb, ldc, *offsets
    return struct.pack(f"{len(arguments)}q", *arguments)


def _order(shape: tuple[int, int], strides: tuple[int, int], item: int) -> tuple[int, int] | None:
    """BLAS's letter, N for row-major or T for column-major; and the leading dimension."""
    for letter, (outer, inner), (outer_stride, inner_stride) in (
        ("N", shape, strides),
        ("T", shape[::-1], strides[::-1]),
    ):
        leading = outer_stride // item if outer > 1 else inner
        if (inner_stride == item or inner == 1) and 0 < inner <= leading < 2**31:
            return ord(letter), leading
    return None


def _blocks(rows: int, columns: int, parts: int) -> list[tuple[slice, slice]]:
    """A multiple of `parts` blocks, about as square as can be, since each repacks its factors."""
    divisors = [down for down in range(1, parts + 1) if parts % down == 0]
    down = min(divisors, key=lambda down: rows / down + columns * down / parts)
    across = parts // down
    down = down * ceil_div(rows, down * _MAX_BLOCK_ROWS)
    height, width = round_up(ceil_div(rows, down), 8), round_up(ceil_div(columns, across), 8)
    return [*product(slices(rows, height), slices(columns, width))]


@cache
def find() -> OpenBlas | None:
    """The OpenBLAS that NumPy has loaded, if it has threads of its own. Builds differ in names."""
    libraries = ThreadpoolController().select(internal_api="openblas").lib_controllers
    for library in sorted(libraries, key=lambda library: "numpy" not in library.filepath):
        for prefix, suffix in product(("scipy_", ""), ("64_", "")):
            if library.threading_layer == "pthreads" and hasattr(
                library.dynlib, f"{prefix}sgemm_{suffix}"
            ):
                return OpenBlas(library, prefix, suffix)
    return None
