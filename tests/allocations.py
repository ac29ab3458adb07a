"""Measures what Python allocates.

`tracemalloc` sees the whole process, in which other threads and the interpreter's own tables
allocate now and then. So no result here rests on a single reading.
"""

import gc
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np


@contextmanager
def tracing():
    gc.freeze()  # A collection would otherwise take seconds, for all the frameworks' objects.
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.unfreeze()


def peak_bytes(call):
    """The memory that a call takes every time, without the compiling of its first run."""
    call()
    peaks = []
    for _ in range(3):
        with tracing():
            call()
            peaks.append(tracemalloc.get_traced_memory()[1])
    return min(peaks)


class Growth:
    """The memory that each turn of a loop leaves behind. The loop must run inside `tracing`."""

    def __init__(self):
        self._held = []

    def note_turn(self):
        gc.collect()
        # CPython keeps the last 4,096 attribute names that were looked up, which looks like a leak.
        sys._clear_type_cache()
        self._held.append(tracemalloc.get_traced_memory()[0])

    @property
    def bytes_per_turn(self):
        return np.median(np.diff(self._held))
