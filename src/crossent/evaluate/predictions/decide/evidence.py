"""Holds a reading against everything else in the file, and asks where that speaks for another.

A poor fit alone is never evidence: it takes a name or another column that offers a better story.
"""

import numpy as np

from crossent.evaluate.predictions.decide.binary import (
    NO_TOP_1,
    is_top,
    telling_words,
    which_class,
)
from crossent.evaluate.predictions.decide.layout import names_of
from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import Question, choice
from crossent.evaluate.tables.cells import Integers, text_of
from crossent.evaluate.tables.names import (
    ClassIndex,
    as_number,
    fold,
    is_id,
    is_label,
    is_prediction,
    is_score,
    listing,
    polarity,
    words,
)
from crossent.evaluate.tables.table import Column, first_rows

# Libraries give these names to what a model predicts, and people give them to the truth.
_TWO_FACED = {"label", "labels", "class", "result", "outcome", "id"}
_BOOKKEEPING = {"fold", "split", "epoch", "seed", "run", "weight"}
# A model that is right in fewer rows than this may just be good.
_ROWS_BEYOND_LUCK = 20
_EVEN_ODDS = {"probability": 0.5, "percent": 50, "logit": 0, "log-probability": np.log(0.5)}


class Evidence:
    """The first rows: their scores, and the classes that each column names."""

    def __init__(self, reading: Reading, request: Request) -> None:
        self._reading, self._request = reading, request
        self._table, self._layout = reading.table, reading.layout
        self._label, self._classes = reading.labels.columns[0], reading.layout.classes
        self._scores = np.nan_to_num(first_rows(self._layout.columns), posinf=1e9, neginf=-1e9)
        self._index = ClassIndex(self._classes)
        self._truth = self._codes(self._label_texts())
        self._is_ours = reading.labels.table is reading.table
        self._is_two_faced = (
            self._is_ours
            and request.label is None
            and (set(words(self._label.name)) <= _TWO_FACED or not is_label(self._label.name))
        )
        self._others = {
            column: self._codes(column.texts)
            for column in reading.unused
            if any(column.texts) and not column.has_fractions
            if not _BOOKKEEPING & set(words(column.name))
        }
        self._candidates = [c for c, codes in self._others.items() if np.mean(codes >= 0) > 0.9]
        self._top = self._scores.argmax(axis=1)
        if (positive := self._layout.positive) is not None:
            self._top = np.where(
                self._scores[:, 0] > _EVEN_ODDS[reading.kind], positive, 1 - positive
            )

    def _label_texts(self) -> list[str]:
        labels, order, rows = self._reading.labels, self._reading.pairing.order, len(self._scores)
        if order is None or labels.are_shares:
            return [*self._label.texts, *[""] * rows][:rows]
        return list(map(text_of, labels.table.whole(self._label).take(order[:rows]).to_pylist()))

    def _codes(self, texts: list[str]) -> Integers:
        """Each cell's class, or -1."""
        found = {text: self._index.find_predicted(text) for text in set(texts)}
        return np.array([-1 if found[text] is None else found[text] for text in texts])

    def check(self) -> None:
        """Raise a `Question` if the file can be read in another way, or must be."""
        if self._reading.kind == "probability" and np.median(abs(self._scores - 0.5)) > 0.6:
            return  # scoring will say that these are no probabilities
        if self._reading.predicted is None:
            if self._layout.positive is not None:
                self._check_confidence()
            self._check_label()
            if not self._layout.is_named:
                self._check_predicted_classes()
                self._check_order()

    def _check_confidence(self) -> None:
        """One column that is never below one half may be the score of whichever class won."""
        column, label, kind = self._layout.columns[0], self._label, self._reading.kind
        named = [c for c in self._others if is_prediction(c.name) or is_label(c.name)]
        is_vague = is_top(column.name) or {"score"} >= set(words(column.name))
        if is_top(column.name) and any(np.mean(self._others[c] < 0) > 0.1 for c in named):
            raise ValueError(f"{self._table.name} predicts more than two classes. {NO_TOP_1}")
        problem = f"{self._table.name}: {column.name!r} looks like a top-1 confidence"
        if not self._table.always([column], lambda x: ~(x < _EVEN_ODDS[kind] - 1e-6)):
            if is_top(column.name) and not (self._request.prob or self._request.positive):
                raise which_class(f"{problem}, but is below one half in some rows", self._classes)
            return
        if self._layout.is_named or (kind == "logit" and not named):
            return
        positive, choices, rivals = self._classes[self._layout.positive or 0], [], []
        for other in self._candidates:
            agreement = np.mean(self._others[other] == self._truth)
            names = self._table.distinct(other, 100)
            if set(map(self._index.find_predicted, names)) == {self._layout.positive}:
                continue
            if other in named or is_vague or agreement > 0.5:
                rivals.append(other)
                if not is_label(label.name) or not self._is_two_faced or other in named:
                    when = "if it is the score of the class in that column"
                    choices.append(choice(when, predicted=other.name))
                if self._is_two_faced and not is_prediction(other.name):
                    when = f"if it is the score of the class in {label.name!r}"
                    choices.append(choice(when, label=other.name, predicted=label.name))
        when = f"if it is always the score of {positive!r}"
        if rivals:
            # One class's score would predict that class above some threshold; a few rows do so
            # by luck.
            is_long = len(self._truth) >= _ROWS_BEYOND_LUCK
            fitting = [c for c in rivals if is_long and self._is_threshold(self._others[c])]
            if fitting or any(column not in named for column in rivals):
                choices.append(choice(when, leave_out=names_of(rivals)))
            raise Question(f"{problem}: it is never below one half", *choices)
        for other in named:
            if other not in self._candidates and len(set(other.texts)) == 2:
                raise Question(
                    f"{problem}, but {other.name!r} does not spell the classes as the labels do",
                    choice(when, leave_out=[other.name]),
                )
        if (
            is_vague
            and self._is_two_faced
            and (self._truth == 1 - (self._layout.positive or 0)).any()
        ):
            raise Question(
                f"{problem}, and {label.name!r} like the predicted class",
                choice("to name the file of the true classes", labels=..., predicted=label.name),
                choice(f"{when}, and that is the truth", label=label.name, positive=positive),
            )
        if is_top(column.name) and not (self._request.prob or self._request.positive):
            raise Question(
                f"{problem}, without the class that won", choice(when, positive=positive)
            )

    def _is_threshold(self, classes: Integers) -> bool:
        """Whether the positive class is named just where the one score is highest."""
        scores, is_positive = self._scores[:, 0], classes == self._layout.positive
        return bool(
            scores[~is_positive].max(initial=-np.inf) < scores[is_positive].min(initial=np.inf)
        )

    def _check_label(self) -> None:
        """Labels that follow from the scores may be the model's own, if others are at hand."""
        is_single = self._layout.positive is not None
        top = self._scores[np.arange(len(self._truth)), 0 if is_single else self._truth]
        follows = (
            self._is_threshold(self._truth) if is_single else (top >= self._scores.max(1)).all()
        )
        is_assumed = self._is_ours and self._request.label is None
        if not (is_assumed and follows and (self._truth >= 0).all()):
            return
        rivals = [column for column in self._others if self._could_be_truth(column)]
        if rivals and self._follows_throughout():
            raise Question(
                f"{self._table.name}: {self._label.name!r} is the predicted class in every row",
                *(choice("if that holds the true classes", label=c.name) for c in rivals[:4]),
                choice("if the model is always right", label=self._label.name),
            )

    def _could_be_truth(self, column: Column) -> bool:
        cells, rows = {fold(text) for text in set(column.texts)}, len(column.texts)
        is_copy = self._table.head_is_all and np.array_equal(self._others[column], self._truth)
        if is_copy or is_prediction(column.name) or (is_id(column.name) and len(cells) == rows):
            return False
        is_long, is_candidate = rows >= _ROWS_BEYOND_LUCK, column in self._candidates
        if self._is_two_faced:
            are_positions = cells <= set(map(str, range(len(self._classes))))
            return is_candidate or are_positions or (is_long and len(cells) == len(self._classes))
        # Any feature may be 0 or 1, but few hold the classes' own names.
        are_names = all(as_number(cell) is None and polarity(cell) is None for cell in cells)
        is_vague = set(words(self._label.name)) <= {"y", "target", "targets"}
        return is_vague and is_candidate and (are_names or is_long)

    def _follows_throughout(self) -> bool:
        """The first rows are no guide where the file is sorted by score."""
        columns, bounds = self._layout.columns, np.array([-np.inf, np.inf])
        for block in () if self._table.head_is_all else self._table.read(columns, [self._label]):
            scores = np.column_stack([block.numbers[column] for column in columns])
            truth = self._codes(list(map(text_of, block.cells[self._label].to_pylist())))
            if self._layout.positive is None:
                if (scores[np.arange(block.size), truth] < scores.max(axis=1)).any():
                    return False
                continue
            is_positive = truth == self._layout.positive
            bounds[:] = (
                scores[~is_positive].max(initial=bounds[0]),
                scores[is_positive].min(initial=bounds[1]),
            )
            if bounds[0] > bounds[1]:
                return False
        return True

    def _check_predicted_classes(self) -> None:
        """A column of predicted classes tells which class each score is."""
        for column in (c for c in self._candidates if is_prediction(c.name) or is_label(c.name)):
            pairs = set(zip(self._top.tolist(), self._others[column].tolist(), strict=True))
            order = dict(pairs)
            is_one_to_one = 1 < len(pairs) == len(order) == len(set(order.values()))
            if (
                is_one_to_one
                and any(top != named for top, named in pairs)
                and min(order.values()) >= 0
            ):
                problem = f"{self._table.name}: {column.name!r} gives the scores other classes"
                other = choice("if it is not this model's", leave_out=[column.name])
                if (positive := self._layout.positive) is not None:
                    raise Question(problem, choice(positive=self._classes[1 - positive]), other)
                raise Question(problem, choice(classes=self._reordered(order)), other)

    def _reordered(self, order: dict[int, int]) -> object:
        """The classes, where column `i` is class `order[i]`; `...` if that leaves a choice."""
        rest = [name for i, name in enumerate(self._classes) if i not in order.values()]
        names = [
            self._classes[order[i]] if i in order else rest[0] for i in range(len(self._classes))
        ]
        return names if len(rest) < 2 else ...

    def _check_order(self) -> None:
        """An order of classes that was only assumed must not go against both names and fit."""
        columns, request, truth = self._layout.columns, self._request, self._truth
        if request.classes or request.positive or not self._table.has_header:
            return
        means = {c: self._scores[truth == c].mean(axis=0) for c in set(truth.tolist()) - {-1}}
        if (positive := self._layout.positive) is not None:
            name = columns[0].name
            said = {w for w in telling_words(name) if not polarity(w)} - {*words(self._label.name)}
            if (
                said
                and is_score(name)
                and len(means) == 2
                and means[positive] < means[1 - positive]
            ):
                problem = f"{self._table.name}: {name!r} is lower where the label is"
                raise which_class(f"{problem} {self._classes[positive]!r}", self._classes)
            return
        keep = choice("if the order is right", classes=self._classes)
        problem = (
            f"{self._table.name}: the labels do not seem to count {listing(names_of(columns))}"
        )
        if len(columns) == 1:
            if 0 not in means and np.mean(self._top == truth - 1) > max(
                np.mean(self._top == truth), 0.5
            ):
                from_one = [str(index + 1) for index in range(len(self._classes))]
                if "0" not in map(fold, self._reading.labels.table.distinct(self._label, 10**6)):
                    raise Question(f"{problem} from 0", choice("if from 1", classes=from_one), keep)
            return
        sides = [{polarity(word) for word in words(c.name)} - {None} for c in columns]
        order = {int(mean.argmax()): label for label, mean in means.items()}
        if len(columns) == 2 and (sides[0] == {True} or False in sides[1]):
            order = {0: 1, 1: 0}
        if len(order) >= len(means) and any(place != label for place, label in order.items()):
            other = choice("for the order that fits", classes=self._reordered(order))
            raise Question(f"{problem} in this order", other, keep)
