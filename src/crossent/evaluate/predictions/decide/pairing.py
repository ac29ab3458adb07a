"""Pairs each row of the predictions with its row in a second file of labels.

Rows are joined on ids where the two tables have any. Otherwise they are paired by position, unless
something in the tables shows that their orders differ. In this module `ours` is always the side of
the predictions, and `theirs` that of the labels.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import MOST_CHOICES, Choice, QuestionError, choice
from crossent.evaluate.tables.cells import Integers, as_texts
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import is_id, is_row_number, is_score, match_names, normalized
from crossent.evaluate.tables.table import Table

_NAME_REWRITES = [
    (r"^.*[/\\]|\.[a-z][a-z0-9]{0,4}$", ""),  # A file's folder and extension do not count.
    (r"[^\pL\pN]+", "_"),  # All separators are alike.
    (r"(\pL)_(\d)", r"\1\2"),  # One between a letter and a digit may be left out.
    (r"(^|\D)0+(\d)", r"\1\2"),  # So may leading zeros.
]
_TEXT = pa.large_string()
_IN_ORDER = choice("if the rows are in the same order", in_order=True)
_NAME_IDS = choice("to name their ids", on=...)


class Pairing(NamedTuple):
    """Which row of the labels belongs to each row of the predictions. By default, the same one."""

    order: Integers | None = None
    """For each row of the predictions, its row among the labels. `None` if the orders agree."""
    key: Column | None = None
    """The predictions' column of ids, if the rows were joined."""
    on: str | None = None
    """The ids that were used, as the option `on` would name them."""


@dataclass(frozen=True)
class _IdColumns:
    """A column that may identify a table's rows, or several that do so together."""

    table: Table
    columns: tuple[Column, ...]

    @property
    def column(self) -> Column:
        return self.columns[0]

    @property
    def name(self) -> str:
        return ",".join(column.name for column in self.columns)

    @cached_property
    def cells(self) -> pa.ChunkedArray:
        """Every row's id as text. The parts of a composite id are joined with commas."""
        parts = [pc.utf8_trim_whitespace(as_texts(self.table.all_cells(c))) for c in self.columns]
        if len(parts) == 1:
            return parts[0]
        return pc.binary_join_element_wise(*parts, pa.scalar(",", _TEXT))

    @cached_property
    def is_counter(self) -> bool:
        """Whether the first rows count up from 0 or 1, as both ids and row numbers may."""
        head = self.column.numbers if len(self.columns) == 1 else None
        return head is not None and head[0] in (0, 1) and bool((np.diff(head) == 1).all())

    @property
    def is_row_number(self) -> bool:
        """Whether it seems only to number the rows, and so says nothing of their order."""
        return self.is_counter and not self.is_named

    @property
    def is_named(self) -> bool:
        """Whether it has a name such as `user_id`, and not one such as `index`."""
        return is_id(self.column.name) and not is_row_number(self.column.name)

    @property
    def look_like_ids(self) -> bool:
        """Whether it is named as ids are, or holds codes that are neither numbers nor sentences."""
        are_codes = self.column.numbers is None and not any(" " in c for c in self.column.texts)
        return are_codes or is_id(self.column.name)

    def describe(self, row: int) -> str:
        return f"{self.table.locate(row)}: the {self.name} {self.cells[row].as_py()!r}"


class _IdMatch:
    """How well the ids of the predictions match those of the labels, and the join on them.

    Attributes:
        on: The pair of columns, as the option `on` would name it.
        our_codes, their_codes: Each row's id as an integer, which is equal for equal ids.
        our_counts, their_counts: How many rows have each of those integers.
        overlap: The share of ids that both sides have, out of the side that has fewer.
        is_same: Whether both sides have the same ids in the same order.
        is_shuffled: Whether they have the same ids in different orders.
    """

    def __init__(self, ours: _IdColumns, theirs: _IdColumns) -> None:
        self.ours, self.theirs = ours, theirs
        self.has_one_name = normalized(ours.name) == normalized(theirs.name)
        self.on = ours.name if self.has_one_name else f"{ours.name}={theirs.name}"
        self.overlap, distinct_as_written = -1.0, None
        for ids in self._spellings():
            encoded = ids.dictionary_encode(null_encoding="encode")
            codes = np.split(np.concatenate([c.indices for c in encoded.chunks]), [len(ours.cells)])
            counts = [np.bincount(c, minlength=len(encoded.chunks[-1].dictionary)) for c in codes]
            distinct = list(map(np.count_nonzero, counts))
            distinct_as_written = distinct_as_written or distinct
            overlap = np.count_nonzero(np.minimum(*counts)) / min(distinct_as_written)
            # A looser spelling is no good if it merges two ids of one table.
            if overlap > self.overlap and distinct == distinct_as_written:
                self.our_codes, self.their_codes = codes
                self.our_counts, self.their_counts = counts
                self.overlap = overlap
            if self.overlap == 1:
                break
        self.is_same = np.array_equal(self.our_codes, self.their_codes)
        self.is_shuffled = not self.is_same and np.array_equal(self.our_counts, self.their_counts)

    def _spellings(self) -> Iterator[pa.ChunkedArray]:
        """Yield our ids followed by theirs, as written and then in ever looser spellings."""
        ids = pa.chunked_array(self.ours.cells.chunks + self.theirs.cells.chunks)
        yield ids
        # A data frame writes 7 as 7.0 once its column has held a missing value.
        ids = pc.replace_substring_regex(ids, r"\.0$", "")
        yield ids
        ids = pc.utf8_lower(ids)
        for pattern, replacement in _NAME_REWRITES:
            ids = pc.replace_substring_regex(ids, pattern, replacement)
        yield ids
        # `img_7` may be `7`, but `train_7` is not `test_7`, so exactly one side must be numbers.
        if (self.ours.column.numbers is None) != (self.theirs.column.numbers is None):
            yield pc.replace_substring_regex(ids, r"^\D+(\d+)\D*$", r"\1")

    @property
    def identifies_labels(self) -> bool:
        """Whether no two rows of the labels have the same id."""
        return bool(self.their_counts.max() == 1)

    @property
    def has_row_numbers(self) -> bool:
        """Whether either side only numbers its rows."""
        return self.ours.is_row_number or self.theirs.is_row_number

    def join(self, request: Request) -> Pairing:
        """Return the pairing by these ids. Ask if any is empty, repeated or on one side only."""
        ours, theirs = self.ours, self.theirs
        if self.is_same:
            return Pairing(None, ours.column, self.on)
        for ids in ours, theirs:
            if (row := pc.index(ids.cells.fill_null(""), "").as_py()) >= 0:
                raise QuestionError(f"{ids.table.locate(row)}: the {ids.name} is empty")

        other_ids = [choice("to name other ids", on=...)]
        # Ids that mostly match show that the orders differ, which rules out pairing by position.
        if self.overlap < 0.5 and len(ours.cells) == len(theirs.cells):
            other_ids.append(_IN_ORDER)
        _check_unique(theirs, self.their_codes, self.their_counts, other_ids)
        if not request.repeats:
            repeats = choice("to score each, as for repeated cross-validation", repeats=True)
            _check_unique(ours, self.our_codes, self.our_counts, [repeats])
        _check_all_found(ours, self.their_counts[self.our_codes], theirs.table, other_ids)
        if not request.subset:
            subset = choice("to score only the rows that have predictions", subset=True)
            _check_all_found(theirs, self.our_counts[self.their_codes], ours.table, [subset])

        their_row_of_code = np.empty(len(self.their_counts), np.intp)
        their_row_of_code[self.their_codes] = np.arange(len(self.their_codes))
        return Pairing(their_row_of_code[self.our_codes], ours.column, self.on)


def _check_unique(
    ids: _IdColumns, codes: Integers, counts: Integers, choices: list[Choice]
) -> None:
    repeated = np.flatnonzero(counts[codes] > 1)
    if repeated.size:
        first, second = np.flatnonzero(codes == codes[repeated[0]])[:2]
        raise QuestionError(f"{ids.describe(second)} is repeated from row {first + 1}", *choices)


def _check_all_found(
    ids: _IdColumns, partners: Integers, other: Table, choices: list[Choice]
) -> None:
    """Ask if an id is not in `other`. `partners` counts, for each row, its rows there."""
    missing = np.flatnonzero(partners == 0)
    if missing.size:
        problem = f"is missing from {other.name} ({missing.size:,} missing in all)"
        raise QuestionError(f"{ids.describe(missing[0])} {problem}", *choices)


def pair_rows(
    predictions: Table,
    labels: Table,
    taken: Collection[Column],
    classes: set[str],
    request: Request,
) -> Pairing:
    """Join on the ids that the user names or that the tables share, or else pair by position.

    Columns that are `taken` have another role, and columns that hold only `classes` are no ids.
    """
    if request.in_order:
        return Pairing()
    if request.on is not None:
        if is_row_number(request.on):
            by_index = _pairing_by_one_index(predictions, labels)
            if by_index and normalized(str(by_index.on)) == normalized(request.on):
                return by_index
        names = [request.on] if predictions.find(request.on) else request.on.split("=", 1)
        return _IdMatch(_named_ids(predictions, names), _named_ids(labels, names[::-1])).join(
            request
        )

    candidates = [list(_possible_ids(table, taken, classes)) for table in (predictions, labels)]
    pairs = list(itertools.product(*candidates))
    same_name = [(a, b) for a, b in pairs if normalized(a.name) == normalized(b.name)]
    # Ids that have a namesake in the other table are not tried against anything else.
    paired = {i for a, b in same_name if not (a.is_row_number or b.is_row_number) for i in (a, b)}
    other_names = [pair for pair in pairs if pair not in same_name and not paired & set(pair)]
    match = cache(_IdMatch)  # Each match reads two whole columns.

    # Two tables can both count 1, 2, 3, ... and still differ in order, so counters come last.
    matches = [match(a, b) for a, b in same_name if not (a.is_counter and b.is_counter)]
    if not any(each.identifies_labels for each in matches):
        matches = _composite_match(predictions, labels, taken) + matches
    if pairing := _agreed_pairing(matches, request):
        return pairing
    matches = [match(a, b) for a, b in other_names if not (a.is_counter and b.is_counter)]
    if pairing := _agreed_pairing(matches, request):
        return pairing
    counters = [match(a, b) for a, b in same_name if a.is_named and a.is_counter and b.is_counter]
    pairing = _agreed_pairing(counters, request) or Pairing()
    if pairing.order is not None:
        return pairing

    # The rows will be paired by position, unless something shows that to be wrong.
    if request.subset or request.repeats:
        problem = f"{predictions.name} and {labels.name} share no id, so each row needs a label"
        raise QuestionError(problem, _NAME_IDS)
    if not counters:
        for ours, theirs in same_name + other_names:
            if _should_have_matched(ours, theirs):
                _check_unmatched_ids(match(ours, theirs))
    _check_shared_columns(predictions, labels, taken, classes)
    if not counters:
        _check_orders_are_known(predictions, labels)
    return pairing


def _check_orders_are_known(predictions: Table, labels: Table) -> None:
    """Ask if either of two tables without a shared id may have had its rows reordered."""
    for table in predictions, labels:
        if not table.has_known_order:
            raise QuestionError(
                f"{predictions.name} and {labels.name} share no id, and the files of "
                f"{table.name} may be in another order",
                _NAME_IDS,
                _IN_ORDER,
            )
    if by_index := _pairing_by_one_index(predictions, labels):
        raise QuestionError(
            f"{predictions.name} and {labels.name} may have their rows in different orders, as "
            f"{by_index.on!r} is shuffled in one, and the other has no index",
            choice("if that numbers the other's rows", on=by_index.on),
            _IN_ORDER,
        )


def _pairing_by_one_index(predictions: Table, labels: Table) -> Pairing | None:
    """Return the pairing by an index of one table, if that has the other's row numbers, shuffled.

    pandas saves the index of a frame that was sorted, but to Parquet not that of one that was not.
    """
    for table, other in (predictions, labels), (labels, predictions):
        for column in () if _indexes(other) else _indexes(table):
            if _IdColumns(table, (column,)).is_counter:
                continue
            numbers = np.concatenate([block.numbers[column] for block in table.read([column])])
            first = 0 if 0 in numbers else 1  # R counts from 1.
            counter = first + np.arange(len(numbers))
            is_shuffled = (numbers != counter).any() and (np.sort(numbers) == counter).all()
            if not is_shuffled or len(numbers) != other.count_rows():
                continue
            if table is predictions:
                return Pairing((numbers - first).astype(np.intp), column, column.name)
            return Pairing(np.argsort(numbers), None, column.name)
    return None


def _indexes(table: Table) -> list[Column]:
    """Return the columns of numbers that are named as a data frame's index is."""
    named = [c for c in table.columns if table.has_header and is_row_number(c.name)]
    return [column for column in named if column.numbers is not None and not column.is_list]


def _composite_match(
    predictions: Table, labels: Table, taken: Collection[Column]
) -> list[_IdMatch]:
    """Return a match on all shared columns together, if they could make up one id.

    A user's id and an item's id each repeat, but may be unique as a pair.
    """
    shared = [
        (ours, theirs)
        for theirs in labels.columns
        if predictions.has_header and (ours := predictions.find(theirs.name))
        if all(c.texts and c not in taken and not c.has_fractions for c in (ours, theirs))
        if not is_row_number(ours.name)
    ]
    if len(shared) < 2 or all(ours.texts == theirs.texts for ours, theirs in shared):
        return []
    columns = list(zip(*shared, strict=True))
    return [_IdMatch(_IdColumns(predictions, columns[0]), _IdColumns(labels, columns[1]))]


def _named_ids(table: Table, names: list[str]) -> _IdColumns:
    """Return the table's own side of `on="A=B"`, whichever way round that was given."""
    found = (name for name in names if table.find(name) or table.find(name.split(",")[0]))
    return _IdColumns(table, tuple(table.columns_named([next(found, names[0])])))


def _may_be_scores(column: Column, classes: set[str]) -> bool:
    name = column.name
    return column.has_fractions and (is_score(name) or bool(match_names([name], classes)))


def _possible_ids(
    table: Table, taken: Collection[Column], classes: set[str]
) -> Iterator[_IdColumns]:
    """Yield each column that is named as an id, or whose first rows all differ."""
    for column in table.columns:
        if column in taken or not any(column.texts):
            continue
        # A first column without a name looks like an index, but its fractions make it scores.
        is_unnamed_scores = column.has_fractions and is_row_number(column.name)
        is_named = is_id(column.name) and not (is_unnamed_scores or _may_be_scores(column, classes))
        all_differ = len(column.texts) > 1 and column.is_unique and not column.has_fractions
        if is_named or (all_differ and not set(column.texts) <= classes):
            yield _IdColumns(table, (column,))


def _agreed_pairing(matches: list[_IdMatch], request: Request) -> Pairing | None:
    """Return the pairing that the convincing matches agree on, or `None` if there is no sign.

    Raises:
        QuestionError: If they disagree, or if only a doubtful match shows another order of rows.
    """
    convincing, doubtful = [], []
    for match in matches:
        if match.has_one_name and match.ours.is_named and not match.is_same:
            convincing.append(match)
        elif match.has_row_numbers:
            if match.is_shuffled:
                doubtful.append(match)
        elif match.overlap >= 0.5 and match.identifies_labels:
            # Two columns of plain numbers may overlap by chance.
            columns = match.ours.column, match.theirs.column
            if match.is_same or all(is_id(c.name) or c.numbers is None for c in columns):
                convincing.append(match)
            else:
                doubtful.append(match)
    # Beside a row's own id there may be a customer's, which repeats.
    convincing = [match for match in convincing if match.identifies_labels] or convincing
    convincing = [match for match in convincing if match.overlap == 1] or convincing[:1]

    pairings = [match.join(request) for match in convincing]
    orders = {None if each.order is None else each.order.tobytes() for each in pairings}
    if len(orders) == 1:
        return pairings[0]
    if not (unsettled := convincing or doubtful):
        return None
    tables = f"{unsettled[0].ours.table.name} and {unsettled[0].theirs.table.name}"
    raise QuestionError(
        f"{tables} have their rows in different orders, going by {unsettled[-1].on!r}",
        *(choice("if that identifies the rows", on=m.on) for m in unsettled[:MOST_CHOICES]),
        None if convincing else _IN_ORDER,
    )


def _should_have_matched(ours: _IdColumns, theirs: _IdColumns) -> bool:
    """Whether two columns both seem to identify their rows, so that a mismatch is suspicious."""
    if ours.is_row_number or theirs.is_row_number:
        # One file may count from 0, and the other from 1 and in another order.
        head = (theirs if ours.is_row_number else ours).column.numbers
        return head is not None and bool((np.diff(head) < 0).any())
    return normalized(ours.name) == normalized(theirs.name) or (
        ours.look_like_ids and theirs.look_like_ids
    )


def _check_unmatched_ids(match: _IdMatch) -> None:
    """Ask if both tables have ids, and these do not show the rows to be in the same order."""
    ours, theirs = match.ours, match.theirs
    # Numbers from 0 and numbers from 1 match in all rows but one.
    is_off_by_one = round((1 - match.overlap) * len(ours.cells)) == 1
    if match.is_same or (match.has_row_numbers and not is_off_by_one):
        return
    examples = " and ".join(f"{ids.name} {ids.column.texts[0]!r}" for ids in (ours, theirs))
    tables = f"{ours.table.name} and {theirs.table.name}"
    problem = f"{tables} both have ids, which must be spelled alike to match ({examples})"
    raise QuestionError(problem, _IN_ORDER)


def _check_shared_columns(
    predictions: Table, labels: Table, taken: Collection[Column], classes: set[str]
) -> None:
    """Ask if both tables hold one column, such as a feature, in different orders."""
    suspects = []
    for theirs in (column for column in labels.columns if column.texts):
        values = set(theirs.texts)
        if predictions.has_header and (namesake := predictions.find(theirs.name)):
            counterparts = [namesake]
        elif theirs not in taken and len(values) > 2:
            # Under another name, it takes more than two shared values to be the same column.
            counterparts = [c for c in predictions.columns if set(c.texts) == values]
        else:
            continue
        for ours in counterparts:
            size = min(len(ours.texts), len(theirs.texts))
            # Scores of a few values, such as 0, 0.5 and 1, may equal the labels' by chance.
            may_be_scores = _may_be_scores(ours, classes) or (
                ours.has_fractions and len(values) < 4
            )
            if ours not in taken and not may_be_scores and ours.texts[:size] != theirs.texts[:size]:
                suspects.append((ours, theirs))
    # Only a few are compared in full, because each comparison reads both tables.
    for ours, theirs in sorted(suspects, key=lambda pair: pair[0].has_fractions)[:3]:
        if _IdMatch(_IdColumns(predictions, (ours,)), _IdColumns(labels, (theirs,))).is_shuffled:
            problem = f"{predictions.name} and {labels.name} differ in the order of {ours.name!r}"
            raise QuestionError(problem, _NAME_IDS, _IN_ORDER)
