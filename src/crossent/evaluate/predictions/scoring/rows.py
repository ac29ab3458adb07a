"""A reading's rows in blocks, each with its target, weight and group."""

import re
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
from crossent.evaluate.questions import Choice, QuestionError, choice
from crossent.evaluate.tables.cells import (
    Floats,
    Integers,
    as_numbers,
    factorize,
    parse_number,
    text_of,
)
from crossent.evaluate.tables.names import (
    ClassIndex,
    as_boolean,
    as_number,
    normalized,
    quoted_list,
)
from crossent.evaluate.tables.table import Column, TableBlock, first_rows

_MOST_GROUPS = 100_000
_IGNORED, _FRACTION = -1, -2


class RowBlock(NamedTuple):
    """The rows of a block that count."""

    places: Integers
    """In the file, from 0."""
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
        self._label_sets = None
        if reading.layout.is_multi_label:
            self._label_sets = LabelSets(self._labels, self._classes, self._skipped, self._locate)
        self.scores = ScoreReader(reading)
        self.group_names: list[str] = []
        self.ignored = 0

    def __iter__(self) -> Iterator[RowBlock]:
        reading = self._reading
        for block in self._blocks():
            targets, weights = self._targets(block), self._weights(block)
            counts = targets != _IGNORED if targets.ndim == 1 else targets[:, 0] != _IGNORED
            if self._label_sets:  # A row weighs by its known labels, as the mean is over cells.
                known = np.mean(~np.isnan(targets), axis=1)
                weights = known if weights is None else weights * known
            counts = counts if weights is None else counts & (weights > 0)
            kept = slice(None) if counts.all() else np.flatnonzero(counts)
            places = np.arange(block.start, block.start + block.size)[kept]
            self.ignored += block.size - len(places)
            if not len(places):
                continue
            ids = block.cells[reading.id] if reading.id else None
            groups = predicted = None
            if reading.group:
                groups = self._encode(block, reading.group, self._number_group)[kept]
            if reading.predicted:
                predicted = self._encode(block, reading.predicted, self._predicted)
            elif reading.correct:
                is_right = self._encode(block, reading.correct, _yes_or_no)
                predicted = np.where(is_right, targets, 1 - targets)
            yield RowBlock(
                places,
                ids if ids is None or isinstance(kept, slice) else ids.take(kept),
                self.scores(block, kept, predicted),
                targets[kept],
                None if weights is None else weights[kept],
                groups,
            )

    def _blocks(self) -> Iterator[TableBlock]:
        """Blocks of the predictions, with the columns of a second file joined to them."""
        reading, labels, order = self._reading, self._labels, self._reading.pairing.order
        numbers = list(reading.layout.columns)
        extras = reading.id, reading.group, reading.predicted, reading.correct, reading.weight
        texts = list(filter(None, (*extras, reading.copy)))
        (numbers if labels.are_distributions and not self._label_sets else texts).extend(
            labels.columns
        )
        own = set(reading.table.columns)
        blocks = reading.table.read(*([c for c in some if c in own] for some in (numbers, texts)))
        if labels.table is reading.table:
            yield from blocks
            return

        shares, cells = [c for c in numbers if c not in own], [c for c in texts if c not in own]
        cells = cells or labels.table.columns[:1] * (not shares)  # Its rows must still be counted.
        parts = [
            part._replace(numbers={c: _compact(values) for c, values in part.numbers.items()})
            for part in labels.table.read(shares, cells)
        ]
        arrays = {c: np.concatenate([part.numbers[c] for part in parts]) for c in shares}
        columns = {c: pa.concat_arrays([part.cells[c] for part in parts]) for c in cells}
        count, end = sum(part.size for part in parts), 0
        del parts
        for block in blocks:
            end = block.start + block.size
            if order is not None or end <= count:
                rows = np.arange(block.start, end) if order is None else order[block.start : end]
                block.numbers.update({c: array[rows] for c, array in arrays.items()})
                for column, array in columns.items():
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
        """Where the cell is that `column` gives to a row of the predictions."""
        if column in self._reading.table.columns:
            return self._reading.table.locate(row)
        order = self._reading.pairing.order
        return self._labels.table.locate(row if order is None else int(order[row]))

    def _encode(self, block: TableBlock, column: Column, number: Callable[[str], int]) -> Integers:
        """Number a column's cells, looking at each different one once."""
        known = self._codes.setdefault(number, {})
        texts, places = factorize(block.cells[column])
        for index, text in enumerate(texts):
            try:
                known[text] = known[text] if text in known else number(text)
            except QuestionError as error:
                where = self._locate(column, block.start + int((places == index).argmax()))
                raise QuestionError(f"{where}: {error.problem}", *error.choices) from None
        return np.array([known[text] for text in texts]).take(places)

    def _targets(self, block: TableBlock) -> Targets:
        if self._label_sets:
            return self._label_sets(block)
        if self._labels.are_distributions:
            return self._shares(block)
        if not self._labels.columns:
            return np.zeros(block.size, np.intp)
        column = self._labels.columns[0]
        classes = self._encode(block, column, self._class)
        if (copy := self._reading.copy) is not None:
            differing = np.flatnonzero(classes != self._encode(block, copy, self._class))
            for row in differing[:1].tolist():
                ours, theirs = (text_of(block.cells[c][row].as_py()) for c in (copy, column))
                raise QuestionError(
                    f"{self._locate(copy, block.start + row)}: the label is {ours!r}, but "
                    f"{self._locate(column, block.start + row)} has {theirs!r}",
                    choice("to name their id, if the rows are in another order", on=...),
                )
        if not (is_fraction := classes == _FRACTION).any():
            return classes
        self._codes.pop(self._class)  # or it would keep every fraction in the file
        shares = np.where(is_fraction, as_numbers(block.cells[column]), classes)
        return np.column_stack([np.where(classes == _IGNORED, _IGNORED, 1 - shares), shares])

    def _shares(self, block: TableBlock) -> Targets:
        labels, width = self._labels, len(self._classes)
        given = np.column_stack([block.numbers[column] for column in labels.columns])
        places = list(map(self._index.find, labels.classes)) if labels.classes else range(width)
        if given.shape[1] != len(places) or None in places:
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
            return np.asarray(np.take(np.array(places), given.argmax(axis=1)))
        shares = np.zeros((len(given), width))
        shares[:, np.array(places)] = given / sums[:, None]
        return shares

    def _weights(self, block: TableBlock) -> Floats | None:
        if (column := self._reading.weight) is None:
            return None
        marked = [text for text in column.texts if "," in text]
        if marked and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) for text in marked):
            raise ValueError(
                f"the comma in the weight {marked[0]!r} may mark thousands or decimals"
            )
        weights = as_numbers(block.cells[column]).astype(np.float64)
        if not (valid := (weights >= 0) & (weights < np.inf)).all():
            row = int(valid.argmin())
            raise ValueError(
                f"{self._locate(column, block.start + row)}: the weight must be a number from 0 up, "
                f"without thousands marks, and is {block.cells[column][row].as_py() or ''!r}"
            )
        return weights

    def group_notes(self) -> list[str]:
        """Spellings may or may not be one group, so they stay apart and the user is told."""
        seen: dict[str, str] = {}
        for name in self.group_names:
            if (first := seen.setdefault(normalized(name).rstrip("."), name)) != name:
                return [f"the groups {first!r} and {name!r} differ only in spelling, and are apart"]
        return []

    def _number_group(self, name: str) -> int:
        if len(self.group_names) == _MOST_GROUPS:
            raise QuestionError(f"there are over {_MOST_GROUPS:,} groups")
        self.group_names.append(name)
        return len(self.group_names) - 1

    def _predicted(self, name: str) -> int:
        if (index := self._index.find_predicted(name)) is None:
            raise QuestionError(
                f"the predicted class {name!r} is none of {quoted_list(self._classes)}"
            )
        return index

    def _class(self, label: str) -> int:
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
        raise QuestionError(problem, *self._ways_to_read(label))

    def _ways_to_read(self, label: str) -> list[Choice]:
        """A number that is no class marks padding, or shows that the classes count otherwise."""
        width, layout = len(self._classes), self._reading.layout
        found = self._labels.table.distinct(self._labels.columns[0], 4 * width)
        numbers = {as_number(text) for text in found if normalized(text) not in self._skipped}
        known = sorted(number for number in numbers if number is not None)
        ignore = choice("if it marks rows without a label", ignore=[label])
        if (number := as_number(label)) is None:
            return [ignore] if normalized(label) in ("na", "nan", "none", "null", "?") else []
        renumber = choice("to list the classes in the predictions' order", classes=...)
        if len(known) > width or number < -width or layout.positive is not None:
            return [ignore] if number < 0 or number >= 99 else []
        if len(known) == width and None not in map(as_number, self._classes):
            ranks = np.argsort(np.argsort([as_number(name) or 0 for name in self._classes]))
            classes = [f"{known[rank]:.15g}" for rank in ranks]
            return [choice("if the predictions are in this order", classes=classes)]
        return [renumber, ignore] if number < 0 else [renumber]


def _yes_or_no(text: str) -> int:
    if (answer := as_boolean(text)) is None:
        raise QuestionError(f"{text!r} does not say whether the model is right")
    return answer


def _compact(values: Floats) -> Floats:
    """One-hot labels need a byte each."""
    return values.astype(np.uint8) if ((values == 0) | (values == 1)).all() else values
