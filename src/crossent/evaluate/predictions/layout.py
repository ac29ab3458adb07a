"""Which columns hold the predictions, and which class each one is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossent.evaluate.predictions.sources.base import Column, Floats

# The most that rounding is ever taken to explain in a row's sum.
LARGEST_ROUNDING = 0.05


@dataclass(frozen=True)
class Layout:
    """A column a class, one list column, or one column for the `positive` of two classes."""

    columns: list[Column]
    classes: list[str]
    positive: int | None = None
    fractional: bool = False
    """Whether a label is a number from 0 to 1: how much of the row is class 1."""


def first_rows(columns: Sequence[Column]) -> Floats:
    """The first rows of numeric columns, as `[rows, classes]`."""
    return np.column_stack([column.numbers for column in columns if column.numbers is not None])


def sum_to_one(columns: Sequence[Column]) -> bool:
    """Whether most of the first rows are distributions. The others are reported when read."""
    head = first_rows(columns)
    head = head[np.isfinite(head).all(axis=1)]
    fits = (head >= 0).all(axis=1) & (abs(head.sum(axis=1) - 1) <= LARGEST_ROUNDING)
    return 0 < len(fits) <= 2 * int(fits.sum())
