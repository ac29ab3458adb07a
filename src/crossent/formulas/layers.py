"""The operands of linear layers. Formulas never see them, but only the logits that they make."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from crossent.formulas.operands import Array, Kind, Measure, Operand, ValueType, total
from crossent.formulas.rows import COUNTED
from crossent.formulas.scopes import Row, consumers
from crossent.formulas.sides import P, Q, Side


class Layer(NamedTuple):
    """The operands of `hidden @ weight.T + bias`, and the side whose logits that is."""

    hidden: Operand
    weight: Operand
    bias: Operand
    side: Side

    @classmethod
    def of(cls, prefix: str, side: Side) -> Self:
        return cls(
            hidden=Operand(f"{prefix}hidden", Kind.LAYER, is_primary=True),
            weight=Operand(f"{prefix}weight", Kind.LAYER, is_primary=True),
            bias=Operand(f"{prefix}bias", Kind.LAYER),
            side=side,
        )

    @property
    def parts(self) -> tuple[Operand, Operand, Operand]:
        return self.hidden, self.weight, self.bias


LAYER, Q_LAYER = Layer.of("", P), Layer.of("q_", Q)

# The GPU kernels of a fused layer also read and write the following operands.

BLOCK = 256
"""The number of classes that one block of a fused kernel's matrix product has."""
PACKED = Operand("packed", Kind.PACKED)
"""Logits in 16 bits: each one's float16 distance from the peak of its `BLOCK` of classes.

So the likelier a class, the less it is rounded, and a common offset costs no digits.
"""
BLOCK_PEAKS = Operand("block_peaks", Kind.PACKED)
MIN_ROWS = Operand("min_rows", Kind.SCALAR, ValueType.WIDE)
ENOUGH_ROWS = Measure(
    "enough_rows",
    Kind.SCALAR,
    ValueType.FLAG,
    value=lambda row: row[total(COUNTED)] >= row[MIN_ROWS],
)
"""Whether at least `MIN_ROWS` rows count.

A fused kernel that is given False does nothing, so it can be queued before the host knows the
answer.
"""

_AS_LOGITS = {part: layer.side.logits for layer in (LAYER, Q_LAYER) for part in layer.parts}
_AS_LOGITS |= {part.gradient: logits.gradient for part, logits in _AS_LOGITS.items()}


def layers_in(operands: Iterable[Operand]) -> list[Layer]:
    """The one or two layers among some operands."""
    return [layer for layer in (LAYER, Q_LAYER) if layer.hidden in operands]


def as_logits(operands: Iterable[Operand]) -> tuple[Operand, ...]:
    """The same operands as formulas see them: each part of a layer is replaced by its logits."""
    return tuple(
        dict.fromkeys(
            _AS_LOGITS.get(operand, operand)
            for operand in operands
            if operand.kind is not Kind.PICKS
        )
    )


def _gradient_bound(row: Row) -> Array:
    bound = 0.0 * row.tile.ones()
    for side in (P, Q):
        for measure in consumers(row.given).get(side.z, ()):
            assert measure.gradient_bound is not None, f"{measure} declares no gradient_bound"
            by_z = row.xp.abs(row.tile.ones() * row[measure.gradient]) * measure.gradient_bound(row)
            bound = bound + row.times(side.inverse_cap, side.times_scale(row, by_z))
    # A row that has inf or NaN must not spoil the others.
    return row.xp.where(bound < math.inf, bound, 0.0)


GRADIENT_BOUND = Measure("gradient_bound", Kind.PER_ROW, value=_gradient_bound)
"""A bound on the size of a row's gradient at any one logit, if no class weight exceeds 1."""
