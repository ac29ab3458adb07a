"""Linear layers, which stand for the logits that they would make."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from crossent.formulas.operands import Array, Holds, Kind, Measure, Operand, total
from crossent.formulas.rows import COUNTED
from crossent.formulas.scopes import Row, users
from crossent.formulas.sides import P, Q, Side


class Layer(NamedTuple):
    hidden: Operand
    weight: Operand
    bias: Operand
    side: Side

    @classmethod
    def of(cls, prefix: str, side: Side) -> Self:
        factors = (Operand(prefix + name, Kind.LAYER, leads=True) for name in ("hidden", "weight"))
        return cls(next(factors), next(factors), Operand(prefix + "bias", Kind.LAYER), side)

    @property
    def parts(self) -> tuple[Operand, Operand, Operand]:
        return self.hidden, self.weight, self.bias


LAYER, Q_LAYER = Layer.of("", P), Layer.of("q_", Q)

# What the GPU kernels of a fused layer read and write, beside the operands of formulas.

BLOCK = 256
PACKED = Operand("packed", Kind.PACKED)
"""Logits in 16 bits: each one's float16 distance from the peak of its `BLOCK` of classes.

So the likelier a class, the less it is rounded, and a common offset costs no digits.
"""
BLOCK_PEAKS = Operand("block_peaks", Kind.PACKED)
FEWEST_ROWS = Operand("fewest_rows", Kind.SCALAR, Holds.WIDE)
ENOUGH_ROWS = Measure(
    "enough_rows",
    Kind.SCALAR,
    Holds.FLAG,
    value=lambda row: row[total(COUNTED)] >= row[FEWEST_ROWS],
)
"""Given as False, a kernel that would multiply a layer does nothing."""

_AS_LOGITS = {part: layer.side.logits for layer in (LAYER, Q_LAYER) for part in layer.parts}
_AS_LOGITS |= {part.gradient: logits.gradient for part, logits in _AS_LOGITS.items()}


def layers_in(operands: Iterable[Operand]) -> list[Layer]:
    return [layer for layer in (LAYER, Q_LAYER) if layer.hidden in operands]


def as_logits(operands: Iterable[Operand]) -> tuple[Operand, ...]:
    """The same operands as formulas see them."""
    return tuple(
        dict.fromkeys(
            _AS_LOGITS.get(operand, operand)
            for operand in operands
            if operand.kind is not Kind.PICKS
        )
    )


def _steepest(row: Row) -> Array:
    bound = 0.0 * row.tile.ones()
    for side in (P, Q):
        for measure in users(row.given).get(side.z, ()):
            assert measure.steepest is not None, f"{measure} declares no bound on its slope"
            by_z = row.xp.abs(row.tile.ones() * row[measure.gradient]) * measure.steepest(row)
            bound = bound + row.times(side.squeeze, side.stretch(row, by_z))
    # A row that has inf or NaN must not spoil the others.
    return row.xp.where(bound < math.inf, bound, 0.0)


STEEPEST = Measure("steepest", Kind.PER_ROW, value=_steepest)
"""A bound on a row's gradient by any one logit, if no class weight exceeds 1."""
