"""Pairs the rows of two tables: by ids, or by position where nothing speaks against it."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import Integers
from crossent.evaluate.tables.names import is_id, is_row_number, is_score, match_names, normalized
from crossent.evaluate.tables.table import Column, Table

# Each step overlooks more of an id's spelling, and is tried only if those before match too few.
_SPELLINGS = [
    [],
    [(r"\.0$", "")],  # a data frame writes 7 as 7.0 once its column has held a missing value
    [
        (r"^.*[/\\]|\.[a-z][a-z0-9]{0,4}$", ""),  # a file's folder and extension
        (r"[^\pL\pN]+", "_"),
        (r"(\pL)_(\d)", r"\1\2"),
        (r"(^|\D)0+(\d)", r"\1\2"),
    ],
    [(r"^\D+(\d+)\D*$", r"\1")],
]
_TEXT = pa.large_string()
_IN_ORDER = choice("if the rows are in the same order", in_order=True)
_NAME_IDS = choice("to name their ids", on=...)


class Pairing(NamedTuple):
    """For each row of the predictions, its row among the labels; `None` if that is the same."""

    order: Integers | None = None
    key: Column | None = None
    on: str | None = None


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
        parts = [pc.utf8_trim_whitespace(self.table.all_cells(c).cast(_TEXT)) for c in self.columns]
        return pc.binary_join_element_wise(*parts, pa.scalar(",", _TEXT)) if parts[1:] else parts[0]

    @cached_property
    def is_counter(self) -> bool:
        """Whether the first rows count up from 0 or 1, which says nothing of what they are."""
        head = None if self.columns[1:] else self.column.numbers
        return head is not None and head[0] in (0, 1) and bool((np.diff(head) == 1).all())

    @property
    def is_row_number(self) -> bool:
        return self.is_counter and not self.is_named

    @property
    def is_named(self) -> bool:
        return is_id(self.column.name) and not is_row_number(self.column.name)

    @property
    def look_like_ids(self) -> bool:
        """By their name, or by being neither numbers nor sentences."""
        are_codes = self.column.numbers is None and not any(" " in c for c in self.column.texts)
        return are_codes or is_id(self.column.name)

    def describe(self, row: int) -> str:
        return f"{self.table.locate(row)}: the {self.name} {self.cells[row].as_py()!r}"


class _IdMatch:
    """Two columns of ids, numbered alike: equal ids get equal numbers."""

    def __init__(self, ours: _IdColumns, theirs: _IdColumns) -> None:
        self.ours, self.theirs = ours, theirs
        names = ours.name, theirs.name
        self.has_one_name = normalized(names[0]) == normalized(names[1])
        self.on = names[0] if self.has_one_name else "=".join(names)
        keys, split = pa.chunked_array(ours.cells.chunks + theirs.cells.chunks), len(ours.cells)
        self.share, sizes = -1.0, None
        for step, changes in enumerate(_SPELLINGS):
            # `img_7` may be `7`, but `train_7` is not `test_7`.
            if step == 3 and (ours.column.numbers is None) == (theirs.column.numbers is None):
                break
            keys = pc.utf8_lower(keys) if step == 2 else keys
            for pattern, replacement in changes:
                keys = pc.replace_substring_regex(keys, pattern, replacement)
            encoded = keys.dictionary_encode(null_encoding="encode")
            codes = np.split(np.concatenate([c.indices for c in encoded.chunks]), [split])
            counts = [np.bincount(c, minlength=len(encoded.chunks[-1].dictionary)) for c in codes]
            sizes = sizes or list(map(np.count_nonzero, counts))
            share = np.count_nonzero(np.minimum(*counts)) / min(sizes)
            if share > self.share and sizes == list(map(np.count_nonzero, counts)):
                self.codes, self.counts, self.share = codes, counts, share
            if self.share == 1:
                break
        self.is_same = np.array_equal(self.codes[0], self.codes[1])
        self.is_shuffled = not self.is_same and np.array_equal(self.counts[0], self.counts[1])

    def join(self, request: Request) -> Pairing:
        ours, theirs = self.ours, self.theirs
        if self.is_same:
            return Pairing(None, ours.column, self.on)
        # Ids that mostly match show that the order is another, or that rows are lacking.
        is_unrelated = self.share < 0.5 and len(ours.cells) == len(theirs.cells)
        otherwise = [choice("to name other ids", on=...), _IN_ORDER if is_unrelated else None]
        for ids in ours, theirs:
            if (row := pc.index(ids.cells.fill_null(""), "").as_py()) >= 0:
                raise QuestionError(f"{ids.table.locate(row)}: the {ids.name} is empty")
        repeats = choice("to score each, as for repeated cross-validation", repeats=True)
        for side, ids, choices in (1, theirs, otherwise), (0, ours, [repeats]):
            again = np.flatnonzero(self.counts[side][self.codes[side]] > 1)
            if again.size and not (ids is ours and request.repeats):
                first, second = np.flatnonzero(self.codes[side] == self.codes[side][again[0]])[:2]
                raise QuestionError(
                    f"{ids.describe(second)} is repeated from row {first + 1}", *choices
                )
        subset = choice("to score only the rows that have predictions", subset=True)
        for side, ids, other, choices in (0, ours, theirs, otherwise), (1, theirs, ours, [subset]):
            lost = np.flatnonzero(self.counts[1 - side][self.codes[side]] == 0)
            if lost.size and not (ids is theirs and request.subset):
                missing = f"is missing from {other.table.name} ({lost.size:,} missing in all)"
                raise QuestionError(f"{ids.describe(lost[0])} {missing}", *choices)
        rows = np.empty(len(self.counts[1]), np.intp)
        rows[self.codes[1]] = np.arange(len(self.codes[1]))
        return Pairing(rows[self.codes[0]], ours.column, self.on)


def pair_rows(
    predictions: Table,
    labels: Table,
    taken: Collection[Column],
    classes: set[str],
    request: Request,
) -> Pairing:
    """Join on the ids that the request names or that the tables share, or else by position."""
    if request.in_order:
        return Pairing()
    if request.on is not None:
        names = [request.on] if predictions.find(request.on) else request.on.split("=", 1)
        return _IdMatch(_named(predictions, names), _named(labels, names[::-1])).join(request)

    sides = [list(_candidates(table, taken, classes)) for table in (predictions, labels)]
    pairs = list(itertools.product(*sides))
    twins = [(a, b) for a, b in pairs if normalized(a.column.name) == normalized(b.column.name)]
    paired = {ids for a, b in twins if not (a.is_row_number or b.is_row_number) for ids in (a, b)}
    others = [pair for pair in pairs if pair not in twins and not paired & set(pair)]
    match = cache(_IdMatch)
    # Two tables can have the same row numbers and different orders, so those come last.
    for group in twins, others:
        matches = [match(a, b) for a, b in group if not (a.is_counter and b.is_counter)]
        if group is twins and not any(m.counts[1].max() == 1 for m in matches):
            matches[:0] = _composite(predictions, labels, taken)
        if pairing := _by_evidence(matches, request):
            return pairing
    counters = [match(a, b) for a, b in twins if a.is_named and a.is_counter and b.is_counter]
    pairing = _by_evidence(counters, request) or Pairing()
    if pairing.order is None:
        if request.subset or request.repeats:
            problem = f"{predictions.name} and {labels.name} share no id, so each row needs a label"
            raise QuestionError(problem, _NAME_IDS)
        if not counters:
            _check_unmatched(match(a, b) for a, b in twins + others if _are_rivals(a, b))
        _check_shared_columns(predictions, labels, taken, classes)
    return pairing


def _composite(predictions: Table, labels: Table, taken: Collection[Column]) -> list[_IdMatch]:
    """Shared columns that each repeat, as a user's and an item's id do, may be unique together."""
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


def _named(table: Table, names: list[str]) -> _IdColumns:
    """The table's own side of `A=B`, whichever way round that was given."""
    found = (name for name in names if table.find(name) or table.find(name.split(",")[0]))
    return _IdColumns(table, tuple(table.columns_named([next(found, names[0])])))


def _may_be_scores(column: Column, classes: set[str]) -> bool:
    name = column.name
    return column.has_fractions and (is_score(name) or bool(match_names([name], classes)))


def _candidates(table: Table, taken: Collection[Column], classes: set[str]) -> Iterator[_IdColumns]:
    for column in table.columns:
        cells = set(column.texts)
        is_unique = 1 < len(cells) == len(column.texts) and not cells <= classes
        if column in taken or not any(cells):
            continue
        is_named = is_id(column.name) and not (column.has_fractions and is_row_number(column.name))
        is_named = is_named and not _may_be_scores(column, classes)
        if is_named or (is_unique and not column.has_fractions):
            yield _IdColumns(table, (column,))


def _by_evidence(matches: list[_IdMatch], request: Request) -> Pairing | None:
    """The pairing that the matches agree on, if they hold any that is more than chance."""
    sure, unsure = [], []
    for match in matches:
        ends = match.ours, match.theirs
        is_unique = match.counts[1].max() == 1
        if match.has_one_name and match.ours.is_named and not match.is_same:
            sure.append(match)
        elif any(ids.is_row_number for ids in ends):
            unsure += [match] if match.is_shuffled else []
        elif match.share >= 0.5 and is_unique:
            are_ids = all(is_id(ids.column.name) or ids.column.numbers is None for ids in ends)
            (sure if are_ids or match.is_same else unsure).append(match)
    # Beside a row's own id there may be a customer's, which repeats.
    sure = [match for match in sure if match.counts[1].max() == 1] or sure
    sure = [match for match in sure if match.share == 1] or sure[:1]
    pairings = [match.join(request) for match in sure]
    if len({None if p.order is None else p.order.tobytes() for p in pairings}) == 1:
        return pairings[0]
    if not (doubts := sure or unsure):
        return None
    tables = f"{doubts[0].ours.table.name} and {doubts[0].theirs.table.name}"
    choices = [choice("if that identifies the rows", on=match.on) for match in doubts[:4]]
    raise QuestionError(
        f"{tables} have their rows in different orders, going by {doubts[-1].on!r}",
        *choices,
        None if sure else _IN_ORDER,
    )


def _are_rivals(ours: _IdColumns, theirs: _IdColumns) -> bool:
    """Whether two columns that did not match should have, as both identify their rows."""
    if ours.is_row_number or theirs.is_row_number:
        # One file may count from 0, and the other from 1 and in another order.
        head = (theirs if ours.is_row_number else ours).column.numbers
        return head is not None and bool((np.diff(head) < 0).any())
    return normalized(ours.name) == normalized(theirs.name) or (
        ours.look_like_ids and theirs.look_like_ids
    )


def _check_unmatched(matches: Iterable[_IdMatch]) -> None:
    for match in matches:
        ours, theirs = ends = match.ours, match.theirs
        is_off_by_one = round((1 - match.share) * len(ours.cells)) == 1
        if not match.is_same and (is_off_by_one or not any(ids.is_row_number for ids in ends)):
            examples = " and ".join(f"{ids.name} {ids.column.texts[0]!r}" for ids in ends)
            tables = f"{ours.table.name} and {theirs.table.name}"
            problem = f"{tables} both have ids, which must be spelled alike to match ({examples})"
            raise QuestionError(problem, _IN_ORDER)


def _check_shared_columns(
    predictions: Table, labels: Table, taken: Collection[Column], classes: set[str]
) -> None:
    """A column that both tables hold in different orders rules out pairing by position."""
    suspects = []
    for theirs in (column for column in labels.columns if column.texts):
        twin, cells = predictions.has_header and predictions.find(theirs.name), set(theirs.texts)
        # Under another name, it takes more than two values to be the same column.
        alike = (c for c in predictions.columns if len(cells) > 2 and set(c.texts) == cells)
        for ours in [twin] if twin else () if theirs in taken else alike:
            size = min(len(ours.texts), len(theirs.texts))
            is_free = ours not in taken and not _may_be_scores(ours, classes)
            is_score_like = ours.has_fractions and len(cells) < 4
            if is_free and not is_score_like and ours.texts[:size] != theirs.texts[:size]:
                suspects.append((ours, theirs))
    for ours, theirs in sorted(suspects, key=lambda pair: pair[0].has_fractions)[:3]:
        if _IdMatch(_IdColumns(predictions, (ours,)), _IdColumns(labels, (theirs,))).is_shuffled:
            problem = f"{predictions.name} and {labels.name} differ in the order of {ours.name!r}"
            raise QuestionError(problem, _NAME_IDS, _IN_ORDER)
