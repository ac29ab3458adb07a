"""Huge pages for large results, as NumPy asks for its own.

Faulting in small pages takes several times as long as the kernel that fills them.
"""

import ctypes
import math
import mmap
import sys
from typing import Any

MIN_BYTES = 4 << 20 if sys.platform == "linux" else math.inf
"""From this size on they are worthwhile."""

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def _advice(address: Any, size: int) -> tuple[Any, int, int]:
    """The arguments of `madvise` for the whole pages among some bytes."""
    page = mmap.PAGESIZE
    return (address + (page - 1)) & -page, (size - page) & -page, mmap.MADV_HUGEPAGE


def request(address: int, size: int) -> None:
    """Ask for huge pages for memory that has not been touched yet."""
    _madvise(*_advice(address, size))


def record_request(address: Any, size: int) -> None:
    """Record the same request in a kernel's code, if it is worthwhile."""
    from crossent.kernels.cpu.vectors import call

    if size >= MIN_BYTES:
        call(
            address.constant(ctypes.cast(_madvise, ctypes.c_void_p).value), *_advice(address, size)
        )
