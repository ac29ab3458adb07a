"""Chooses a kernel's layout from the shape and the strides of its full arrays."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from crossent.kernels.cpu.variant import (
    MAX_FEW_CLASSES,
    MAX_MEDIUM_CLASSES,
    MAX_NARROW_CLASSES,
    MAX_PARTS,
)
from crossent.kernels.sizes import joined_axes

_MAX_SHARED_ROWS = 8
_SHORTEST_PART = 16_384


class Strided(NamedTuple):
    """How one full array lies in memory."""

    byte_strides: Sequence[int] | None
    """None if it is not in this machine's byte order."""
    itemsize: int


class Grid(NamedTuple):
    """Full arrays as kernels see them: `[slab, row, class]`."""

    slabs: int
    rows: int
    """The number in each slab."""
    classes: int
    strides: list[tuple[int, int, int]]
    """For each array, in bytes."""
    layout: str

    @classmethod
    def of(cls, shape: Sequence[int], arrays: Sequence[Strided]) -> Self | None:
        """The grid of some arrays that have one shape, or None if no layout takes them."""
        classes = shape[-1]
        if 0 in shape[:-1]:
            return cls(1, 0, classes, [(0, 0, 0)] * len(arrays), "wide")
        strides = [array.byte_strides for array in arrays if array.byte_strides is not None]
        axes = joined_axes(shape[:-1], strides)
        if len(strides) < len(arrays) or len(axes) > 2:
            return None
        while len(axes) < 2:
            axes.insert(0, (1, [0] * len(arrays)))
        (slabs, by_slab), (rows, by_row) = axes
        by_class = [own[-1] for own in strides]
        adjacent = [array.itemsize for array in arrays]
        if not arrays:
            layout = "wide"
        elif by_class == adjacent or classes == 1:
            layout = _layout_of_adjacent(slabs * rows, classes)
        elif by_row == adjacent:
            layout = "column"
        else:
            return None
        return cls(slabs, rows, classes, [*zip(by_slab, by_row, by_class, strict=True)], layout)

    @property
    def parts(self) -> int:
        """Into how many parts the layout "shared" cuts a row: a power of two.

        The number of threads has no say in it, and so cannot change a result.
        """
        most = min(self.classes // _SHORTEST_PART, MAX_PARTS // max(self.slabs * self.rows, 4))
        return 1 << (most.bit_length() - 1)

    @property
    def min_rows(self) -> float:
        """From this number of rows on, contiguous arrays have this same grid but for `rows`."""
        if self.slabs != 1 or self.rows < 2 or self.layout in ("column", "shared"):
            return math.inf
        return _MAX_SHARED_ROWS + 1 if _layout_of_adjacent(1, self.classes) == "shared" else 2


def _layout_of_adjacent(rows: int, classes: int) -> str:
    """The layout for rows whose classes are adjacent in memory."""
    if classes <= MAX_FEW_CLASSES:
        return "few"
    if classes <= MAX_MEDIUM_CLASSES:
        return "narrow" if classes <= MAX_NARROW_CLASSES else "medium"
    return "shared" if rows <= _MAX_SHARED_ROWS and classes >= 2 * _SHORTEST_PART else "wide"
