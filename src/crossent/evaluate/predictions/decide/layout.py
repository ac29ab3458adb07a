"""Which columns hold the predictions, and which class each one is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossent.evaluate.tables.table import Column, first_rows

# The most that rounding is ever taken to explain in a row's sum.
LARGEST_ROUNDING = 0.05


@dataclass(frozen=True)
class Layout:
    """A column a class, one list column, or a lone column for the `positive` of two classes."""

    columns: list[Column]
    classes: list[str]
    positive: int | None = None
    is_named: bool = True
    """Whether the file's own names gave the classes their order."""
    is_true_class: bool = False
    """Whether it is a lone column for each row's own label, and so says nothing of the others."""
    is_multi_label: bool = False

    @property
    def has_fractional_labels(self) -> bool:
        """Whether a label may be a number from 0 to 1: how much of the row is class 1."""
        return self.positive is not None and self.classes == ["0", "1"]


def sum_to_one(columns: Sequence[Column]) -> bool:
    """Whether most of the first rows are distributions. The others are reported when read."""
    head = first_rows(columns)
    head = head[np.isfinite(head).all(axis=1)]
    fits = (head > -1e-3).all(axis=1) & (abs(head.sum(axis=1) - 1) <= LARGEST_ROUNDING)
    return 0 < len(fits) <= 2 * int(fits.sum())


def names_of(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns]
