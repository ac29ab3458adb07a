"""How threads are laid over rows and classes. The row count has no say, so it compiles nothing."""

from typing import NamedTuple

from crossent.formulas.layers import BLOCK

VECTOR_BYTES = 16
WARP = 32

DEPTH, STAGES = 64, 4
"""Of the hidden axis, how much a step of a product takes; and how many steps are being loaded."""
BAND = 8
"""The blocks of rows whose products with one block of classes are made in a run."""
SHARED_BYTES = 227 << 10
"""The most shared memory that a program may have on an H100."""

_WARPS = 4
"""Of a program that has several rows."""
_WARPS_A_PROCESSOR = 32
_FEWEST_TURNS, MOST_TURNS = 4, 256
MOST_EXACT_TURNS = 16
"""Of a divergence of float32 logits, whose running sums are float32 too."""
_MOST_PARTS = 65_535  # CUDA's limit for a grid's second axis.


class Shape(NamedTuple):
    """A program's block is `points` tensors of `[rows * strips, width]` classes.

    A strip never spans warps, and keeps statistics of its own. So warps do not wait for each
    other until the end of the row, when its strips are merged.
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
        return self.strips * self.width * self.points


MERGING = Shape(rows=_WARPS, strips=WARP, width=1, points=1, warps=_WARPS)
"""For the statistics of parts: a warp a row, and a thread a part."""
ROWS = Shape(rows=_WARPS * WARP, strips=1, width=1, points=1, warps=_WARPS)
"""For a program that visits no classes: a thread a row."""
TOTALS = Shape(rows=1024, strips=1, width=1, points=1, warps=8)
"""For the programs that add up all rows."""


def for_product(classes: int) -> Shape:
    return Shape(rows=128, strips=1, width=BLOCK, points=1, warps=8, edges=classes % BLOCK > 0)


def for_adjacent_rows(classes: int, arrays: int) -> Shape:
    """A thread a row, as for the channels of an image."""
    most = 32 // _power_above(arrays)
    width = min(_power_above(_ceil(classes, 4)), most // 4)
    points = min(_ceil(classes, width), 4)
    return Shape(_WARPS * WARP, 1, width, points, _WARPS, loops=classes > most)


def for_adjacent_classes(
    classes: int,
    itemsize: int,
    arrays: int,
    *,
    aligned: bool,
    whole: bool,
    gathers: bool,
    fills: bool,
    light: bool,
) -> Shape:
    """`aligned`: vectors can be loaded. `whole`: every row starts and ends with a whole one.

    The kernel `gathers` statistics, or `fills` a result, or both. `light`: it has no costly option.
    """
    vector = VECTOR_BYTES // itemsize if aligned and (whole or classes > 8 * WARP) else 1
    # A thread holds up to 32 values, which keeps loads in flight without spilling registers.
    most_points = max(min(32 // vector, 8) // _power_above(arrays), 2)
    edges = vector > 1 and not whole
    lanes = WARP if edges else min(_power_above(_ceil(classes, vector * most_points)), WARP)
    width = lanes * vector
    points = min(_ceil(classes, width), most_points)

    # A row's bytes for each warp, and the most warps: the fastest on an H100.
    if not fills:  # Enough work to pay for merging the warps' statistics.
        share, most = 14 << 10, 8
    elif gathers:  # The rows under way should fit the L2 cache, from which they are read again.
        share, most = 2048 * itemsize, 16 if classes >= 1 << 16 else 8
        points *= 2 if light and itemsize == 2 and classes > 100_000 else 1
    else:  # With 32 warps a thread has 64 registers, which only the lightest kernels can do with.
        share, most = 2 << 10, 8 if itemsize == 4 else 32 if light else 16
    strips = min(_power_below(classes * itemsize // share), most)
    warps = strips if strips > 1 else _WARPS
    rows = warps * WARP // (lanes * strips)
    return Shape(rows, strips, width, points, warps, vector, edges, classes > width * points)


def part_classes(
    shape: Shape, classes: int, programs: int, processors: int, most_turns: int
) -> int:
    """The length of the parts into which rows are cut, so that a few long ones fill the device.

    Very long rows are always cut, which bounds both 32-bit positions and float32 running sums.
    """
    turns = _ceil(classes, shape.classes)
    wanted = processors * _WARPS_A_PROCESSOR // (programs * shape.warps)
    parts = max(min(wanted, turns // _FEWEST_TURNS), _ceil(turns, most_turns))
    return _ceil(turns, min(parts, _MOST_PARTS)) * shape.classes


def _ceil(total: int, step: int) -> int:
    return -(-total // step)


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _power_below(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
