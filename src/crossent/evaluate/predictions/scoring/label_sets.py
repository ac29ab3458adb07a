"""Reads the targets of multi-label rows, in any of the three ways in which files give them."""

import math
from collections.abc import Callable

import numpy as np

from crossent.evaluate.predictions.decide.labels import Labels
from crossent.evaluate.predictions.decide.layout import Layout
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.arrays import as_arrow
from crossent.evaluate.tables.cells import (
    Floats,
    Integers,
    as_lists,
    factorize,
    factorize_keys,
    parse_number,
)
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import ClassIndex, as_boolean, normalized, quoted_list
from crossent.evaluate.tables.table import TableBlock


class LabelSets:
    """Turns a block's labels into `[rows, labels]` of targets from 0 to 1, with NaN if ignored.

    The labels may be a column for each, a list with a value for each, or a list of those that
    apply. `skipped` holds the normalized labels to ignore, and `locate` names a cell's row for a
    message.
    """

    def __init__(
        self,
        labels: Labels,
        layout: Layout,
        skipped: set[str],
        locate: Callable[[Column, int], str],
    ) -> None:
        classes = layout.classes
        self._table, self._columns, self._classes = labels.table, labels.columns, classes
        self._skipped, self._locate = skipped, locate
        self._index = ClassIndex(classes)
        indices = list(map(self._index.find, labels.classes or classes))
        self._order = None
        """For each score, the place of its label. `None` if their names do not tell."""
        if labels.classes and None not in indices:
            self._order = np.argsort(np.array(indices))
        self._unordered = [c for c in (*labels.columns, *layout.columns) if c.is_unordered]
        if len(indices) != len(classes) or len(labels.columns) not in (1, len(classes)):
            raise ValueError(
                f"{labels.table.name} does not have a column for each of {quoted_list(classes)}"
            )
        self._lists_every_label: bool | None = None

    def __call__(self, block: TableBlock) -> Floats:
        if len(self._columns) > 1:
            rows = np.arange(block.size)
            found = [
                self._targets(block, c, *factorize(block.cells[c]), rows) for c in self._columns
            ]
            return self._in_order_of_scores(np.column_stack(found))
        column, width = self._columns[0], len(self._classes)
        if column.class_names_at:  # The table has put such values in one order.
            values = factorize(as_arrow(block.numbers[column].ravel()))
            rows = np.repeat(np.arange(block.size), width)
            targets = self._targets(block, column, *values, rows)
            return self._in_order_of_scores(targets.reshape(-1, width))
        lists = as_lists(block.cells[column])
        if lists.null_count:
            row = lists.is_null().to_pylist().index(True)
            raise ValueError(f"{self._locate(column, block.start + row)}: {column.name!r} is empty")
        texts, codes, counts = factorize_keys(lists)
        rows = np.repeat(np.arange(block.size), counts)
        if self._lists_every_label is None:
            # The first block decides between `[0, 1, 1]` and `["sad", "funny"]` for the whole file.
            are_names = any(
                self._target(x) is None and self._index.find(x) is not None for x in texts
            )
            self._lists_every_label = np.mean(counts == width).item() > 0.5 and not are_names
        if not self._lists_every_label:
            return self._from_names(block, texts, codes, rows)
        if (counts != width).any():
            row = int(np.argmax(counts != width))
            problem = f"{column.name!r} has {counts[row]} values, for {width} scores"
            raise ValueError(f"{self._locate(column, block.start + row)}: {problem}")
        targets = self._targets(block, column, texts, codes, rows)
        return self._in_order_of_scores(targets.reshape(-1, width))

    def _in_order_of_scores(self, targets: Floats) -> Floats:
        """Pair the labels with the scores by name, or else by position if both have an order."""
        if self._order is not None:
            return targets[:, self._order]
        if self._unordered:
            raise QuestionError(
                f"{self._table.name}: {self._unordered[0].name!r} has its classes by name, and "
                "the labels and the scores do not share those names",
                choice("to name the classes of the other, in its order", classes=...),
            )
        return targets

    def _target(self, text: str) -> float | None:
        """Return a cell's target, NaN if it is ignored, or `None` if it is no target."""
        if normalized(text) in self._skipped:
            return math.nan
        # -1 is refused, because it means no in some files and unknown in others.
        is_word = math.isnan(number := parse_number(text))
        target = as_boolean(text) if is_word else number
        return float(target) if target is not None and 0 <= target <= 1 else None

    def _targets(
        self, block: TableBlock, column: Column, texts: list[str], codes: Integers, rows: Integers
    ) -> Floats:
        """Return each cell's target, given its text `texts[codes]` and its row in `rows`."""
        targets = list(map(self._target, texts))
        if None in targets:
            bad = targets.index(None)
            where = self._locate(column, block.start + int(rows[(codes == bad).argmax()]))
            raise QuestionError(
                f"{where}: the label {texts[bad]!r} in {column.name!r} is not from 0 to 1",
                choice("if it marks labels that are not known", ignore=[texts[bad]]),
            )
        return np.array(targets)[codes]

    def _from_names(
        self, block: TableBlock, texts: list[str], codes: Integers, rows: Integers
    ) -> Floats:
        """Return the targets of rows that list the names or indices of the labels that apply."""
        column, width = self._columns[0], len(self._classes)
        # The text of an empty list splits into one empty name, which gets a spare last column.
        found = [self._index.find(text) if text else width for text in texts]
        if None in found:
            bad = found.index(None)
            where = self._locate(column, block.start + int(rows[(codes == bad).argmax()]))
            raise QuestionError(
                f"{where}: the label {texts[bad]!r} is none of {quoted_list(self._classes)}",
                choice("to list the labels in the predictions' order", classes=...),
            )
        cells = rows * (width + 1) + np.array(found, np.intp)[codes]
        counts = np.bincount(cells, minlength=block.size * (width + 1)).reshape(-1, width + 1)
        if (has_repeat := counts.max(axis=1) > 1).any():
            row = int(has_repeat.argmax())
            problem = f"neither lists labels once each, nor has a value for each of {width} scores"
            raise ValueError(
                f"{self._locate(column, block.start + row)}: {column.name!r} {problem}"
            )
        return counts[:, :-1].astype(np.float64)
