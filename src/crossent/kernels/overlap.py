"""Finds the inputs that a kernel would overwrite before it has read them.

Kernels read each element before they write the same one. So `out` may be a full input itself,
which is how a softmax or a gradient is made in place. Any other overlap needs a copy of the input.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from crossent.arrays import is_number
from crossent.formulas.operands import Array, Kind, Operand, Values


class _Extent(NamedTuple):
    """The bytes that an array's elements lie among."""

    offset: int
    """From the array's address to the first of them. Only reversed axes make it other than 0."""
    length: int | None
    """None if the array has no gaps. Its `nbytes` then serves, for any number of rows."""


def _extent_of(array: Array, byte_strides: Sequence[int]) -> _Extent:
    spans = [(size - 1) * stride for size, stride in zip(array.shape, byte_strides, strict=True)]
    length = sum(map(abs, spans)) + array.itemsize
    offset = sum(span for span in spans if span < 0)
    return _Extent(offset, None if length == array.nbytes else length)


class OverlapCheck:
    """Made once for some layouts, so that the check of each call only compares addresses."""

    def __init__(
        self,
        inputs: Values,
        out: Array,
        address: Callable[[Array], int],
        byte_strides: Callable[[Array], Sequence[int]],
    ) -> None:
        def layout(array: Array) -> object:
            return array.itemsize, array.shape, byte_strides(array)

        self._address = address
        self._out = _extent_of(out, byte_strides(out))
        self._inputs: list[tuple[Operand, _Extent, bool]] = []
        for operand, array in inputs.items():
            if not is_number(array):
                may_be_out = operand.kind in (Kind.FULL, Kind.PACKED) and layout(array) == layout(
                    out
                )
                self._inputs.append((operand, _extent_of(array, byte_strides(array)), may_be_out))

    def inputs_to_copy(self, inputs: Values, out: Array) -> list[Operand]:
        """The inputs that share memory with `out`, other than by being the same array."""
        out_start = self._address(out) + self._out.offset
        out_end = out_start + (self._out.length or out.nbytes)
        found = []
        for operand, extent, may_be_out in self._inputs:
            array = inputs[operand]
            if may_be_out and array is out:  # This common case needs no address.
                continue
            start = self._address(array) + extent.offset
            overlaps = start < out_end and out_start < start + (extent.length or array.nbytes)
            if overlaps and not (may_be_out and start == out_start) and 0 not in out.shape:
                found.append(operand)
        return found
