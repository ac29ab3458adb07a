"""A table's `Column`, and what its first cells say of its type and of its classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from crossent.evaluate.tables import cells
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.names import is_label, naturally_sorted, words

_MOST_NAMED_CLASSES = 10_000


@dataclass(frozen=True, eq=False)
class Column:
    """A column, with its cells in the table's first rows.

    Attributes:
        name: Its name. A member of a struct is named like `probs.cat`.
        position: The index of the file's column, and of the member within it.
        texts: The first cells as text. This is empty for a column of lists.
        numbers: The first cells as `[rows]`, or as `[rows, classes]` for a list column. It is
            `None` if most cells are not numbers.
        epsilon: The machine epsilon of the type in which the numbers are stored.
        classes: For a list column, the class of each item, if the file names them.
        class_names_at: The position of a column that names those classes row by row, in that
            row's order. For objects such as `{"cat": 0.7}` it is this column's own.
        is_unordered: Whether the file gives those classes in no one order, so that a position in
            the list means nothing.
    """

    name: str
    position: tuple[int, int]
    texts: list[str]
    numbers: Floats | None
    epsilon: float
    classes: list[str] | None = None
    class_names_at: tuple[int, int] | None = None
    is_unordered: bool = False

    @property
    def is_list(self) -> bool:
        """Whether each cell is a list of numbers, such as one row's logits."""
        return self.numbers is not None and self.numbers.ndim == 2

    @property
    def width(self) -> int:
        """How many numbers each cell holds."""
        return 1 if self.numbers is None else int(self.numbers[0].size)

    @property
    def is_unique(self) -> bool:
        """Whether no two of the first rows have the same cell."""
        return len(set(self.texts)) == len(self.texts)

    @cached_property
    def has_fractions(self) -> bool:
        """Whether some number is not whole, which tells scores from labels, ids and counts."""
        return self.numbers is not None and bool((abs(np.modf(self.numbers)[0]) > 0).any())


def first_rows(columns: Sequence[Column]) -> Floats:
    """Return the first rows of numeric columns, as `[rows, classes]`."""
    return np.column_stack([column.numbers for column in columns if column.numbers is not None])


def make_column(name: str, position: tuple[int, int], head: pa.Array) -> Column:
    """Make a `Column` from its first cells."""
    width = cells.list_width(head)
    texts = [] if cells.is_list(head.type) or width else list(map(cells.text_of, head.to_pylist()))
    numbers = cells.as_matrix(head, width) if width else cells.as_numbers(head)
    # A few bad cells leave a column numeric, so that they are reported with their rows.
    filled = numbers.size if width else sum(text not in ("", "nan") for text in texts)
    is_numeric = 0 < filled <= 2 * np.count_nonzero(~np.isnan(numbers))
    cell_type = head.type.value_type if cells.is_list(head.type) else head.type
    # Lists of floats are numeric even if they are mostly NaN padding.
    if width and pa.types.is_floating(cell_type):
        is_numeric = True
    precision = np.finfo(f"f{cell_type.byte_width if pa.types.is_floating(cell_type) else 8}")
    values = numbers.astype(np.float64) if is_numeric else None
    column = Column(name, position, texts, values, float(precision.eps))
    if values is not None and width and cells.holds_objects(head):
        return _named_row_by_row(column, position, head, cells.object_keys(head))
    return column


def _named_row_by_row(
    scores: Column, names_at: tuple[int, int], names: pa.Array, classes: list[str]
) -> Column:
    """Return a list column in the order of `classes`, given its first rows' `names`."""
    numbers = cells.sort_by_keys(first_rows([scores]), names, classes)
    return replace(
        scores, numbers=numbers, classes=classes, class_names_at=names_at, is_unordered=True
    )


def with_class_names(columns: list[Column], head: dict[tuple[int, int], pa.Array]) -> list[Column]:
    """Join each list of scores to the list that names its classes row by row, if there is one.

    Hugging Face pipelines give such a pair, `label` and `score`, sorted by score in each row.
    """
    lists = [column for column in columns if cells.is_list(head[column.position].type)]
    lists = [c for c in lists if not pa.types.is_nested(head[c.position].type.value_type)]
    name_lists = [_NameList(c, head[c.position], lists) for c in lists if not c.has_fractions]
    replaced: dict[Column, Column | None] = {}
    """The joined form of each list of scores, and `None` for the names that it has taken in."""
    for scores in (column for column in lists if column.is_list):
        if fitting := [each for each in name_lists if each.may_name(scores)]:
            names = max(fitting, key=lambda each: each.closeness(scores))
            position = names.column.position
            replaced[scores] = _named_row_by_row(scores, position, names.cells, names.classes)
            replaced.setdefault(names.column, None)
    return [found for column in columns if (found := replaced.get(column, column))]


class _NameList:
    """A column of lists without fractions, which may name the classes of a list of scores."""

    def __init__(self, column: Column, head: pa.Array, lists: list[Column]) -> None:
        """`head` has the column's first cells, and `lists` are all the table's list columns."""
        self.column, self.cells, self._words = column, head, words(column.name)
        names = cells.factorize(head.flatten())[0] if column.width < _MOST_NAMED_CLASSES else []
        self.classes = naturally_sorted(names)
        self._is_ranking = not {"label", "labels"}.isdisjoint(self._words)
        """Whether it is named as in a pipeline's output, which is sorted by score in each row."""
        own_name = [word.replace("label", "score") for word in self._words]
        self._own_scores = [
            other
            for other in lists
            if other.has_fractions
            if other.position[0] == column.position[0] or words(other.name) == own_name
        ]

    def may_name(self, scores: Column) -> bool:
        """Whether the items of `scores` could be in this column's order."""
        if scores is self.column:
            return False
        if scores in self._own_scores and scores.position[0] == self.column.position[0]:
            return True
        # A list of whole numbers may be anything, so it takes a name to make it one of classes.
        if self.column.numbers is not None and {"classes", "indices"}.isdisjoint(self._words):
            return False
        if not len(self.classes) == scores.width == cells.list_width(self.cells):
            return False
        if scores in self._own_scores or not self._is_ranking:
            return True
        # A pipeline does not sort the true labels, and may or may not have sorted other scores.
        if is_label(scores.name) or not scores.has_fractions:
            return False
        is_sorted = bool((np.diff(first_rows([scores])) <= 0).all())
        has_one_order = all(row == self.cells[0] for row in self.cells)
        return not self._own_scores or is_sorted or has_one_order

    def closeness(self, scores: Column) -> tuple[bool, int]:
        """A key by which `a_probs` goes with `a_classes`, and not with `b_classes`."""
        return scores in self._own_scores, len({*self._words} & {*words(scores.name)})
