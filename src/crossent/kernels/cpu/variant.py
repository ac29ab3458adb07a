"""What a CPU kernel is compiled for, and the two blocks of 64-bit words that it is called with.

The first block is the same for all calls with one signature: slabs, rows, classes and parts, and
then the three strides of each full array. The second has the three words of `threads.team_for`,
the address of each array, and each number.
"""

from typing import NamedTuple

from crossent.formulas.operands import Kind, Operand
from crossent.formulas.scopes import BY_CLASS

MOST_FEW_CLASSES = 16
MOST_NARROW_CLASSES = 256
MOST_MEDIUM_CLASSES = 2048
MOST_LONG_CLASSES = 300_000
MOST_PARTS = 256
"""Of all rows together, where a few long ones are shared among threads."""


class Slot(NamedTuple):
    operand: Operand
    stored: str
    uniform: bool = False
    """Whether one value stands for all rows and classes."""


class Variant(NamedTuple):
    """Strides are not part of it, nor are sizes, except for the class count of the layout "few"."""

    wanted: tuple[Operand, ...]
    given: tuple[Operand, ...]
    arrays: tuple[Slot, ...]
    """The inputs that are read from memory."""
    results: tuple[Slot, ...]
    """All that is wanted but a fault, which the kernel returns."""
    numbers: tuple[Operand, ...]
    dtype: str
    layout: str
    classes: int = 0
    long_rows: bool = False
    """Whether class indices need 64 bits."""

    @property
    def matrices(self) -> list[Slot]:
        """The arrays that are `[slab, row, class]`. All others are contiguous."""
        inputs = [
            slot for slot in self.arrays if slot.operand.kind is Kind.FULL and not slot.uniform
        ]
        return inputs + [slot for slot in self.results if slot.operand.kind in BY_CLASS]
