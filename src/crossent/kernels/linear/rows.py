"""The rows that count. The others are dropped, and cost no matrix product."""

import math
from typing import Any

from crossent.formulas.operands import Array
from crossent.kernels.linear.device import Device


class Rows:
    """Slices count the rows that are kept."""

    def __init__(self, device: Device, shape: tuple[int, ...], counted: Array, count: int) -> None:
        self.device, self.shape, self.total, self.count = device, shape, math.prod(shape), count
        is_all = count == self.total
        self._positions = None if is_all else device.positions(counted.reshape(-1), count)

    def flat(self, array: Array) -> Array:
        """With one row axis."""
        return array.reshape(self.total, *array.shape[len(self.shape) :])

    def index(self, rows: slice) -> Any:
        """Where some kept rows are in a flat array."""
        return rows if self._positions is None else self._positions[rows]

    def kept(self, array: Array) -> Array:
        return self.flat(array) if self._positions is None else self.flat(array)[self._positions]

    def restore(self, kept: Array) -> Array:
        """Per-row values in their places, among zeros."""
        if self._positions is None:
            return kept.reshape((*self.shape, *kept.shape[1:]))
        spread = self.device.zeros((self.total, *kept.shape[1:]), kept.dtype)
        spread[self._positions] = kept
        return spread.reshape((*self.shape, *kept.shape[1:]))
