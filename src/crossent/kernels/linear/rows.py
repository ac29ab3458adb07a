"""The rows that count. The others are dropped, and cost no matrix product."""

import math
from typing import Any

from crossent.arrays import is_number
from crossent.formulas.operands import Array, Kind, Operand
from crossent.kernels.linear.device import Device


class Rows:
    """Slices count the rows that are kept."""

    def __init__(self, device: Device, shape: tuple[int, ...], counted: Array, count: int) -> None:
        self.device, self.shape, self.total, self.count = device, shape, math.prod(shape), count
        is_all = count == self.total
        self._positions = None if is_all else device.positions(counted.reshape(-1), count)

    def flat(self, array: Array) -> Array:
        """With one row axis."""
        axes = len(self.shape)
        return array if axes == 1 else array.reshape(self.total, *array.shape[axes:])

    def index(self, rows: slice) -> Any:
        """Where some kept rows are in a flat array."""
        return rows if self._positions is None else self._positions[rows]

    def kept(self, array: Array) -> Array:
        return self.flat(array) if self._positions is None else self.flat(array)[self._positions]

    def of(self, operand: Operand, value: Any) -> Any:
        """An input, for the rows that are kept."""
        if operand.kind is not Kind.PER_ROW or is_number(value):
            return value
        xp = self.device.arrays.xp
        return self.kept(value if value.shape == self.shape else xp.broadcast_to(value, self.shape))

    def restore(self, kept: Array) -> Array:
        """Per-row values in their places, among zeros."""
        spread = kept
        if self._positions is not None:
            spread = self.device.zeros((self.total, *kept.shape[1:]), kept.dtype)
            spread[self._positions] = kept
        return spread if len(self.shape) == 1 else spread.reshape((*self.shape, *kept.shape[1:]))
