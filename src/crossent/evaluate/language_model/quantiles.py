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
    """Keeps values that are not negative in a temporary file, as float32.

    Such values sort as their bits do. One pass counts the upper halves of the bits, and another
    the lower halves of the values that share the upper half of the wanted one.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._has_nan = False

    def add(self, values: NDArray[np.float32]) -> None:
        self._has_nan |= bool(np.isnan(values).any())
        self._file.write(np.where(values > 0, values, 0).astype(np.float32).tobytes())

    def at(self, shares: Sequence[float]) -> list[float]:
        """For each share, the least value that so many do not exceed. All are NaN if any value is.

        Nothing is interpolated, as that gives NaN next to an infinite value.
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
        """How many values have each half or a lower one."""
        counts = np.zeros(_HALF, np.int64)
        for chunk in halves:
            counts += np.bincount(chunk, minlength=_HALF)
        return counts.cumsum()
