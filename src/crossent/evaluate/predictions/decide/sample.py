"""What the first rows say of a reading: are the labels the truth, and the classes in order?

A poor fit alone raises no question: it takes a name or another column that offers another reading.
"""

from functools import cached_property

import numpy as np

from crossent.evaluate.predictions.decide.layout import names_of
from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import Floats, Integers, text_of
from crossent.evaluate.tables.names import (
    ClassIndex,
    as_boolean,
    as_number,
    is_bookkeeping,
    is_id,
    is_label,
    is_prediction,
    normalized,
    quoted_list,
    words,
)
from crossent.evaluate.tables.table import Column, first_rows

# Libraries give these names to what a model predicts, and people give them to the truth.
_TRUTH_OR_PREDICTION = {"label", "labels", "class", "result", "outcome", "id"}
# A model that is right in fewer rows than this may just be good.
ROWS_BEYOND_LUCK = 20
_EVEN_ODDS = {"probability": 0.5, "percent": 50, "logit": 0, "log-probability": np.log(0.5)}


class Evidence:
    """The first rows: their scores, and the class that each other column names, or -1."""

    def __init__(self, reading: Reading, request: Request) -> None:
        self.reading, self.request, self.label = reading, request, reading.labels.columns[0]
        self._table, self._layout = reading.table, reading.layout
        self._index, self.even_odds = ClassIndex(self._layout.classes), _EVEN_ODDS[reading.kind]
        self.scores = first_rows(self._layout.columns).clip(-1e9, 1e9)
        labels, order, rows = reading.labels, reading.pairing.order, len(self.scores)
        texts = [*self.label.texts, *[""] * rows][:rows]
        if order is not None and not labels.are_distributions:
            texts = labels.table.all_cells(self.label).take(order[:rows]).to_pylist()
        self.truth = np.where(np.isnan(self.scores).any(axis=1), -1, self._codes(texts))
        self._is_label_assumed = labels.table is reading.table and request.label is None
        self.may_be_predicted = self._is_label_assumed and (
            set(words(self.label.name)) <= _TRUTH_OR_PREDICTION or not is_label(self.label.name)
        )
        self.others = {
            column: self._codes(column.texts)
            for column in reading.unused
            if any(column.texts) and not column.has_fractions and not is_bookkeeping(column.name)
        }
        self.class_columns = [c for c, codes in self.others.items() if np.mean(codes >= 0) > 0.9]

    def _codes(self, cells: list[str]) -> Integers:
        found = {cell: self._index.find_predicted(text_of(cell)) for cell in set(cells)}
        return np.array([-1 if found[cell] is None else found[cell] for cell in cells])

    @cached_property
    def is_never_below_half(self) -> bool:
        return self._table.all_rows_satisfy(
            self._layout.columns, lambda x: ~(x < self.even_odds - 1e-6)
        )

    @property
    def is_lower_for_positive(self) -> bool:
        """Whether a lone column fits the first class better than the second."""
        first, second = (self.scores[self.truth == side, 0] for side in (0, 1))
        return bool(first.size and second.size and second.mean() < first.mean())

    def is_threshold(self, classes: Integers, scores: Floats | None = None) -> bool:
        """Whether `classes` are what the scores predict, at any threshold for a lone column."""
        scores, positive = self.scores if scores is None else scores, self._layout.positive
        if positive is None:
            return bool((scores[np.arange(len(scores)), classes] >= scores.max(axis=1)).all())
        low, high = scores[classes == 1 - positive, 0], scores[classes == positive, 0]
        return bool(np.fmax.reduce(low, initial=-np.inf) <= np.fmin.reduce(high, initial=np.inf))

    def check_label(self) -> None:
        """Labels that follow from the scores may be the model's own, if others are at hand."""
        if not (self._is_label_assumed and self.truth.min() >= 0 and self.is_threshold(self.truth)):
            return
        rivals, columns = list(filter(self._could_be_truth, self.others)), self._layout.columns
        # The first rows are no guide where the file is sorted by score.
        for block in self._table.read(columns, [self.label]) if rivals else ():
            scores = np.column_stack([block.numbers[column] for column in columns])
            if not self.is_threshold(self._codes(block.cells[self.label].to_pylist()), scores):
                return
        if rivals:
            raise QuestionError(
                f"{self._table.name}: {self.label.name!r} is the predicted class in every row",
                *(choice("if that holds the true classes", label=c.name) for c in rivals[:4]),
                choice("if the model is always right", label=self.label.name),
            )

    def _could_be_truth(self, column: Column) -> bool:
        cells, rows = {normalized(text) for text in set(column.texts)}, len(column.texts)
        is_copy = self._table.head_is_complete and np.array_equal(self.others[column], self.truth)
        if is_copy or is_prediction(column.name) or (is_id(column.name) and len(cells) == rows):
            return False
        is_long, has_classes = rows >= ROWS_BEYOND_LUCK, column in self.class_columns
        if self.may_be_predicted:
            width = len(self._layout.classes)
            are_positions = cells <= set(map(str, range(width)))
            return has_classes or are_positions or (is_long and len(cells) == width)
        # Any feature may be 0 or 1, but few hold the classes' own names.
        are_names = all(as_number(cell) is None and as_boolean(cell) is None for cell in cells)
        is_vague = set(words(self.label.name)) <= {"y", "target", "targets"}
        return is_vague and has_classes and (are_names or is_long)

    def check_order(self) -> None:
        """An order of classes that was only assumed must not go against the rest of the file."""
        columns, classes, top = self._layout.columns, self._layout.classes, self.scores.argmax(1)
        for column in (c for c in self.class_columns if is_prediction(c.name) or is_label(c.name)):
            order = dict(pairs := set(zip(top.tolist(), self.others[column].tolist(), strict=True)))
            is_one_to_one = 1 < len(pairs) == len(order) == len(set(order.values()) - {-1})
            if is_one_to_one and any(place != named for place, named in pairs):
                raise QuestionError(
                    f"{self._table.name}: {column.name!r} gives the scores other classes",
                    choice(classes=self._reordered(order)),
                    choice("if it is not this model's", leave_out=[column.name]),
                )
        if self.request.classes or not self._table.has_header:
            return
        truth, keep = self.truth, choice("if the order is right", classes=classes)
        problem = (
            f"{self._table.name}: the labels do not seem to count {quoted_list(names_of(columns))}"
        )
        if len(columns) == 1:
            fits_from_one = np.mean(top == truth - 1) > max(np.mean(top == truth), 0.5)
            labels = (
                self.reading.labels.table.distinct(self.label, 10**6) if fits_from_one else {"0"}
            )
            if 0 not in truth and "0" not in map(normalized, labels):
                from_one = [str(index + 1) for index in range(len(classes))]
                raise QuestionError(
                    f"{problem} from 0", choice("if from 1", classes=from_one), keep
                )
            return
        found = set(truth.tolist()) - {-1}
        order = {int(self.scores[truth == label].mean(axis=0).argmax()): label for label in found}
        sides = [{as_boolean(word) for word in words(c.name)} - {None} for c in columns]
        if len(columns) == 2 and (sides[0] == {True} or False in sides[1]):
            order = {0: 1, 1: 0}
        if len(order) >= len(found) and any(place != label for place, label in order.items()):
            other = choice("for the order that fits", classes=self._reordered(order))
            raise QuestionError(f"{problem} in this order", other, keep)

    def _reordered(self, order: dict[int, int]) -> object:
        """The classes, where column `i` is class `order[i]`; `...` if that leaves a choice."""
        classes = self._layout.classes
        rest = [name for i, name in enumerate(classes) if i not in order.values()]
        names = [classes[order[i]] if i in order else rest[0] for i in range(len(classes))]
        return names if len(rest) < 2 else ...
