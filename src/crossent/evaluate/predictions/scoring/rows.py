"""Streams the rows of a `Reading` in blocks, each with its labels, weights and groups."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from crossent.evaluate.predictions.decide.multi_label import MULTI_LABEL
from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.scoring.label_sets import LabelSets
from crossent.evaluate.predictions.scoring.scores import (
    BlockScores,
    ScoreReader,
    Targets,
    sum_tolerance,
)
from crossent.evaluate.predictions.scoring.weights import WeightReader
from crossent.evaluate.questions import Choice, QuestionError, choice
from crossent.evaluate.tables.cells import (
    Floats,
    Integers,
    as_numbers,
    factorize,
    parse_number,
    text_of,
)
from crossent.evaluate.tables.column import Column, first_rows
from crossent.evaluate.tables.names import (
    ClassIndex,
    as_boolean,
    as_number,
    normalized,
    quoted_list,
)
from crossent.evaluate.tables.table import Table, TableBlock

_MOST_GROUPS = 100_000
# These stand in place of a class's index, for a label that is ignored or is a soft label.
_IGNORED, _FRACTION = -1, -2


class RowBlock(NamedTuple):
    """Consecutive rows, without those that are ignored or have weight 0."""

    indices: Integers
    """Each row's index in the table."""
    ids: pa.Array | None
    scores: BlockScores
    targets: Targets
    weights: Floats | None
    groups: Integers | None


class RowReader:
    """Reads the rows, or raises an error that names the first one that cannot be scored."""

    def __init__(self, reading: Reading, ignore: list[str]) -> None:
        self._reading, self._labels = reading, reading.labels
        self._classes, self._skipped = reading.layout.classes, set(map(normalized, ignore))
        self._index = ClassIndex(self._classes)
        self._codes: dict[object, dict[str, int]] = {}
        self._label_sets = self._weights = None
        if reading.weight:
            tables = [reading.table, self._labels.table]
            self._weights = WeightReader(reading.weight, tables, self._locate)
        if reading.layout.is_multi_label:
            self._label_sets = LabelSets(self._labels, reading.layout, self._skipped, self._locate)
        self.scores = ScoreReader(reading)
        self.group_names: list[str] = []
        self.ignored = 0

    def __iter__(self) -> Iterator[RowBlock]:
        reading = self._reading
        for block in self._blocks():
            targets = self._targets(block)
            weights = self._weights(block) if self._weights else None
            is_kept = targets != _IGNORED if targets.ndim == 1 else targets[:, 0] != _IGNORED
            if self._label_sets:  # The mean is over cells, so a row weighs by its known labels.
                known = np.mean(~np.isnan(targets), axis=1)
                weights = known if weights is None else weights * known
            is_kept = is_kept if weights is None else is_kept & (weights > 0)
            kept = slice(None) if is_kept.all() else np.flatnonzero(is_kept)
            indices = np.arange(block.start, block.start + block.size)[kept]
            self.ignored += block.size - len(indices)
            if not len(indices):
                continue
            ids = block.cells[reading.id] if reading.id else None
            groups = predicted = None
            if reading.group:
                groups = self._codes_of(block, reading.group, self._new_group)[kept]
            if reading.predicted:
                predicted = self._codes_of(block, reading.predicted, self._predicted_index)
            elif reading.correct:
                is_right = self._codes_of(block, reading.correct, _yes_or_no)
                predicted = np.where(is_right, targets, 1 - targets)
            yield RowBlock(
                indices,
                ids if ids is None or isinstance(kept, slice) else ids.take(kept),
                self.scores(block, kept, predicted),
                targets[kept],
                None if weights is None else weights[kept],
                groups,
            )
        if self._weights:
            self._weights.check_marks()

    def _blocks(self) -> Iterator[TableBlock]:
        """Yield blocks of the predictions, with the columns of a second table joined to them."""
        reading, labels, order = self._reading, self._labels, self._reading.pairing.order
        numbers = list(reading.layout.columns)
        extras = reading.id, reading.group, reading.predicted, reading.correct, reading.weight
        texts = list(filter(None, (*extras, reading.label_copy)))
        are_named_values = any(column.class_names_at for column in labels.columns)
        if are_named_values or (labels.are_distributions and not self._label_sets):
            numbers += labels.columns
        else:
            texts += labels.columns
        own = set(reading.table.columns)
        blocks = reading.table.read(
            [c for c in numbers if c in own], [c for c in texts if c in own]
        )
        if labels.table is reading.table:
            yield from blocks
            return

        # The second table is held in memory, since a join needs its rows in any order.
        second = _read_whole(
            labels.table, [c for c in numbers if c not in own], [c for c in texts if c not in own]
        )
        count, end = second.size, 0
        for block in blocks:
            end = block.start + block.size
            if order is None and end > count:
                continue  # The rest is only counted, for the error below.
            rows = np.arange(block.start, end) if order is None else order[block.start : end]
            block.numbers.update({c: array[rows] for c, array in second.numbers.items()})
            for column, array in second.cells.items():
                block.cells[column] = (
                    array[block.start : end] if order is None else array.take(rows)
                )
            yield block
        if order is None and end != count:
            raise ValueError(
                f"{reading.table.name} has {end:,} rows, but {labels.table.name} has "
                f"{count:,} labels"
            )

    def _locate(self, column: Column, row: int) -> str:
        """Return the file and row of the cell that `column` gives to a row of the predictions."""
        if column in self._reading.table.columns:
            return self._reading.table.locate(row)
        order = self._reading.pairing.order
        return self._labels.table.locate(row if order is None else int(order[row]))

    def _codes_of(
        self, block: TableBlock, column: Column, to_code: Callable[[str], int]
    ) -> Integers:
        """Return `to_code` of each of a column's cells, calling it once for each different cell."""
        known = self._codes.setdefault(to_code, {})
        texts, indices = factorize(block.cells[column])
        for index, text in enumerate(texts):
            try:
                known[text] = known[text] if text in known else to_code(text)
            except QuestionError as error:
                where = self._locate(column, block.start + int((indices == index).argmax()))
                raise QuestionError(f"{where}: {error.problem}", *error.choices) from None
        return np.array([known[text] for text in texts]).take(indices)

    def _targets(self, block: TableBlock) -> Targets:
        """Return each row's class, or `[rows, classes]` for soft and multi-label targets."""
        if self._label_sets:
            return self._label_sets(block)
        if self._labels.are_distributions:
            return self._distributions(block)
        if not self._labels.columns:
            return np.zeros(block.size, np.intp)
        column = self._labels.columns[0]
        classes = self._codes_of(block, column, self._class_index)
        if (copy := self._reading.label_copy) is not None:
            differing = np.flatnonzero(classes != self._codes_of(block, copy, self._class_index))
            if differing.size:
                row = int(differing[0])
                ours, theirs = (text_of(block.cells[c][row].as_py()) for c in (copy, column))
                raise QuestionError(
                    f"{self._locate(copy, block.start + row)}: the label is {ours!r}, but "
                    f"{self._locate(column, block.start + row)} has {theirs!r}",
                    choice("to name their id, if the rows are in another order", on=...),
                )
        if not (is_fraction := classes == _FRACTION).any():
            return classes
        self._codes.pop(self._class_index)  # Otherwise it would keep every fraction in the file.
        shares = np.where(is_fraction, as_numbers(block.cells[column]), classes)
        return np.column_stack([np.where(classes == _IGNORED, _IGNORED, 1 - shares), shares])

    def _distributions(self, block: TableBlock) -> Targets:
        """Return the targets of one-hot or soft labels. One-hot rows give their class."""
        labels, width = self._labels, len(self._classes)
        given = np.column_stack([block.numbers[column] for column in labels.columns])
        indices = list(map(self._index.find, labels.classes)) if labels.classes else range(width)
        if given.shape[1] != len(indices) or None in indices:
            raise QuestionError(
                f"{labels.table.name} has {given.shape[1]} labels a row, but must have one, or "
                f"the shares of the classes {quoted_list(self._classes)}",
                MULTI_LABEL,
            )
        sums = given.sum(axis=1, dtype=np.float64)
        tolerance = sum_tolerance(first_rows(labels.columns))
        if not (valid := (abs(sums - 1) <= tolerance) & (given >= 0).all(axis=1)).all():
            where = self._locate(labels.columns[0], block.start + int(valid.argmin()))
            problem = f"{where}: the labels must be one-hot, or shares that sum to 1"
            raise QuestionError(problem, MULTI_LABEL)
        if np.count_nonzero(given) == len(given):
            return np.asarray(np.take(np.array(indices), given.argmax(axis=1)))
        shares = np.zeros((len(given), width))
        shares[:, np.array(indices)] = given / sums[:, None]
        return shares

    def group_notes(self) -> list[str]:
        """Return a note if two groups differ only in spelling, since they may be meant as one."""
        seen: dict[str, str] = {}
        for name in self.group_names:
            if (first := seen.setdefault(normalized(name).rstrip("."), name)) != name:
                return [f"the groups {first!r} and {name!r} differ only in spelling, and are apart"]
        return []

    def _new_group(self, name: str) -> int:
        if len(self.group_names) == _MOST_GROUPS:
            raise QuestionError(f"there are over {_MOST_GROUPS:,} groups")
        self.group_names.append(name)
        return len(self.group_names) - 1

    def _predicted_index(self, name: str) -> int:
        if (index := self._index.find_predicted(name)) is None:
            raise QuestionError(
                f"the predicted class {name!r} is none of {quoted_list(self._classes)}"
            )
        return index

    def _class_index(self, label: str) -> int:
        if normalized(label) in self._skipped:
            return _IGNORED
        if (index := self._index.find(label)) is not None:
            return index
        may_be_share = self._reading.layout.has_fractional_labels and not self._reading.correct
        if may_be_share and 0 <= parse_number(label) <= 1:
            return _FRACTION
        if not label:
            problem = f"the label in {self._labels.columns[0].name!r} is empty"
            raise QuestionError(problem, choice("to leave out the rows without one", ignore=[""]))
        problem = f"the label {label!r} is none of the classes {quoted_list(self._classes)}"
        raise QuestionError(problem, *self._choices_for_unknown_label(label))

    def _choices_for_unknown_label(self, label: str) -> list[Choice]:
        """Return the ways to read a label that is none of the classes.

        It may mark rows without a label, or show that the classes are numbered in another way.
        """
        ignore = choice("if it marks rows without a label", ignore=[label])
        if (number := as_number(label)) is None:
            return [ignore] if normalized(label) in ("na", "nan", "none", "null", "?") else []

        width = len(self._classes)
        texts = self._labels.table.distinct(self._labels.columns[0], 4 * width)
        numbers = {as_number(text) for text in texts if normalized(text) not in self._skipped}
        occurring = sorted(each for each in numbers if each is not None)
        is_single_column = self._reading.layout.positive is not None
        if len(occurring) > width or number < -width or is_single_column:
            # No other numbering can help, but -100, 99 and 255 are usual marks of padding.
            return [ignore] if number < 0 or number >= 99 else []
        if len(occurring) == width and None not in map(as_number, self._classes):
            # There is one label for each score, so the lowest label goes with the lowest class.
            ranks = np.argsort(np.argsort([as_number(name) or 0 for name in self._classes]))
            classes = [f"{occurring[rank]:.15g}" for rank in ranks]
            return [choice("if the predictions are in this order", classes=classes)]
        renumber = choice("to list the classes in the predictions' order", classes=...)
        return [renumber, ignore] if number < 0 else [renumber]


def _yes_or_no(text: str) -> int:
    if (answer := as_boolean(text)) is None:
        raise QuestionError(f"{text!r} does not say whether the model is right")
    return answer


def _read_whole(table: Table, numbers: list[Column], texts: list[Column]) -> TableBlock:
    """Return all rows of some columns as one block."""
    if not numbers and not texts:
        texts = table.columns[:1]  # The rows must still be counted.
    parts = [
        part._replace(numbers={c: _compact(values) for c, values in part.numbers.items()})
        for part in table.read(numbers, texts)
    ]
    return TableBlock(
        start=0,
        size=sum(part.size for part in parts),
        numbers={c: np.concatenate([part.numbers[c] for part in parts]) for c in numbers},
        cells={c: pa.concat_arrays([part.cells[c] for part in parts]) for c in texts},
    )


def _compact(values: Floats) -> Floats:
    """Return one-hot labels in a byte each, and any others as they are."""
    return values.astype(np.uint8) if ((values == 0) | (values == 1)).all() else values
