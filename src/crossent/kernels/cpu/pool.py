"""A pool of native threads, which a kernel starts as it would an OpenMP team.

Python's threads would take some 50 us to hand work over, and could not be started without the
interpreter's lock. These wait on Python's portable locks, and never touch the interpreter.
"""

import ctypes
import threading
from typing import Any

from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu import vectors
from crossent.kernels.cpu.library import load_words_function
from crossent.kernels.cpu.structures import Fields, structure
from crossent.kernels.cpu.vectors import INT32, INT64, State, Value, atomic, call, load, only_if

_MOST_HELPERS = 1023
_TRIES = 2000  # Before a thread sleeps: some 50 us, which bridges the passes of one kernel.


_Helper = structure(**dict.fromkeys(("pool", "wake", "is_woken"), ctypes.c_int64))
_Pool = structure(
    **dict.fromkeys(("acquire", "release", "finished", "size"), ctypes.c_int64),
    **dict.fromkeys(("is_busy", "job", "data", "seats", "working"), ctypes.c_int64),
    helpers=_Helper * _MOST_HELPERS,
)


def _read(address: Value) -> Value:
    return load(address, INT64)


def _wait_for(pool: Fields, lock: Value) -> None:
    def attempt(state: State) -> tuple[State, Value]:
        tries = state["tries"] + 1
        acquired = call(_read(pool.acquire), lock, (tries > _TRIES).astype(INT64))
        return {"tries": tries}, acquired.astype(INT32) == 0

    vectors.repeat(lock.builder, {"tries": lock.constant(0)}, attempt)


def _serve(address: Value) -> None:
    helper = Fields(_Helper, address)
    pool = Fields(_Pool, _read(helper.pool))

    def work() -> None:
        call(_read(pool.job), _read(pool.data))
        is_last = atomic("add", pool.working, -1) == 1
        only_if(is_last, lambda: call(_read(pool.release), _read(pool.finished)))

    def turn(state: State) -> tuple[State, Value]:
        _wait_for(pool, _read(helper.wake))
        atomic("xchg", helper.is_woken, 0)
        only_if(atomic("add", pool.seats, -1) > 0, work)
        return state, address != 0

    vectors.repeat(address.builder, {}, turn)


def _start_team(job: Value, data: Value, threads: Value, address: Value) -> None:
    """The caller works too, and never waits for a helper that has not begun."""
    pool = Fields(_Pool, address)

    def wake(index: Value) -> None:
        helper = Fields(_Helper, pool.helpers + index * ctypes.sizeof(_Helper))
        is_asleep = atomic("xchg", helper.is_woken, 1) == 0
        only_if(is_asleep, lambda: call(_read(pool.release), _read(helper.wake)))

    def together() -> None:
        seats = xp.minimum(threads - 1, _read(pool.size))
        for field, value in ((pool.job, job), (pool.data, data), (pool.working, seats + 1)):
            vectors.store(field, value)
        atomic("xchg", pool.seats, seats)
        vectors.each(seats.constant(0), seats, 1, wake)
        call(job, data)
        done = xp.maximum(atomic("xchg", pool.seats, 0), 0) + 1
        others_work = atomic("add", pool.working, -done) != done
        only_if(others_work, lambda: _wait_for(pool, _read(pool.finished)))
        atomic("xchg", pool.is_busy, 0)

    is_free = atomic("xchg", pool.is_busy, 1) == 0
    only_if(is_free, together)
    only_if(~is_free, lambda: call(job, data))


def _python(name: str, returns: Any, *takes: Any) -> Any:
    """A function of Python's stable C interface."""
    return ctypes.PYFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return lock


class Pool:
    def __init__(self) -> None:
        self.start_team, self._serve = (
            load_words_function(_start_team, 4),
            load_words_function(_serve, 1),
        )
        # Helpers outlive the interpreter's objects, so this is never freed.
        allocate = _python("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        self.address: int = allocate(1, ctypes.sizeof(_Pool))
        self._pool, self._growing = _Pool.from_address(self.address), threading.Lock()
        for field in ("acquire", "release"):
            function = _python(f"PyThread_{field}_lock", None)
            setattr(self._pool, field, ctypes.cast(function, ctypes.c_void_p).value)
        self._pool.finished = _held_lock()

    def grow_to(self, helpers: int) -> None:
        """As far as the system allows."""
        if self._pool.size >= helpers:
            return
        start = _python(
            "PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
        )
        with self._growing:
            for helper in self._pool.helpers[self._pool.size : helpers]:
                helper.pool, helper.wake = self.address, _held_lock()
                if start(self._serve, ctypes.addressof(helper)) == -1:
                    return
                self._pool.size += 1
