"""A pool of native threads, which a kernel starts as it would an OpenMP team.

Python's threads would take some 50 us to hand work over, and could not be started without the
interpreter's lock. These wait on Python's portable locks, and never touch the interpreter.
"""

import ctypes
import threading
from typing import Any

from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu import vectors
from crossent.kernels.cpu.library import load_integer_function
from crossent.kernels.cpu.structures import StructFields, structure
from crossent.kernels.cpu.vectors import INT32, INT64, State, Value, atomic, call, if_then, load

_MAX_HELPERS = 1023
_TRIES = 2000
"""A thread tries a lock this often before it sleeps: some 50 us, which bridges two passes."""


# `acquire` and `release` are the addresses of Python's lock functions. `open_places` counts the
# helpers that may still join a job, and `working` those that have not finished, with the caller.
_Helper = structure(**dict.fromkeys(("pool", "wake", "is_woken"), ctypes.c_int64))
_Pool = structure(
    **dict.fromkeys(("acquire", "release", "finished", "size"), ctypes.c_int64),
    **dict.fromkeys(("is_busy", "job", "data", "open_places", "working"), ctypes.c_int64),
    helpers=_Helper * _MAX_HELPERS,
)


def _read(address: Value) -> Value:
    return load(address, INT64)


def _wait_for(pool: StructFields, lock: Value) -> None:
    """Record a spin on a lock, which turns into sleep after `_TRIES`."""

    def attempt(state: State) -> tuple[State, Value]:
        tries = state["tries"] + 1
        acquired = call(_read(pool.acquire), lock, (tries > _TRIES).astype(INT64))
        return {"tries": tries}, acquired.astype(INT32) == 0

    vectors.do_while(lock.builder, {"tries": lock.constant(0)}, attempt)


def _serve(address: Value) -> None:
    """Record a helper thread's endless loop: wake, and join the job if it has a place left."""
    helper = StructFields(_Helper, address)
    pool = StructFields(_Pool, _read(helper.pool))

    def work() -> None:
        call(_read(pool.job), _read(pool.data))
        is_last = atomic("add", pool.working, -1) == 1
        if_then(is_last, lambda: call(_read(pool.release), _read(pool.finished)))

    def iteration(state: State) -> tuple[State, Value]:
        _wait_for(pool, _read(helper.wake))
        atomic("xchg", helper.is_woken, 0)
        if_then(atomic("add", pool.open_places, -1) > 0, work)
        return state, address != 0

    vectors.do_while(address.builder, {}, iteration)


def _start_team(job: Value, data: Value, threads: Value, address: Value) -> None:
    """Record a function like `GOMP_parallel`, which runs `job(data)` on several threads.

    The caller works too, and never waits for a helper that has not begun. If another caller has the
    pool, this one works alone.
    """
    pool = StructFields(_Pool, address)

    def wake(index: Value) -> None:
        helper = StructFields(_Helper, pool.helpers + index * ctypes.sizeof(_Helper))
        is_asleep = atomic("xchg", helper.is_woken, 1) == 0
        if_then(is_asleep, lambda: call(_read(pool.release), _read(helper.wake)))

    def together() -> None:
        open_places = xp.minimum(threads - 1, _read(pool.size))
        for field, value in ((pool.job, job), (pool.data, data), (pool.working, open_places + 1)):
            vectors.store(field, value)
        atomic("xchg", pool.open_places, open_places)
        vectors.for_range(open_places.constant(0), open_places, 1, wake)
        call(job, data)
        done = xp.maximum(atomic("xchg", pool.open_places, 0), 0) + 1
        others_work = atomic("add", pool.working, -done) != done
        if_then(others_work, lambda: _wait_for(pool, _read(pool.finished)))
        atomic("xchg", pool.is_busy, 0)

    is_free = atomic("xchg", pool.is_busy, 1) == 0
    if_then(is_free, together)
    if_then(~is_free, lambda: call(job, data))


def _python(name: str, returns: Any, *takes: Any) -> Any:
    """A function of Python's stable C interface."""
    return ctypes.PYFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return lock


class Pool:
    def __init__(self) -> None:
        self.start_team = load_integer_function(_start_team, 4)
        self._serve = load_integer_function(_serve, 1)
        # Helpers outlive the interpreter's objects, so this is never freed.
        allocate = _python("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        self.address: int = allocate(1, ctypes.sizeof(_Pool))
        self._pool = _Pool.from_address(self.address)
        self._growing = threading.Lock()
        for field in ("acquire", "release"):
            function = _python(f"PyThread_{field}_lock", None)
            setattr(self._pool, field, ctypes.cast(function, ctypes.c_void_p).value)
        self._pool.finished = _held_lock()

    def grow_to(self, helpers: int) -> None:
        """Start threads until there are this many helpers, as far as the system allows."""
        if self._pool.size >= helpers:
            return
        start = _python(
            "PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
        )
        with self._growing:
            for helper in self._pool.helpers[self._pool.size : helpers]:
                helper.pool = self.address
                helper.wake = _held_lock()
                if start(self._serve, ctypes.addressof(helper)) == -1:
                    return
                self._pool.size += 1
