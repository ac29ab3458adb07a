"""How threads are laid over rows and classes.

The number of rows has no say in this, so a new one compiles no new kernel.
"""

from typing import NamedTuple

from crossent.formulas.layers import BLOCK
from crossent.kernels.sizes import ceil_div

VECTOR_BYTES = 16
WARP = 32

DEPTH, STAGES = 64, 4
"""A step of a fused product takes `DEPTH` of the hidden axis, and `STAGES` steps load at once."""
BAND = 8
"""This many blocks of rows are multiplied in a run with one block of classes."""
SHARED_BYTES = 227 << 10
"""The most shared memory that a program may have on an H100."""

_WARPS = 4
"""The warps of a program that has several rows."""
_WARPS_PER_PROCESSOR = 32
_MIN_ITERATIONS, MAX_ITERATIONS = 4, 256
MAX_EXACT_ITERATIONS = 16
"""The bound for a divergence of float32 logits, whose running sums are float32 too."""
_MAX_PARTS = 65_535  # CUDA's limit for a grid's second axis.


class BlockShape(NamedTuple):
    """A program's block is `points` tensors, each of `[rows * strips, width]` logits.

    A row is dealt out to its *strips*. A strip never spans warps, and keeps statistics of its own.
    So warps do not wait for each other until the end of the row, when its strips are merged.
    """

    rows: int
    strips: int
    width: int
    points: int
    warps: int
    vector: int = 1
    """Classes that a thread loads with one instruction."""
    edges: bool = False
    """Whether rows may start or end inside a vector."""
    loops: bool = True
    """Whether a row may be longer than a block."""

    @property
    def classes(self) -> int:
        """The classes of a row that one iteration takes."""
        return self.strips * self.width * self.points


MERGING = BlockShape(rows=_WARPS, strips=WARP, width=1, points=1, warps=_WARPS)
"""For the statistics of parts: a warp a row, and a thread a part."""
ROWS = BlockShape(rows=_WARPS * WARP, strips=1, width=1, points=1, warps=_WARPS)
"""For a program that visits no classes: a thread a row."""
TOTALS = BlockShape(rows=1024, strips=1, width=1, points=1, warps=8)
"""For the programs that add up all rows."""


def for_product(classes: int) -> BlockShape:
    return BlockShape(rows=128, strips=1, width=BLOCK, points=1, warps=8, edges=classes % BLOCK > 0)


def for_adjacent_rows(classes: int, arrays: int) -> BlockShape:
    """The shape for rows that are adjacent in memory, as an image's are: a thread for each row."""
    most = 32 // _ceil_power_of_two(arrays)
    width = min(_ceil_power_of_two(ceil_div(classes, 4)), most // 4)
    points = min(ceil_div(classes, width), 4)
    return BlockShape(_WARPS * WARP, 1, width, points, _WARPS, loops=classes > most)


def for_adjacent_classes(
    classes: int,
    itemsize: int,
    arrays: int,
    *,
    aligned: bool,
    whole_vectors: bool,
    gathers: bool,
    writes: bool,
    is_light: bool,
) -> BlockShape:
    """The shape for rows whose classes are adjacent in memory, of which `arrays` are read.

    `aligned` says that vectors can be loaded, and `whole_vectors` that every row starts and ends
    with a whole one. The kernel `gathers` statistics, or `writes` a full result, or both. With
    `is_light`, it has no costly option.
    """
    vector = VECTOR_BYTES // itemsize if aligned and (whole_vectors or classes > 8 * WARP) else 1
    # A thread holds up to 32 values, which keeps loads in flight without spilling registers.
    max_points = max(min(32 // vector, 8) // _ceil_power_of_two(arrays), 2)
    edges = vector > 1 and not whole_vectors
    lanes = WARP if edges else min(_ceil_power_of_two(ceil_div(classes, vector * max_points)), WARP)
    width = lanes * vector
    points = min(ceil_div(classes, width), max_points)

    # These are the bytes of a row for each warp, and the most warps, that are fastest on an H100.
    if not writes:  # A warp needs enough work to pay for merging its statistics.
        bytes_per_warp = 14 << 10
        most = 8
    elif gathers:  # The rows under way should fit the L2 cache, from which they are read again.
        bytes_per_warp = 2048 * itemsize
        most = 16 if classes >= 1 << 16 else 8
        points *= 2 if is_light and itemsize == 2 and classes > 100_000 else 1
    else:  # With 32 warps a thread has 64 registers, which only the lightest kernels can do with.
        bytes_per_warp = 2 << 10
        most = 32 if is_light else 16
        most = 8 if itemsize == 4 else most
    strips = min(_floor_power_of_two(classes * itemsize // bytes_per_warp), most)
    warps = strips if strips > 1 else _WARPS
    rows = warps * WARP // (lanes * strips)
    return BlockShape(rows, strips, width, points, warps, vector, edges, classes > width * points)


def part_classes(
    shape: BlockShape, classes: int, programs: int, processors: int, max_iterations: int
) -> int:
    """The length of the parts into which rows are cut, so that a few long ones fill the device.

    Very long rows are always cut, which bounds both 32-bit positions and float32 running sums.
    """
    iterations = ceil_div(classes, shape.classes)
    wanted = processors * _WARPS_PER_PROCESSOR // (programs * shape.warps)
    parts = max(min(wanted, iterations // _MIN_ITERATIONS), ceil_div(iterations, max_iterations))
    return ceil_div(iterations, min(parts, _MAX_PARTS)) * shape.classes


def _ceil_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _floor_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
