"""Runs a kernel on several threads, safely after `fork` and from several Python threads.

PyTorch's OpenMP threads spin for a while after each operation, and a second set of threads would
fight them for the cores. So where PyTorch has loaded GNU OpenMP, kernels run on its team. GNU
OpenMP hangs in a forked child, though; there, and without PyTorch, they run on a pool.
"""

import ctypes
import operator
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_ELEMENTS_A_THREAD = 100_000
"""With less work than this, waking a thread takes longer than the work."""

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in the flags of /proc/self/stat.
_OMP_PAUSE_SOFT = 1
_requested: int | None = None


def set_num_threads(threads: int | None) -> None:
    """Set how many threads the CPU kernels use. `None` restores the default."""
    global _requested
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1, or None; got {threads}")
    _requested = None if threads is None else operator.index(threads)


def get_num_threads() -> int:
    """How many threads the CPU kernels use on large input.

    By default that is the number of processors that this process may run on, or
    `OMP_NUM_THREADS` or PyTorch's thread count if one of those is lower.
    """
    if _requested is not None:
        return _requested
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal():
        limits.append(int(outermost) or limits[0])
    if (torch := sys.modules.get("torch")) is not None:
        limits.append(torch.get_num_threads())
    return min(limits)


def run_on_threads(kernel: Callable[..., None], operands: tuple[Any, ...], elements: int) -> None:
    if elements < 2 * _ELEMENTS_A_THREAD:
        kernel(operands, 0, 1, 0)
        return
    available = get_num_threads()
    threads = min(available, elements // _ELEMENTS_A_THREAD)
    claimed = ctypes.c_int64(0)
    counter = ctypes.addressof(claimed)
    if threads > 1 and "torch" in sys.modules and (openmp := _openmp()) is not None:
        # The whole team, because GNU OpenMP ends the threads that a smaller one leaves idle.
        kernel(
            operands, ctypes.cast(openmp.GOMP_parallel, ctypes.c_void_p).value, available, counter
        )
        return

    def work() -> None:
        kernel(operands, 0, threads, ctypes.addressof(claimed))

    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # The interpreter is shutting down, or out of threads.
            for _ in range(threads - 1):
                helpers.append(_pool().submit(work))
        work()
    finally:
        wait([helper for helper in helpers if not helper.cancel()])


@cache
def _pool() -> ThreadPoolExecutor:
    # Threads start only when they are needed, so this is no more than a ceiling.
    return ThreadPoolExecutor(1024, thread_name_prefix="crossent")


@cache
def _openmp() -> ctypes.CDLL | None:
    """GNU OpenMP, if it is already loaded and safe to use."""
    if sys.platform != "linux":
        return None
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return None if flags & _FORKED_WITHOUT_EXEC else library


def _before_fork() -> None:
    # End the team that kernels may have started, or PyTorch itself would hang in the child.
    if _openmp.cache_info().currsize and hasattr(_openmp(), "omp_pause_resource_all"):
        _openmp().omp_pause_resource_all(_OMP_PAUSE_SOFT)  # type: ignore[union-attr]


def _after_fork() -> None:
    _pool.cache_clear()
    _openmp.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
