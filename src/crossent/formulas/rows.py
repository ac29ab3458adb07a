"""Labels, and which rows count.

A row does not count if it is masked, has the ignored label, or has weight 0. It then gives zeros,
whatever it holds.
"""

import math
import operator
from functools import reduce

from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    FIRST_CLASS,
    IGNORE_INDEX,
    LABELS,
    MASK,
    SMOOTHING,
    WEIGHTS,
    Z_LOSS,
    Array,
    Kind,
    Measure,
    ValueType,
)
from crossent.formulas.scopes import Element, Row, cached


@cached
def label(row: Row) -> Array:
    """The label, counted from the first class that the kernel is given."""
    return row[LABELS] - row[FIRST_CLASS] if FIRST_CLASS in row else row[LABELS]


@cached
def is_label(at: Element) -> Array:
    return at.point.is_class(label(at.row))


OUT_OF_RANGE = Measure(
    "out_of_range",
    Kind.PER_ROW,
    ValueType.FLAG,
    value=lambda row: (row[LABELS] < 0) | (row[LABELS] >= row.tile.classes),
)

LABEL_WEIGHT = Measure(
    "label_weight",
    Kind.PER_ROW,
    # A label out of range keeps a weight, so that its NaN shows.
    value=lambda row: row.xp.where(
        row[OUT_OF_RANGE], 1.0, row.tile.pick(CLASS_WEIGHTS, label(row))
    ),
    derivatives={CLASS_WEIGHTS: lambda at: at.xp.astype(is_label(at), at.row.dtype)},
)
"""The class weight of a row's label."""


def unless_out_of_range(row: Row, value: Array) -> Array:
    """`value`, or NaN in a row whose label is no class."""
    return row.xp.where(row[OUT_OF_RANGE], math.nan, value) if LABELS in row else value


def weighs_labels(row: Row) -> bool:
    return CLASS_WEIGHTS in row and LABELS in row


def _conditions(row: Row) -> list[Array]:
    """What must all be true for a row to count."""
    conditions = [row[MASK]] if MASK in row else []
    if IGNORE_INDEX in row:
        conditions.append(row[LABELS] != row[IGNORE_INDEX])
    if WEIGHTS in row:
        conditions.append(row[WEIGHTS] != 0.0)
    # Smoothing and the z-loss still apply to a row whose label has class weight 0.
    if weighs_labels(row) and SMOOTHING not in row and Z_LOSS not in row:
        conditions.append(row[LABEL_WEIGHT] != 0.0)
    return conditions


COUNTED = Measure(
    "counted",
    Kind.PER_ROW,
    ValueType.FLAG,
    value=lambda row: reduce(operator.and_, _conditions(row) or [row.tile.ones() > 0.0]),
)


@cached
def counted(row: Row) -> Array | None:
    """Whether the row counts; or None if no option could leave one out."""
    return row[COUNTED] if COUNTED in row or _conditions(row) else None
