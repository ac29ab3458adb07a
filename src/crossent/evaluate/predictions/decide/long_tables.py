"""Tables with a row for each id and class: pivoted when asked for, and asked about when likely."""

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
from crossent.evaluate.tables.table import Column, Table

_SAMPLED_IDS, _MOST_SAMPLED_ROWS, _MOST_COLUMNS = 20, 2**15, 12


class _SampledRow(NamedTuple):
    score: float
    cells: dict[Column, str]


def one_row_per_id(table: Table, request: Request) -> Table:
    """The table, pivoted on the request's column of classes if it names one."""
    if request.class_column is None:
        _ask_if_ids_repeat(table, request)
        return table
    class_column = table.column(request.class_column)
    if request.on is not None:
        ids = table.columns_named(
            [next((x for x in request.on.split("=") if table.find(x)), request.on)]
        )
    else:
        ids = [c for c in table.columns if _is_named_id(c) and c is not class_column]
        # The rows may be numbered too, as well as the things that they are about.
        ids = [c for c in ids if len(set(c.texts)) < len(c.texts)] or ids
    if not ids:
        raise QuestionError(f"{table.name} has no column of ids", choice("to name it", on=...))
    return pivot(table, ids, class_column, -math.inf if request.is_logarithmic else 0.0)


def _ask_if_ids_repeat(table: Table, request: Request) -> None:
    """Beside a lone column of scores, an id's rows may be its classes or its repeats."""
    scores = _lone_scores(table, request)
    if scores is None or request.repeats or request.multi_label or request.names_scored_class:
        return
    set_aside = {table.find(name) for name in (*request.leave_out, request.weight) if name}
    columns = [c for c in table.columns if c.texts and not c.has_fractions and c not in set_aside]
    columns = sorted(columns, key=lambda column: not _is_named_id(column))[:_MOST_COLUMNS]
    columns = [column for column in columns if column is not scores]
    rows = _sample(table, scores, columns)
    groups = {column: _groups(rows, column, table.head_is_complete) for column in columns}
    named = [c for c in columns if _is_named_id(c) and c.name != request.by]
    repeated = [column for column in columns if any(group[1:] for group in groups[column])]
    repeats = choice("if each row is a prediction of its own", repeats=True)

    def ways_to_pivot(ids: Column) -> list[Choice]:
        on = {} if named == [ids] or request.on else {"on": ids.name}
        found = _class_columns(groups[ids])
        return [choice("if each row is for one class", class_column=c.name, **on) for c in found]

    for ids in repeated:
        may_be_ids = groups[ids][1:] and not (is_label(ids.name) or is_bookkeeping(ids.name))
        is_long = (may_be_ids or ids in named) and _are_distributions(groups[ids], request)
        if is_long and (ways := ways_to_pivot(ids)):
            raise _question(table, ids, groups[ids], [*ways, repeats])
    # Beside a row's own id there may be a customer's, which repeats.
    if named and set(named) <= set(repeated):
        raise _question(table, named[0], groups[named[0]], [repeats, *ways_to_pivot(named[0])])
    has_ids = any(len(set(c.texts)) == len(c.texts) and not is_row_number(c.name) for c in columns)
    if not has_ids and (classes := _class_column_without_ids(table, scores, columns)):
        problem = f"{table.name} seems to have a row for each class in {classes.name!r}"
        raise QuestionError(f"{problem}, and no id that says which rows belong together", repeats)


def _class_column_without_ids(table: Table, scores: Column, columns: list[Column]) -> Column | None:
    """One that takes two values in turn or in halves, where the scores add up to 1 a pair."""
    for column in columns:
        cells = column.texts
        runs = sum(a != b for a, b in itertools.pairwise(cells)) + 1
        is_regular = len(cells) >= 6 and len(set(cells)) <= 2 and runs in (1, 2, len(cells))
        if is_regular and not any(
            f(column.name) for f in (is_bookkeeping, is_label, is_prediction)
        ):
            values = (block.numbers[scores] for block in table.read([scores]))
            excess, spread = np.sum([(np.sum(x - 0.5), np.sum(abs(x - 0.5))) for x in values], 0)
            return column if abs(excess) < 1e-6 * spread else None
    return None


def _question(
    table: Table, ids: Column, groups: list[list[_SampledRow]], ways: list[Choice]
) -> QuestionError:
    example = next(group for group in groups if group[1:])[0].cells[ids]
    problem = f"has one column of scores, and several rows for the {ids.name} {example!r}"
    return QuestionError(f"{table.name} {problem}", *ways)


def _are_distributions(groups: list[list[_SampledRow]], request: Request) -> bool:
    """Whether each id's scores may be those of all its classes."""
    if request.is_logarithmic:  # Logits have no sum, but the ids have as many of them each.
        return len(groups) > len(groups[0]) and len(set(map(len, groups))) == 1
    sums = [sum(row.score for row in group) for group in groups]
    return any(all(abs(x / whole - 1) <= LARGEST_ROUNDING for x in sums) for whole in (1, 100))


def _is_named_id(column: Column) -> bool:
    return is_id(column.name) and not is_row_number(column.name) and any(column.texts)


def _lone_scores(table: Table, request: Request) -> Column | None:
    """The column of scores, if the table seems to have only one."""
    found = [column for column in table.columns if column.has_fractions]
    found = [column for column in found if column.name not in (request.weight, request.label)]
    found = table.columns_named(request.prob) or [c for c in found if is_score(c.name)] or found
    is_lone = len(found) == 1 and found[0].numbers is not None and not found[0].is_list
    return found[0] if is_lone else None


def _sample(table: Table, scores: Column, columns: list[Column]) -> list[_SampledRow]:
    """The first rows, and the later ones that repeat one of their first ids."""
    assert scores.numbers is not None
    rows = [
        _SampledRow(x, {c: c.texts[i] for c in columns})
        for i, x in enumerate(scores.numbers.tolist())
    ]
    unique = [column for column in columns if len(set(column.texts)) == len(rows)]
    # A table that is sorted by class, as `melt` leaves it, starts with one class throughout.
    is_sorted = any(
        len(set(c.texts)) == 1 and not (is_bookkeeping(c.name) or is_prediction(c.name))
        for c in columns
    )
    if table.head_is_complete or not (unique and is_sorted):
        return rows
    first_ids: dict[Column, pa.Array] = {}
    later: dict[int, _SampledRow] = {}
    for block in table.read([scores], columns):
        if len(later) > _MOST_SAMPLED_ROWS:
            break
        for column in unique:
            cells = block.cells[column]
            ids = first_ids.setdefault(column, cells[:_SAMPLED_IDS])
            for index in pc.indices_nonzero(pc.is_in(cells, ids))[:_MOST_SAMPLED_ROWS].to_pylist():
                if block.start + index >= len(rows):
                    found = {c: text_of(block.cells[c][index].as_py()) for c in columns}
                    later[block.start + index] = _SampledRow(
                        float(block.numbers[scores][index]), found
                    )
    return rows[:_SAMPLED_IDS] + list(later.values())


def _groups(rows: list[_SampledRow], column: Column, is_all: bool) -> list[list[_SampledRow]]:
    """The rows of each of a column's values, without the last one, which may be cut short."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.cells[column]].append(row)
    found = list(groups.values())
    return found if is_all else found[:-1] or found


def _class_columns(groups: list[list[_SampledRow]]) -> list[Column]:
    """The likeliest columns that tell an id's rows apart, with values that other ids have too."""
    doubts = {}
    for column in groups[0][0].cells:
        lists = [tuple(row.cells[column] for row in group) for group in groups]
        values = {value for own in lists for value in own}
        are_shared = len(values) < sum(map(len, lists)) or not lists[1:]
        if are_shared and all(len(set(own)) == len(own) for own in lists):
            # With two classes, a column that marks the true one tells the rows apart too.
            is_yes_or_no = None not in map(as_boolean, values)
            doubts[column] = is_yes_or_no, len(set(lists)) > 1, is_label(column.name)
    return [column for column in doubts if doubts[column] == min(doubts.values())]
