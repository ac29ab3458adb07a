"""What a CPU kernel is compiled for, and the two arrays of 64-bit arguments that it is called with.

A kernel sees each full array as `[slab, row, class]`. A *slab* is a run of rows with one stride,
such as an image of a batch.

The first array, `fixed`, is the same for all calls with one signature. It has the numbers of slabs,
rows, classes and parts of a row, and then the three strides of each full array. The second,
`varying`, has the three results of `threads.team_for`, the address of each array, and each number.
"""

from typing import NamedTuple

from crossent.formulas.operands import Kind, Operand
from crossent.formulas.scopes import BY_CLASS

MAX_FEW_CLASSES = 16
MAX_NARROW_CLASSES = 256
MAX_MEDIUM_CLASSES = 2048
MAX_LONG_CLASSES = 300_000
MAX_PARTS = 256
"""The most parts of all rows together, where a few long rows are shared among threads."""


class ArraySpec(NamedTuple):
    """An array that a kernel reads or writes, and NumPy's name for its stored type."""

    operand: Operand
    stored: str
    uniform: bool = False
    """Whether one value stands for all rows and classes."""


class CpuVariant(NamedTuple):
    """The key of a compiled kernel. It has no strides or sizes, but the class count of "few"."""

    wanted: tuple[Operand, ...]
    given: tuple[Operand, ...]
    arrays: tuple[ArraySpec, ...]
    """The inputs that are read from memory."""
    results: tuple[ArraySpec, ...]
    """All that is wanted but a fault, which the kernel returns."""
    numbers: tuple[Operand, ...]
    dtype: str
    layout: str
    """One of `layouts.LAYOUTS`."""
    classes: int = 0
    needs_64_bit_indices: bool = False
    """Whether class indices need 64 bits."""

    @property
    def matrices(self) -> list[ArraySpec]:
        """The arrays that are `[slab, row, class]`. All others are contiguous."""
        inputs = [
            slot for slot in self.arrays if slot.operand.kind is Kind.FULL and not slot.uniform
        ]
        return inputs + [slot for slot in self.results if slot.operand.kind in BY_CLASS]
