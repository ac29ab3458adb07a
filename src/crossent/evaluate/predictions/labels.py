"""Finds the column of labels, and turns its cells into classes."""

import re

import numpy as np

from crossent.evaluate.predictions.categories import Encoder
from crossent.evaluate.predictions.layout import Layout
from crossent.evaluate.predictions.names import (
    ClassIndex,
    as_number,
    fold,
    is_id,
    listing,
    match_names,
    words,
)
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.sources.base import (
    NOT_ONE_HOT,
    Block,
    Column,
    Floats,
    Integers,
    Source,
)

IGNORED = -1
"""The target of a row that `--ignore` leaves out."""

_LABEL_NAME = re.compile(
    r"((true|gold|actual|observed|correct|gt|class)_)?(labels?|class|targets?|y)(_(true|test|ids?))?"
    r"|gold|truth|ground_truth|gt|true|obs|observed|actual|outcome|result"
)
_PREDICTION_WORDS = {"pred", "predicted", "prediction", "estimate", "guess", "hat", "argmax", "top"}


def find_label_column(source: Source, predictions: Source, request: Request) -> Column:
    """The labels in `source`, which is `predictions` itself or a second file."""
    if request.label is not None:
        return source.column(request.label)
    taken = [source.find(name) for name in (*request.prob, request.by, request.on) if name]
    if source is not predictions:
        taken = taken[len(request.prob) :]
    columns = [c for c in source.columns if c not in taken and (any(c.texts) or c.is_list)]
    if source is not predictions and (one_hot := _one_hot_columns(columns, predictions)):
        return source.merge_one_hot(one_hot)

    found = [c for c in columns if _LABEL_NAME.fullmatch("_".join(words(c.name)))]
    # A class may be called `y` or `target` too.
    found = [column for column in found if not column.has_fractions] or found
    if not found and source is not predictions:
        found = [column for column in columns if not is_id(column.name)]
        found = [c for c in found if predictions.find(c.name) is None] or found
        if not source.has_header and len(columns) == 1:
            found = columns
    if not found or (len(found) > 1 and source is not predictions):
        found = [c for c in columns if _names_columns(c, predictions)] or found
    if len(found) == 1 and len(source.columns) + (source is not predictions) > 1:
        return found[0]
    if len(found) > 1:
        names = listing(column.name for column in found)
        raise ValueError(f"{source.name}: which of {names} holds the labels? Pass it with --label")
    raise ValueError(
        f"found no labels in {source.name}, which has {listing(c.name for c in source.columns)}. "
        "Name their column with --label COL, or their file with --labels FILE"
    )


def _one_hot_columns(columns: list[Column], predictions: Source) -> list[Column]:
    """Labels as in a Kaggle solution file: a 0 or 1 under each of the predictions' columns."""
    found = [
        column
        for column in columns
        if set(map(fold, column.texts)) <= {"0", "1"}
        and (twin := predictions.find(column.name)) is not None
        and twin.has_fractions
    ]
    return found if len(found) > 1 else []


def _names_columns(column: Column, predictions: Source) -> bool:
    """Whether a column's cells are the names of other columns, and it is no predicted class."""
    if column.numbers is not None or _PREDICTION_WORDS & set(words(column.name)):
        return False
    cells = {fold(text) for text in column.texts if text}
    names = [other.name for other in predictions.columns if other.numbers is not None]
    return any(2 * len(found) > len(cells) for found in match_names(names, cells).values())


def label_values(source: Source, column: Column, request: Request, most: int = 0) -> set[str]:
    """The labels that occur in the first rows, and up to `most` from the whole column."""
    if column.is_list:
        return {str(index) for index in range(column.width)}
    values = {*column.texts, *(source.distinct(column, most) if most else ())}
    skipped = {"", fold(NOT_ONE_HOT), *map(fold, request.ignore)}
    values = {value for value in values if fold(value) not in skipped}
    if not values:
        raise ValueError(f"{source.name}: the column {column.name!r} holds no labels to score")
    # R's NA is reported with its row, and must not pass for a third class before that.
    return {value for value in values if fold(value) not in ("na", "nan")} or values


class TargetReader:
    """Gives a block's classes, or for fractional labels each row's share of class 1."""

    def __init__(self, source: Source, column: Column, layout: Layout, request: Request) -> None:
        self._source, self._column, self._layout = source, column, layout
        self._ignored = set(map(fold, request.ignore))
        self._index = ClassIndex(layout.classes)
        self._encoder = Encoder(self._find_class)
        is_numeric = column.is_list or (layout.fractional and column.numbers is not None)
        self.numbers = [column] if is_numeric else []
        self.texts = [] if column.is_list else [column]

    def __call__(self, block: Block) -> Integers | Floats:
        if self._column.is_list:
            return self._one_hot(block)
        texts = block.texts[self._column]
        if not self.numbers:
            return self._encoder(texts, block.start)
        shares = block.numbers[self._column].astype(np.float64)
        for row in np.flatnonzero(~((shares >= 0) & (shares <= 1))).tolist():
            shares[row] = self._find_class(texts.text(row), block.start + row)
        return shares

    def _one_hot(self, block: Block) -> Integers:
        rows, classes = block.numbers[self._column], len(self._layout.classes)
        if rows.shape[1] != classes:
            raise ValueError(
                f"{self._source.name} has {rows.shape[1]} labels a row, but must have one, or be "
                f"one-hot over the {classes} classes"
            )
        is_one_hot = (np.count_nonzero(rows, axis=1) == 1) & (rows.max(axis=1) == 1)
        if not is_one_hot.all():
            where = self._source.at(block.start + int(is_one_hot.argmin()))
            raise ValueError(f"{where}: a label that is a list must be one-hot")
        targets: Integers = rows.argmax(axis=1)
        return targets

    def _find_class(self, label: str, row: int) -> int:
        if fold(label) in self._ignored:
            return IGNORED
        if (index := self._index.find(label)) is not None:
            return index
        where, classes = self._source.at(row), self._layout.classes
        if label == NOT_ONE_HOT:
            raise ValueError(f"{where}: the labels must be one-hot, with one 1 and otherwise 0")
        if not label:
            raise ValueError(f"{where}: the label in {self._column.name!r} is empty")
        hint = ""
        number = as_number(label)
        if number is not None and number < 0:
            hint = f"; to leave such rows out, pass --ignore {label}"
        elif number is not None and self._layout.positive is None:
            hint = "; if the classes are numbered otherwise, list them in order with --classes"
        raise ValueError(
            f"{where}: the label {label!r} is none of the classes {listing(classes)}{hint}"
        )
