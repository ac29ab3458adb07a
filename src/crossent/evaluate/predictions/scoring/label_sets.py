"""The targets of multi-label rows, as `[rows, labels]`: shares from 0 to 1, or NaN if ignored."""

import math
from collections.abc import Callable

import numpy as np

from crossent.evaluate.predictions.decide.labels import Labels
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import (
    Floats,
    Integers,
    as_lists,
    factorize,
    factorize_keys,
    parse_number,
)
from crossent.evaluate.tables.names import ClassIndex, as_boolean, normalized, quoted_list
from crossent.evaluate.tables.table import Column, TableBlock


class LabelSets:
    """Reads a column for each label, lists of as many values, or lists of the labels that apply."""

    def __init__(
        self,
        labels: Labels,
        classes: list[str],
        skipped: set[str],
        at: Callable[[Column, int], str],
    ) -> None:
        self._columns, self._classes, self._skipped, self._locate = (
            labels.columns,
            classes,
            skipped,
            at,
        )
        self._index = ClassIndex(classes)
        places = list(map(self._index.find, labels.classes or classes))
        # Labels that are named unlike the scores were given in the same order.
        self._order = np.arange(len(places)) if None in places else np.argsort(np.array(places))
        if len(places) != len(classes) or 1 < len(labels.columns) != len(classes):
            raise ValueError(
                f"{labels.table.name} does not have a column for each of {quoted_list(classes)}"
            )
        self._has_a_value_for_each: bool | None = None

    def __call__(self, block: TableBlock) -> Floats:
        if self._columns[1:]:
            rows = np.arange(block.size)
            found = [
                self._shares(block, c, *factorize(block.cells[c]), rows) for c in self._columns
            ]
            return np.column_stack(found)[:, self._order]
        column, width = self._columns[0], len(self._classes)
        lists = as_lists(block.cells[column])
        if lists.null_count:
            row = lists.is_null().to_pylist().index(True)
            raise ValueError(f"{self._locate(column, block.start + row)}: {column.name!r} is empty")
        texts, places, counts = factorize_keys(lists)
        rows = np.repeat(np.arange(block.size), counts)
        if self._has_a_value_for_each is None:
            are_names = any(
                self._share(x) is None and self._index.find(x) is not None for x in texts
            )
            self._has_a_value_for_each = np.mean(counts == width).item() > 0.5 and not are_names
        if not self._has_a_value_for_each:
            return self._named(block, texts, places, rows)
        for row in np.flatnonzero(counts != width)[:1].tolist():
            problem = f"{column.name!r} has {counts[row]} values, for {width} scores"
            raise ValueError(f"{self._locate(column, block.start + row)}: {problem}")
        return self._shares(block, column, texts, places, rows).reshape(-1, width)

    def _share(self, text: str) -> float | None:
        if normalized(text) in self._skipped:
            return math.nan
        # -1 means no in some files and unknown in others.
        is_word = math.isnan(number := parse_number(text))
        share = as_boolean(text) if is_word else number
        return float(share) if share is not None and 0 <= share <= 1 else None

    def _shares(
        self, block: TableBlock, column: Column, texts: list[str], places: Integers, rows: Integers
    ) -> Floats:
        """The share of each cell, which is `texts[places]` and stands in `rows`."""
        shares = list(map(self._share, texts))
        if None in shares:
            bad = shares.index(None)
            where = self._locate(column, block.start + int(rows[(places == bad).argmax()]))
            raise QuestionError(
                f"{where}: the label {texts[bad]!r} in {column.name!r} is not from 0 to 1",
                choice("if it marks labels that are not known", ignore=[texts[bad]]),
            )
        return np.array(shares)[places]

    def _named(
        self, block: TableBlock, texts: list[str], places: Integers, rows: Integers
    ) -> Floats:
        """Each row lists the names or positions of the labels that apply."""
        column, width = self._columns[0], len(self._classes)
        # The text of an empty list splits into one empty name, which gets a spare last column.
        found = [self._index.find(text) if text else width for text in texts]
        if None in found:
            bad = found.index(None)
            where = self._locate(column, block.start + int(rows[(places == bad).argmax()]))
            raise QuestionError(
                f"{where}: the label {texts[bad]!r} is none of {quoted_list(self._classes)}",
                choice("to list the labels in the predictions' order", classes=...),
            )
        cells = rows * (width + 1) + np.array(found, np.intp)[places]
        counts = np.bincount(cells, minlength=block.size * (width + 1)).reshape(-1, width + 1)
        for row in np.flatnonzero(counts.max(axis=1) > 1)[:1].tolist():
            problem = f"neither lists labels once each, nor has a value for each of {width} scores"
            raise ValueError(
                f"{self._locate(column, block.start + row)}: {column.name!r} {problem}"
            )
        return counts[:, :-1].astype(np.float64)
