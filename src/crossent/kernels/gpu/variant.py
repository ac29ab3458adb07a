"""What a GPU kernel is compiled for."""

from enum import Enum
from typing import NamedTuple

from crossent.formulas.operands import Kind, Operand, ValueType
from crossent.formulas.program import Program
from crossent.formulas.scopes import BY_CLASS
from crossent.kernels.gpu.blocks import BlockShape
from crossent.kernels.gpu.source import BOOL, FLOAT32, FLOAT64, INT64

NUMBER = "number"
TYPES = {
    ValueType.REAL: FLOAT32,
    ValueType.WIDE: FLOAT64,
    ValueType.INDEX: INT64,
    ValueType.FLAG: BOOL,
}


class Role(Enum):
    """What a kernel does with an array. The value starts its parameter's name."""

    INPUT = "given"
    RESULT = "result"
    PARTS = "parts"
    """A statistic's value for each part of a row, or a total's for each row."""


class Slot(NamedTuple):
    """Names one array or number that a kernel takes."""

    operand: Operand
    role: Role = Role.INPUT

    @property
    def name(self) -> str:
        return f"{self.role.value}_{self.operand.name}"

    @property
    def is_full(self) -> bool:
        """Whether it has a value for each class of each row."""
        return self.operand.kind in (BY_CLASS if self.role is Role.RESULT else (Kind.FULL,))

    @property
    def has_rows(self) -> bool:
        return self.is_full or self.role is Role.PARTS or self.operand.kind is Kind.PER_ROW


class Parameter(NamedTuple):
    """What a kernel is compiled to know about one of its arguments."""

    slot: Slot
    stored: str
    """The name of its type in PyTorch, or `NUMBER` for a Python number."""
    adjacent_rows: bool = False
    adjacent_classes: bool = False
    aligned: bool = False
    """Whether its vectors start at the same classes as those of the primary input."""


class TotalsJob(NamedTuple):
    """The job of adding up totals, and giving the scalars that follow."""

    given: frozenset[Operand]


class GpuVariant(NamedTuple):
    """Everything that a kernel is compiled for. Sizes and strides are not part of it."""

    job: Program | TotalsJob
    shape: BlockShape
    axes: int
    """The number of row axes. A block's rows lie along the last."""
    arguments: tuple[Parameter, ...]
    primary: Slot | None
    """The full array whose layout the kernel follows, or the hidden states that it multiplies."""

    @property
    def multiplies(self) -> bool:
        """Whether it is a fused kernel, which makes its logits from a layer."""
        return self.primary is not None and not self.primary.is_full

    def parameters(self) -> list[str]:
        """The names of the integers that follow the arguments: sizes, and each array's strides."""
        strides = [
            f"{argument.slot.name}_stride{axis}"
            for argument in self.arguments
            if argument.stored != NUMBER
            for axis in range(self.axes + 1)
        ]
        return ["classes", "part_classes", *(f"size{axis}" for axis in range(self.axes)), *strides]
