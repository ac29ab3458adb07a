"""Numbers for the cells of a text column, looking at each distinct cell once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.sources.base import Texts

_SLOT_BITS = 18
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads keys over the top bits
_UNSET = np.iinfo(np.int32).min


class Encoder:
    """Calls `encode(text, row)` for each new cell, and remembers the answers."""

    def __init__(self, encode: Callable[[str, int], int]) -> None:
        self._encode = encode
        self._known: dict[int, int] = {}
        # A cache in front of `_known` that NumPy can look a whole block up in.
        self._keys = np.zeros(2**_SLOT_BITS, np.uint64)
        self._codes = np.full(2**_SLOT_BITS, _UNSET, np.int32)

    def __call__(self, texts: Texts, start: int) -> NDArray[np.int32]:
        """The codes of a block whose first row is `start`."""
        slots = ((texts.keys * _GOLDEN_RATIO) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        codes: NDArray[np.int32] = self._codes.take(slots)
        missed = np.flatnonzero((self._keys.take(slots) != texts.keys) | (codes == _UNSET))
        if not missed.size:
            return codes

        keys, first, inverse = np.unique(texts.keys[missed], return_index=True, return_inverse=True)
        found = np.empty(len(keys), np.int32)
        for index in np.argsort(first):  # in the file's order, so that an error names the first row
            key, row = int(keys[index]), int(missed[first[index]])
            if key not in self._known:
                self._known[key] = self._encode(texts.text(row), start + row)
            found[index] = self._codes[slots[row]] = self._known[key]
            self._keys[slots[row]] = key
        codes[missed] = found[inverse]
        return codes
