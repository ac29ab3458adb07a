"""A table's first rows as one reading sees them, which the checks for ambiguity examine."""

from functools import cached_property

import numpy as np

from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.tables.cells import Floats, Integers, text_of
from crossent.evaluate.tables.column import first_rows
from crossent.evaluate.tables.names import ClassIndex, is_bookkeeping, is_label, words

ROWS_BEYOND_LUCK = 20
"""A pattern that holds in fewer rows than this may be chance."""

# Libraries give these names to what a model predicts, and people give them to the truth.
_TRUTH_OR_PREDICTION = {"label", "labels", "class", "result", "outcome", "id"}
_EVEN_ODDS = {"probability": 0.5, "percent": 50, "logit": 0, "log-probability": np.log(0.5)}


class RowSample:
    """The scores and labels of the first rows, and what the unused columns say about them.

    Attributes:
        scores: The scores, as `[rows, columns]`.
        even_odds: The score that stands for a probability of one half.
        label: The column of labels.
        truth: The index of each row's label among the classes. It is -1 where the label is no
            class or a score is missing.
        is_label_assumed: Whether the label column was found by a rule, and not given by the user.
        label_may_be_prediction: Whether it was, and its name would also suit a model's output.
        unused: For each unused column of words or whole numbers, the index of the class that each
            of its cells names, or -1.
        class_columns: Those of the unused columns in which nearly every cell names a class.
    """

    def __init__(self, reading: Reading, request: Request) -> None:
        self.reading, self.request = reading, request
        self.table, self.layout = reading.table, reading.layout
        self._index = ClassIndex(self.layout.classes)
        self.scores = first_rows(self.layout.columns).clip(-1e9, 1e9)
        self.even_odds = _EVEN_ODDS[reading.kind]
        self.label = reading.labels.columns[0]
        lacks_score = np.isnan(self.scores).any(axis=1)
        self.truth = np.where(lacks_score, -1, self.class_indices(self._label_cells()))

        self.is_label_assumed = reading.labels.table is reading.table and request.label is None
        has_either_name = set(words(self.label.name)) <= _TRUTH_OR_PREDICTION
        self.label_may_be_prediction = self.is_label_assumed and (
            has_either_name or not is_label(self.label.name)
        )
        self.unused = {
            column: self.class_indices(column.texts)
            for column in reading.unused
            if any(column.texts) and not column.has_fractions and not is_bookkeeping(column.name)
        }
        self.class_columns = [c for c, found in self.unused.items() if np.mean(found >= 0) > 0.9]

    def _label_cells(self) -> list[str]:
        """Return a label for each of the first rows, with "" where there is none to be had."""
        labels, order, rows = self.reading.labels, self.reading.pairing.order, len(self.scores)
        if order is not None and not labels.are_distributions:
            joined: list[str] = labels.table.all_cells(self.label).take(order[:rows]).to_pylist()
            return joined
        cells = self.label.texts[:rows]
        return cells + [""] * (rows - len(cells))

    def class_indices(self, cells: list[str]) -> Integers:
        """Return the index of the class that each cell names, or -1 if it names none."""
        found = {cell: self._index.find_predicted(text_of(cell)) for cell in set(cells)}
        return np.array([-1 if found[cell] is None else found[cell] for cell in cells])

    @cached_property
    def is_never_below_half(self) -> bool:
        """Whether every score in the whole table stands for a probability of one half or more."""
        lowest = self.even_odds - 1e-6
        return self.table.all_rows_satisfy(self.layout.columns, lambda x: ~(x < lowest))

    @property
    def is_lower_for_positive(self) -> bool:
        """Whether a single column's mean is lower in rows of the second class than of the first."""
        first, second = (self.scores[self.truth == index, 0] for index in (0, 1))
        return bool(first.size and second.size and second.mean() < first.mean())

    def follows_scores(self, classes: Integers, scores: Floats | None = None) -> bool:
        """Whether `classes` are just what the scores predict, by default those of the first rows.

        With several columns that is each row's top class. With a single column, it is enough that
        some threshold separates the two classes.
        """
        if scores is None:
            scores = self.scores
        if (positive := self.layout.positive) is None:
            return bool((scores[np.arange(len(scores)), classes] >= scores.max(axis=1)).all())
        highest_negative = np.fmax.reduce(scores[classes == 1 - positive, 0], initial=-np.inf)
        lowest_positive = np.fmin.reduce(scores[classes == positive, 0], initial=np.inf)
        return bool(highest_negative <= lowest_positive)
