"""Checks a finished reading, and asks the user if the table suggests another.

Scores that are named after the labels' classes can be read in only one way. Other readings rest on
assumptions, and each assumption has a check:

- A single column scores the positive class: `ambiguous_column.py`.
- The column that was taken for the labels is the truth, and not the model's output: `_check_label`.
- Columns without class names come in the order 0, 1, 2, ...: `_check_class_order`.

A poor fit is not enough for a question, because a bad model must still be scored. Something must
point to another reading: a name, another column, or scores that fit that reading clearly better.
"""

from types import EllipsisType

import numpy as np

from crossent.evaluate.predictions.decide.ambiguous_column import check_single_column
from crossent.evaluate.predictions.decide.layout import names_of
from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.decide.sample import ROWS_BEYOND_LUCK, RowSample
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import MOST_CHOICES, Choice, QuestionError, choice
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import (
    as_boolean,
    as_number,
    is_id,
    is_label,
    is_prediction,
    normalized,
    quoted_list,
    words,
)


def ask_if_ambiguous(reading: Reading, request: Request) -> None:
    """Raise a `QuestionError` if the table could well mean something other than `reading`."""
    # These options are never guessed, so a user who gives one has said what the table means.
    if request.kind == "true-class" or request.multi_label or request.predicted or request.correct:
        return
    sample = RowSample(reading, request)
    is_far_out_of_range = abs(sample.scores - 0.5) > 0.6
    if reading.kind == "probability" and is_far_out_of_range.mean() > 0.5:
        return  # Scoring will say that these are not probabilities, which is the more useful error.

    is_single_column, is_named = reading.layout.positive is not None, reading.layout.is_named
    if is_single_column and not is_named and not request.positive:
        check_single_column(sample)
    _check_label(sample)
    if not is_single_column and not is_named:
        _check_class_order(sample)


def _check_label(sample: RowSample) -> None:
    """Ask if the labels always agree with the scores, and another column could be the truth.

    A pipeline often saves its predicted class as `label`, which would look like a perfect model.
    """
    if not sample.is_label_assumed or sample.truth.min() < 0:
        return
    if not sample.follows_scores(sample.truth):
        return
    alternatives = [column for column in sample.unused if _could_be_truth(sample, column)]
    if not alternatives:
        return
    # All rows are read, because a file that is sorted by score begins with its surest rows.
    columns, label = sample.layout.columns, sample.label
    for block in sample.table.read(columns, [label]):
        scores = np.column_stack([block.numbers[column] for column in columns])
        if not sample.follows_scores(sample.class_indices(block.cells[label].to_pylist()), scores):
            return
    raise QuestionError(
        f"{sample.table.name}: {label.name!r} is the predicted class in every row",
        *(
            choice("if that holds the true classes", label=c.name)
            for c in alternatives[:MOST_CHOICES]
        ),
        choice("if the model is always right", label=label.name),
    )


def _could_be_truth(sample: RowSample, column: Column) -> bool:
    """Whether an unused column could hold the true classes, in place of the assumed labels."""
    cells, rows = {normalized(text) for text in set(column.texts)}, len(column.texts)
    is_copy = sample.table.head_is_complete and np.array_equal(sample.unused[column], sample.truth)
    identifies_rows = is_id(column.name) and len(cells) == rows
    if is_copy or identifies_rows or is_prediction(column.name):
        return False

    has_enough_rows, names_classes = rows >= ROWS_BEYOND_LUCK, column in sample.class_columns
    if sample.label_may_be_prediction:
        class_count = len(sample.layout.classes)
        are_class_indices = cells <= set(map(str, range(class_count)))
        has_as_many_values = has_enough_rows and len(cells) == class_count
        return names_classes or are_class_indices or has_as_many_values

    # Labels with a name such as `y_true` are trusted. Those called `y` or `target` nearly are: any
    # feature may be 0 or 1, so it takes the classes' own names, or many rows, to doubt them.
    has_vague_name = set(words(sample.label.name)) <= {"y", "target", "targets"}
    are_words = all(as_number(cell) is None and as_boolean(cell) is None for cell in cells)
    return has_vague_name and names_classes and (are_words or has_enough_rows)


def _check_class_order(sample: RowSample) -> None:
    """Ask if the rest of the table goes against the order in which the classes were put."""
    _check_order_against_predicted_classes(sample)
    # The user's own list of classes is trusted, and so is a bare array.
    if sample.request.classes or not sample.table.has_header:
        return
    if len(sample.layout.columns) == 1:
        _check_labels_count_from_zero(sample)
    else:
        _check_order_against_labels(sample)


def _check_order_against_predicted_classes(sample: RowSample) -> None:
    """Ask if a column of predicted classes always calls the top score by another class's name."""
    top = sample.scores.argmax(axis=1).tolist()
    for column in sample.class_columns:
        if not (is_prediction(column.name) or is_label(column.name)):
            continue
        pairs = set(zip(top, sample.unused[column].tolist(), strict=True))
        class_of_score = dict(pairs)
        named_classes = set(class_of_score.values()) - {-1}
        is_one_to_one = 1 < len(pairs) == len(class_of_score) == len(named_classes)
        if is_one_to_one and any(index != named for index, named in pairs):
            raise QuestionError(
                f"{sample.table.name}: {column.name!r} gives the scores other classes",
                choice(classes=_reordered(sample.layout.classes, class_of_score)),
                choice("if it is not this model's", leave_out=[column.name]),
            )


def _check_labels_count_from_zero(sample: RowSample) -> None:
    """Ask if no label is 0, and a list column's scores fit the labels better counted from 1."""
    top, truth = sample.scores.argmax(axis=1), sample.truth
    accuracy_from_zero, accuracy_from_one = np.mean(top == truth), np.mean(top == truth - 1)
    if accuracy_from_one <= max(accuracy_from_zero, 0.5) or 0 in truth:
        return
    if "0" not in map(normalized, sample.reading.labels.table.distinct(sample.label, 10**6)):
        from_one = [str(index + 1) for index in range(len(sample.layout.classes))]
        raise _order_question(sample, "from 0", choice("if from 1", classes=from_one))


def _check_order_against_labels(sample: RowSample) -> None:
    """Ask if the columns' names, or their means within each label's rows, give another order."""
    scores, truth, columns = sample.scores, sample.truth, sample.layout.columns
    labels = set(truth.tolist()) - {-1}
    class_of_score = {int(scores[truth == label].mean(axis=0).argmax()): label for label in labels}
    if len(columns) == 2:
        first, second = ({as_boolean(word) for word in words(c.name)} - {None} for c in columns)
        # In `p_yes, p_no`, the positive class comes first.
        if first == {True} or False in second:
            class_of_score = {0: 1, 1: 0}
    has_a_column_for_each = len(class_of_score) >= len(labels)
    if has_a_column_for_each and any(index != label for index, label in class_of_score.items()):
        classes = _reordered(sample.layout.classes, class_of_score)
        raise _order_question(
            sample, "in this order", choice("for the order that fits", classes=classes)
        )


def _order_question(sample: RowSample, assumption: str, other_order: Choice) -> QuestionError:
    columns = quoted_list(names_of(sample.layout.columns))
    return QuestionError(
        f"{sample.table.name}: the labels do not seem to count {columns} {assumption}",
        other_order,
        choice("if the order is right", classes=sample.layout.classes),
    )


def _reordered(classes: list[str], class_of_score: dict[int, int]) -> list[str] | EllipsisType:
    """Return the classes in the order of the scores, or `...` if the user must complete it."""
    unplaced = [name for index, name in enumerate(classes) if index not in class_of_score.values()]
    if len(unplaced) > 1:
        return ...
    return [
        classes[class_of_score[index]] if index in class_of_score else unplaced[0]
        for index in range(len(classes))
    ]
