"""Which threads run a kernel, safely after `fork` and from several Python threads.

PyTorch's OpenMP threads spin for a while after each operation, and a second set of threads would
fight them for the cores. So where PyTorch has loaded GNU OpenMP, kernels run on its team. GNU
OpenMP hangs in a forked child, though; there, and without PyTorch, they run on a pool.
"""

import ctypes
import operator
import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossent.kernels.cpu.quota import processors_in_quota

if TYPE_CHECKING:
    from crossent.kernels.cpu.pool import Pool

_ELEMENTS_PER_THREAD = 32_768
"""With less work than this, waking a thread takes longer than the work."""

ALONE = (0, 0, 1)
"""The team of the calling thread alone."""

_START = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_JOB = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in the flags of /proc/self/stat.
_OMP_PAUSE_SOFT = 1
_requested: int | None = None
_persistent: Any = (ctypes.c_int64 * 3)()
_quota = cache(processors_in_quota)


def set_num_threads(threads: int | None) -> None:
    """Set how many threads the CPU kernels use.

    Results do not depend on it. Small inputs run on one thread whatever it is.

    Args:
        threads: At least 1, or None to restore the default that `get_num_threads` describes.

    Returns:
        None.

    Raises:
        ValueError: If `threads` is below 1.

    Example:
        >>> set_num_threads(1)
        >>> get_num_threads()
        1
        >>> set_num_threads(None)
    """
    global _requested
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1, or None; got {threads}")
    _requested = None if threads is None else operator.index(threads)
    if _persistent[0]:
        persistent_team()


def get_num_threads() -> int:
    """How many threads the CPU kernels use on large input.

    By default that is the number of processors that this process may run on. It is lowered to its
    container's CPU quota, to `OMP_NUM_THREADS` and to PyTorch's thread count.

    Returns:
        The number given to `set_num_threads`, or else that default.

    Example:
        >>> get_num_threads() >= 1
        True
    """
    if _requested is not None:
        return _requested
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limits = [threads, _quota() or threads, _openmp_limit() or threads]
    if (torch := sys.modules.get("torch")) is not None:
        limits.append(torch.get_num_threads())
    return min(limits)


@cache
def _openmp_limit() -> int | None:
    """`OMP_NUM_THREADS`. It is read once in each process, as OpenMP reads it."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def team_for(elements: int) -> list[int]:
    """The address of a function like `GOMP_parallel`, its last argument, and the thread count."""
    if elements < 2 * _ELEMENTS_PER_THREAD or (available := get_num_threads()) == 1:
        return [*ALONE]
    if "torch" in sys.modules and (start_team := _openmp_start()):
        # It takes the whole team, as GNU OpenMP ends the threads that a smaller one leaves idle.
        return [start_team, 0, available]
    return _from_the_pool(min(available, max_threads_for(elements)))


def run(function: int, data: int, team: Sequence[int]) -> None:
    """Call a compiled function on each thread of a team. It and its one argument are addresses."""
    start_team, last_argument, count = team
    if count == 1:
        _JOB(function)(data)
    else:
        _START(start_team)(function, data, count, last_argument)


def max_threads_for(elements: int) -> int:
    return max(elements // _ELEMENTS_PER_THREAD, 1)


def persistent_team() -> int:
    """The address of three integers like `team_for`'s, for kernels that XLA calls by itself."""
    _persistent[:] = _from_the_pool(get_num_threads())
    return ctypes.addressof(_persistent)


def _from_the_pool(threads: int) -> list[int]:
    pool = _pool()
    pool.grow_to(threads - 1)
    return [pool.start_team, pool.address, threads]


@cache
def _pool() -> "Pool":
    from crossent.kernels.cpu.pool import Pool

    return Pool()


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


@cache
def _openmp_start() -> int | None:
    openmp = _openmp()
    return None if openmp is None else ctypes.cast(openmp.GOMP_parallel, ctypes.c_void_p).value


def _before_fork() -> None:
    # End the team that kernels may have started, or PyTorch itself would hang in the child.
    if _openmp.cache_info().currsize and hasattr(_openmp(), "omp_pause_resource_all"):
        _openmp().omp_pause_resource_all(_OMP_PAUSE_SOFT)  # type: ignore[union-attr]


def _after_fork() -> None:
    for remembered in (_pool, _openmp, _openmp_start, _openmp_limit):
        remembered.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
