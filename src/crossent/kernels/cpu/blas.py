"""OpenBLAS's matrix product, on the threads that run the kernels.

OpenBLAS's own threads spin for a long while after a product, on the cores that the next kernel or
the program's next layer needs. So for the length of a product it is held to one thread, and each
of ours multiplies blocks of the result. Called directly, it can also add to that result.
"""

import ctypes
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from crossent.formulas.operands import Array
from crossent.kernels.cpu import threads, vectors
from crossent.kernels.cpu.library import load_words_function
from crossent.kernels.cpu.vectors import INT64, State, Value, atomic, call, load, only_if
from crossent.kernels.linear.tiling import spans

_ARGUMENTS = 13
_SIZES = 6
_TALLEST = 2048  # Each thread's buffer in OpenBLAS grows with a block's rows.
_PRODUCTS_AN_ELEMENT = 32  # So many multiplications take as long as a kernel does for one logit.
_START = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)
_JOB = ctypes.CFUNCTYPE(None, ctypes.c_size_t)


def _multiply_blocks(job: Value) -> None:
    """`job` has the number of blocks claimed, their count, `gemm`, and each block's arguments."""
    count, gemm = (load(job + offset, INT64) for offset in (8, 16))

    def turn(state: State) -> tuple[State, Value]:
        block = atomic("add", job, 1)
        words = job + 24 + block * (8 * (_ARGUMENTS + _SIZES))
        only_if(
            block < count,
            lambda: call(gemm, *(load(words + 8 * k, INT64) for k in range(_ARGUMENTS))),
        )
        return state, block < count

    vectors.repeat(job.builder, {}, turn)


class OpenBlas:
    def __init__(self, library: Any, prefix: str, suffix: str) -> None:
        self._library, self._job = library, load_words_function(_multiply_blocks, 1)
        self._gemm = {
            np.dtype(dtype): ctypes.cast(
                library.dynlib[f"{prefix}{name}{suffix}"], ctypes.c_void_p
            ).value
            or 0
            for dtype, name in ((np.float32, "sgemm_"), (np.float64, "dgemm_"))
        }
        self._numbers = {dtype: np.array([0, 1], dtype) for dtype in self._gemm}
        self._letters = np.frombuffer(b"NT", np.uint8)
        self._lock, self._callers, self._allowed = threading.Lock(), 0, 1

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        """Each factor has adjacent rows or columns, and `out` has adjacent columns."""
        work = out.size * left.shape[1] // _PRODUCTS_AN_ELEMENT
        with self._on_one_thread():
            start, team, count = threads.team_for(work)
            parts = min(count, self._allowed, threads.most_for(work))
            job = self._describe(
                left, right, out, add, [*_blocks(out.shape[0], out.shape[1], parts)]
            )
            if parts == 1:
                _JOB(self._job)(job.buffer_info()[0])
            else:
                _START(start)(self._job, job.buffer_info()[0], count, team)

    def _describe(
        self, left: Array, right: Array, out: Array, add: bool, blocks: list[tuple[slice, slice]]
    ) -> "array[int]":
        """Fortran takes addresses, and sees each matrix transposed: so `right` comes first."""
        job = array("q", bytes(8 * (3 + len(blocks) * (_ARGUMENTS + _SIZES))))
        words = [0, len(blocks), self._gemm[out.dtype]]
        zero, letters, item = (
            self._numbers[out.dtype].ctypes.data,
            self._letters.ctypes.data,
            out.itemsize,
        )
        (a, a_turns, a_step), (b, b_turns, b_step), (c, _, c_step) = map(
            _matrix, (right, left, out)
        )
        for rows, columns in blocks:
            m, n, k, lda, ldb, ldc = (
                job.buffer_info()[0] + 8 * (len(words) + _ARGUMENTS + i) for i in range(_SIZES)
            )
            words += letters + a_turns, letters + b_turns, m, n, k, zero + item
            words += (
                a + columns.start * right.strides[1],
                lda,
                b + rows.start * left.strides[0],
                ldb,
            )
            words += zero + add * item, c + rows.start * out.strides[0] + columns.start * item, ldc
            words += columns.stop - columns.start, rows.stop - rows.start, left.shape[1]
            words += a_step, b_step, c_step
        job[:] = array("q", words)
        return job

    @contextmanager
    def _on_one_thread(self) -> Iterator[None]:
        """The setting is the whole process's, so the last of several callers puts it back."""
        with self._lock:
            if not self._callers:
                self._allowed = self._library.num_threads
                self._library.set_num_threads(1)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._library.set_num_threads(self._allowed)


def suits(matrix: Array) -> bool:
    """Whether its lines lie apart, with no gaps within them, and its sizes have 32 bits."""
    step, length = _matrix(matrix)[2], matrix.shape[1 - _matrix(matrix)[1]]
    is_dense = matrix.itemsize in matrix.strides or 1 in matrix.shape
    return bool(
        matrix.size
        and is_dense
        and length <= step < 2**31
        and max(matrix.shape) < 2**31
        and min(matrix.strides) > 0
    )


def _matrix(matrix: Array) -> tuple[int, bool, int]:
    """Its address; whether its columns are its lines; and the elements from a line to the next."""
    (rows, columns), (by_row, by_column) = (
        matrix.shape,
        (s // matrix.itemsize for s in matrix.strides),
    )
    if by_column == 1 or columns == 1:
        return matrix.ctypes.data, False, by_row if rows > 1 else columns
    return matrix.ctypes.data, True, by_column


def _blocks(rows: int, columns: int, parts: int) -> Iterator[tuple[slice, slice]]:
    """A multiple of `parts` blocks, about as square as can be, since each repacks its factors."""
    divisors = [down for down in range(1, parts + 1) if parts % down == 0]
    down = min(divisors, key=lambda down: rows / down + columns * down / parts)
    across, down = parts // down, down * -(-rows // (down * _TALLEST))
    height, width = (
        -(-size // (count * 8)) * 8 for size, count in ((rows, down), (columns, across))
    )
    return product(spans(rows, height), spans(columns, width))


@cache
def open_blas() -> OpenBlas | None:
    """The one that NumPy has loaded, if it has threads of its own. Builds differ in their names."""
    libraries = ThreadpoolController().select(internal_api="openblas").lib_controllers
    for library in sorted(libraries, key=lambda library: "numpy" not in library.filepath):
        for prefix, suffix in product(("scipy_", ""), ("64_", "")):
            if library.threading_layer == "pthreads" and hasattr(
                library.dynlib, f"{prefix}sgemm_{suffix}"
            ):
                return OpenBlas(library, prefix, suffix)
    return None
