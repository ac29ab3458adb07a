"""Exact quantiles of more values than memory should hold."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HALF_BITS = 16
_HALF = 1 << _HALF_BITS
_CHUNK_BYTES = 1 << 20


class Quantiles:
    """Keeps values that are not negative in a temporary file, as float32, and selects by radix.

    Such floats sort as their bits do. One pass counts the upper 16 bits of all values, which gives
    those of the wanted one. Another counts the lower 16 bits of the values that share them.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._has_nan = False

    def add(self, values: NDArray[np.float32]) -> None:
        self._has_nan |= bool(np.isnan(values).any())
        self._file.write(np.where(values > 0, values, 0).astype(np.float32).tobytes())

    def at(self, shares: Sequence[float]) -> list[float]:
        """Return, for each share, the least value that this share of the values does not exceed.

        Nothing is interpolated, as that gives NaN next to an infinite value. If any value is NaN,
        so are all results.
        """
        if self._has_nan:
            return [math.nan] * len(shares)
        upper = self._counts(bits >> _HALF_BITS for bits in self._chunks())
        found = []
        for share in shares:
            rank = max(math.ceil(share * upper[-1]), 1)
            high = int(np.searchsorted(upper, rank))
            lower = self._counts(b[b >> _HALF_BITS == high] % _HALF for b in self._chunks())
            low = int(np.searchsorted(lower, rank - (upper[high - 1] if high else 0)))
            found.append(float(np.uint32(high * _HALF + low).view(np.float32)))
        return found

    def close(self) -> None:
        self._file.close()

    def _chunks(self) -> Iterator[NDArray[np.uint32]]:
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_BYTES):
            yield np.frombuffer(chunk, np.uint32)

    @staticmethod
    def _counts(halves: Iterator[NDArray[Any]]) -> NDArray[np.int64]:
        """Return the cumulative counts of 16-bit values."""
        counts = np.zeros(_HALF, np.int64)
        for chunk in halves:
            counts += np.bincount(chunk, minlength=_HALF)
        return counts.cumsum()
