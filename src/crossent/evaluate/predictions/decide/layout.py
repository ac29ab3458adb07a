"""The `Layout`, which says which columns hold the scores and which class each one is for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossent.evaluate.tables.column import Column, first_rows

LARGEST_ROUNDING = 0.05
"""The furthest from 1 that a row of probabilities may sum and still count as rounded."""


@dataclass(frozen=True)
class Layout:
    """Where the scores are: in a column for each class, in one list column, or in a single column.

    A single column holds one number for each row, and so can score only two classes.
    """

    columns: list[Column]
    classes: list[str]
    """The names of the classes, in the order of the scores."""
    positive: int | None = None
    """For a single column, the index of the class that it scores. Otherwise `None`."""
    is_named: bool = True
    """Whether names in the file tie the scores to the classes. If not, that is only assumed."""
    is_true_class: bool = False
    """Whether a single column holds the probability of each row's own label."""
    is_multi_label: bool = False
    """Whether each score answers a yes-or-no question of its own."""

    @property
    def has_fractional_labels(self) -> bool:
        """Whether a label may be a number from 0 to 1: how much of the row is class 1."""
        return self.positive is not None and self.classes == ["0", "1"]


def sum_to_one(columns: Sequence[Column]) -> bool:
    """Whether at least half of the columns' first rows are probability distributions.

    A few damaged rows must not change the reading. Scoring reports them by their number.
    """
    head = first_rows(columns)
    head = head[np.isfinite(head).all(axis=1)]
    is_distribution = (head > -1e-3).all(axis=1) & (abs(head.sum(axis=1) - 1) <= LARGEST_ROUNDING)
    return len(head) > 0 and bool(is_distribution.mean() >= 0.5)


def names_of(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns]
