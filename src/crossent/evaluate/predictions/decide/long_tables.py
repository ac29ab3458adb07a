"""Handles long tables, which have a row for each id and class.

If the user names the column of classes, such a table is pivoted to have one row for each id. That
is never done unasked. But a long table read as it stands would look like many binary predictions
and give a wrong loss, so this module asks when a table seems to be one.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossent.evaluate.predictions.decide.layout import LARGEST_ROUNDING
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import Choice, QuestionError, choice
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import (
    as_boolean,
    is_bookkeeping,
    is_id,
    is_label,
    is_prediction,
    is_row_number,
    is_score,
)
from crossent.evaluate.tables.pivoting import pivot
from crossent.evaluate.tables.table import Table

# These limits keep the check quick on a large table.
_SAMPLED_IDS, _MOST_SAMPLED_ROWS, _MOST_COLUMNS = 20, 2**15, 12


class _SampledRow(NamedTuple):
    """A row's score, and its cells in the columns that could be ids or classes."""

    score: float
    cells: dict[Column, str]


_Groups = list[list[_SampledRow]]
"""The sampled rows, with a list for each value of one column."""


def one_row_per_id(table: Table, request: Request) -> Table:
    """Return the table pivoted on `request.class_column`, or as it is if that is not given."""
    if request.class_column is None:
        _ask_if_long(table, request)
        return table
    class_column = table.column(request.class_column)
    if request.on is not None:
        own_name = next((name for name in request.on.split("=") if table.find(name)), request.on)
        ids = table.columns_named([own_name])
    else:
        ids = [c for c in table.columns if _is_named_id(c) and c is not class_column]
        # The id of a long table repeats. One that does not only numbers the rows.
        ids = [column for column in ids if not column.is_unique] or ids
    if not ids:
        raise QuestionError(f"{table.name} has no column of ids", choice("to name it", on=...))
    return pivot(table, ids, class_column, -math.inf if request.is_logarithmic else 0.0)


def _ask_if_long(table: Table, request: Request) -> None:
    """Ask if ids repeat beside a single column of scores.

    The rows of one id may then be its classes, or repeated predictions of it.
    """
    scores = _single_score_column(table, request)
    if scores is None or request.repeats or request.multi_label or request.names_scored_class:
        return
    set_aside = {table.find(name) for name in (*request.leave_out, request.weight) if name}
    columns = [c for c in table.columns if c.texts and not c.has_fractions and c not in set_aside]
    columns = sorted(columns, key=lambda column: not _is_named_id(column))[:_MOST_COLUMNS]
    columns = [column for column in columns if column is not scores]
    rows = _sample_rows(table, scores, columns)
    groups = {column: _group_by(rows, column, table.head_is_complete) for column in columns}
    named_ids = [c for c in columns if _is_named_id(c) and c.name != request.by]
    repeating = [c for c in columns if any(len(group) > 1 for group in groups[c])]
    repeats = choice("if each row is a prediction of its own", repeats=True)

    def pivot_choices(ids: Column) -> list[Choice]:
        on = {} if named_ids == [ids] or request.on else {"on": ids.name}
        found = _class_columns(groups[ids])
        return [choice("if each row is for one class", class_column=c.name, **on) for c in found]

    # Any column could be the id, if the scores of each of its values make up a distribution.
    for ids in repeating:
        has_other_role = is_label(ids.name) or is_bookkeeping(ids.name)
        may_be_ids = ids in named_ids or (len(groups[ids]) > 1 and not has_other_role)
        if may_be_ids and _are_distributions(groups[ids], request) and pivot_choices(ids):
            raise _repeated_id_question(table, ids, groups[ids], [*pivot_choices(ids), repeats])

    # All named ids must repeat, because beside a row's own id there may be a customer's.
    if named_ids and set(named_ids) <= set(repeating):
        ids = named_ids[0]
        raise _repeated_id_question(table, ids, groups[ids], [repeats, *pivot_choices(ids)])

    has_ids = any(column.is_unique and not is_row_number(column.name) for column in columns)
    if not has_ids and (classes := _class_column_without_ids(table, scores, columns)):
        problem = f"{table.name} seems to have a row for each class in {classes.name!r}"
        raise QuestionError(f"{problem}, and no id that says which rows belong together", repeats)


def _class_column_without_ids(table: Table, scores: Column, columns: list[Column]) -> Column | None:
    """Return the column of classes in a long table of two classes that has lost its ids.

    Its two values alternate or come in two halves, and the scores have a mean of exactly one half.
    """
    for column in columns:
        cells, name = column.texts, column.name
        runs = sum(a != b for a, b in itertools.pairwise(cells)) + 1
        is_regular = len(cells) >= 6 and len(set(cells)) <= 2 and runs in (1, 2, len(cells))
        if is_regular and not (is_bookkeeping(name) or is_label(name) or is_prediction(name)):
            centred = (block.numbers[scores] - 0.5 for block in table.read([scores]))
            excess, spread = np.sum([(x.sum(), abs(x).sum()) for x in centred], axis=0)
            return column if abs(excess) < 1e-6 * spread else None
    return None


def _repeated_id_question(
    table: Table, ids: Column, groups: _Groups, choices: list[Choice]
) -> QuestionError:
    example = next(group for group in groups if len(group) > 1)[0].cells[ids]
    problem = f"has one column of scores, and several rows for the {ids.name} {example!r}"
    return QuestionError(f"{table.name} {problem}", *choices)


def _are_distributions(groups: _Groups, request: Request) -> bool:
    """Whether each group's scores could be those of all the classes of one id."""
    if request.is_logarithmic:
        # Logits have no fixed sum, but each id has equally many, and ids outnumber classes.
        return len(groups) > len(groups[0]) and len(set(map(len, groups))) == 1
    sums = [sum(row.score for row in group) for group in groups]
    return any(all(abs(x / total - 1) <= LARGEST_ROUNDING for x in sums) for total in (1, 100))


def _is_named_id(column: Column) -> bool:
    return is_id(column.name) and not is_row_number(column.name) and any(column.texts)


def _single_score_column(table: Table, request: Request) -> Column | None:
    """Return the column of scores, if the table seems to have only one."""
    found = [column for column in table.columns if column.has_fractions]
    found = [column for column in found if column.name not in (request.weight, request.label)]
    found = table.columns_named(request.prob) or [c for c in found if is_score(c.name)] or found
    is_single = len(found) == 1 and found[0].numbers is not None and not found[0].is_list
    return found[0] if is_single else None


def _sample_rows(table: Table, scores: Column, columns: list[Column]) -> list[_SampledRow]:
    """Return the first rows, or enough of the table to see all rows of its first few ids."""
    assert scores.numbers is not None
    rows = [
        _SampledRow(x, {c: c.texts[i] for c in columns})
        for i, x in enumerate(scores.numbers.tolist())
    ]
    all_different = [column for column in columns if len(set(column.texts)) == len(rows)]
    # A table that is sorted by class, as `melt` leaves it, starts with one class throughout.
    may_be_sorted_by_class = any(
        len(set(c.texts)) == 1 and not (is_bookkeeping(c.name) or is_prediction(c.name))
        for c in columns
    )
    if table.head_is_complete or not (all_different and may_be_sorted_by_class):
        return rows
    first_ids: dict[Column, pa.Array] = {}
    later: dict[int, _SampledRow] = {}
    for block in table.read([scores], columns):
        if len(later) > _MOST_SAMPLED_ROWS:
            break
        for column in all_different:
            cells = block.cells[column]
            ids = first_ids.setdefault(column, cells[:_SAMPLED_IDS])
            for index in pc.indices_nonzero(pc.is_in(cells, ids))[:_MOST_SAMPLED_ROWS].to_pylist():
                if block.start + index >= len(rows):
                    found = {c: text_of(block.cells[c][index].as_py()) for c in columns}
                    later[block.start + index] = _SampledRow(
                        float(block.numbers[scores][index]), found
                    )
    return rows[:_SAMPLED_IDS] + list(later.values())


def _group_by(rows: list[_SampledRow], column: Column, is_whole_table: bool) -> _Groups:
    """Group the rows by a column. A sample loses its last group, which it may have cut short."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.cells[column]].append(row)
    found = list(groups.values())
    return found if is_whole_table or len(found) == 1 else found[:-1]


def _class_columns(groups: _Groups) -> list[Column]:
    """Return the columns that most likely name each row's class, given the rows of each id.

    Such a column has different values within one id, and the same values again in other ids.
    """
    objections = {}
    for column in groups[0][0].cells:
        by_id = [tuple(row.cells[column] for row in group) for group in groups]
        values = {value for cells in by_id for value in cells}
        recur = len(values) < sum(map(len, by_id)) or len(by_id) == 1
        if recur and all(len(set(cells)) == len(cells) for cells in by_id):
            # With two classes, a column that marks the true one tells the rows apart too. It is
            # known by its values of yes and no, their changing order, or its name.
            is_yes_or_no = None not in map(as_boolean, values)
            objections[column] = is_yes_or_no, len(set(by_id)) > 1, is_label(column.name)
    return [column for column in objections if objections[column] == min(objections.values())]
