"""Reading and writing array elements of any stored type, converted in registers."""

from functools import partial
from typing import NamedTuple

import numpy as np

from crossent.kernels.cpu import functions as xp
from crossent.kernels.cpu.processor import Processor
from crossent.kernels.cpu.vectors import (
    FLOAT32,
    INT32,
    DType,
    State,
    Value,
    branch,
    if_then,
    load,
    store,
    where,
)

_UINT16, _FLOAT16 = np.dtype(np.uint16), np.dtype(np.float16)
_CARRIERS = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
_EXPONENT_GAP = (127 - 15) << 23  # Between the exponent biases of float32 and float16.


def raw_type(stored: str) -> DType:
    """The type in which elements of a stored type are loaded and stored, before any conversion."""
    return np.dtype(_CARRIERS.get(stored, stored))


class Storage(NamedTuple):
    """Records the moves of `lanes` consecutive elements, or of only the first `count` of them."""

    processor: Processor
    stored: str
    lanes: int

    @property
    def itemsize(self) -> int:
        return raw_type(self.stored).itemsize

    def read(self, address: Value, count: Value | None = None) -> Value:
        """Read elements in their own type, or in float32 if that has 16 bits."""

        def plain() -> State:
            return {"raw": load(address, raw_type(self.stored), self.lanes)}

        def masked() -> State:
            return {"raw": load(address, raw_type(self.stored), self.lanes, self._mask(count))}

        if count is None or self.processor.has_masks:
            return self._decode(masked()["raw"])
        return self._decode(branch(count >= self.lanes, plain, masked)["raw"])

    def write(self, address: Value, value: Value, count: Value | None = None) -> None:
        raw = self._encode(value.broadcast(self.lanes))

        if count is None or self.processor.has_masks:
            store(address, raw, self._mask(count))
        else:
            if_then(count >= self.lanes, lambda: store(address, raw))
            if_then(count < self.lanes, lambda: self._write_in_pieces(address, raw, count))

    def _write_in_pieces(self, address: Value, raw: Value, count: Value) -> None:
        """Store half a vector, a quarter and so on. AMD's masked AVX store takes some 40 cycles."""
        while raw.lanes > 1:
            half = raw.lanes // 2
            low = raw.shuffle(range(half))
            high = raw.shuffle(range(half, raw.lanes))
            has_half = (count & half) != 0
            if_then(has_half, partial(store, address, low))
            address = address + (count & half) * self.itemsize
            raw = where(has_half, high, low)

    def _mask(self, count: Value | None) -> Value | None:
        return None if count is None else first_lanes(count, self.lanes)

    def _decode(self, raw: Value) -> Value:
        if self.stored == "bool":
            return raw != 0
        if self.stored == "bfloat16":
            return (raw.astype(INT32) << 16).view(FLOAT32)
        if self.stored != "float16":
            return raw
        if self.processor.converts_float16:
            return raw.view(_FLOAT16).astype(FLOAT32)
        bits = raw.astype(INT32)
        size = bits & 0x7FFF
        shifted = (size << 13) + _EXPONENT_GAP
        normal = where(size >= 0x7C00, shifted + _EXPONENT_GAP, shifted).view(FLOAT32)
        magnitude = where(size < 0x0400, size.astype(FLOAT32) * 2.0**-24, normal)
        return where(bits > 0x7FFF, -magnitude, magnitude)

    def _encode(self, value: Value) -> Value:
        if raw_type(self.stored) != _UINT16:
            return value.astype(raw_type(self.stored))
        value = value.astype(FLOAT32)
        bits = value.view(INT32)
        if self.stored == "bfloat16":
            return where(value != value, 0x7FC0, _drop_bits(bits, 16)).astype(_UINT16)
        if self.processor.converts_float16:
            return value.astype(_FLOAT16).view(_UINT16)
        size = xp.abs(value)
        normal = xp.minimum(_drop_bits(size.view(INT32) - _EXPONENT_GAP, 13), 0x7C00)
        # Adding 0.5 leaves a multiple of 2**-24, float16's smallest step, in the low bits.
        subnormal = (size + 0.5).view(INT32) & 0x07FF
        magnitude = where(value != value, 0x7E00, where(size < 2.0**-14, subnormal, normal))
        return (magnitude | ((bits >> 16) & 0x8000)).astype(_UINT16)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to nearest and ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return count.constant(list(range(lanes)), INT32) < xp.minimum(count, lanes).astype(INT32)
