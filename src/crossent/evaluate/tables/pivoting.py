"""Reshapes a long table, which has a row for each id and class, to have one row for each id."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.arrays import arrow_table, as_arrow
from crossent.evaluate.tables.cells import Integers, as_numbers, factorize
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import are_numbered, as_boolean, is_id, naturally_sorted
from crossent.evaluate.tables.table import Table

# These limit the result, which would grow as the rows squared if each id had classes of its own.
_MOST_VALUES, _MOST_VALUES_PER_ROW = 2**24, 16
_NO_ROWS = np.empty(0, np.intp)


def pivot(table: Table, ids: list[Column], class_column: Column, absent: float) -> Table:
    """Return the table with each id's rows gathered into one, in memory.

    A column that is the same in all of an id's rows stays as it is. One that marks a single row of
    each id, as `chosen` does, becomes that row's class. Any other numeric column becomes a list
    column, in which a class without a row gets the score `absent`.
    """
    columns = [column for column in table.columns if column.texts]
    blocks = list(table.read(texts=columns))
    cells = {c: pa.concat_arrays([block.cells.pop(c) for block in blocks]) for c in columns}
    for column in (*ids, class_column):
        if column not in cells:
            raise ValueError(f"{table.name}: {column.name!r} holds lists, and not one name a row")
    classes, class_of = _numbered(table, class_column, cells[class_column])
    id_codes = np.column_stack([_numbered(table, column, cells[column])[1] for column in ids])
    _, first_rows, id_of = np.unique(id_codes, axis=0, return_index=True, return_inverse=True)
    id_of, shape = id_of.reshape(-1), (len(first_rows), len(classes))
    _check_pairs(table, class_column, id_of * shape[1] + class_of, shape)
    by_id = np.argsort(id_of, kind="stable")
    is_unordered = bool(((np.diff(id_of[by_id]) == 0) & (np.diff(class_of[by_id]) < 0)).any())
    if is_unordered or are_numbered(classes):
        place_of = {name: place for place, name in enumerate(naturally_sorted(classes))}
        classes, class_of = list(place_of), np.array([place_of[c] for c in classes])[class_of]

    wide = {}
    for column, values in cells.items():
        if column is class_column:
            continue
        comparable = as_numbers(values) if column.has_fractions else factorize(values)[1]
        marked = _NO_ROWS if column.has_fractions else _marked_rows(values)
        if np.array_equal(comparable, comparable[first_rows][id_of], equal_nan=True):
            wide[column.name] = values.take(first_rows)
        elif np.array_equal(np.sort(id_of[marked]), np.arange(shape[0])):
            wide[column.name] = cells[class_column].take(marked[np.argsort(id_of[marked])])
        elif column.numbers is not None and (column.has_fractions or not is_id(column.name)):
            matrix = np.full(shape, absent)
            matrix[id_of, class_of] = as_numbers(values)
            wide[column.name] = as_arrow(matrix)

    result = arrow_table(table.name, pa.table(wide))
    result.columns = [
        replace(c, classes=classes, is_unordered=is_unordered) if c.is_list else c
        for c in result.columns
    ]
    result.locate, result.notes = lambda row: table.locate(int(first_rows[row])), table.notes
    result.has_decimal_commas = table.has_decimal_commas
    if lacking := shape[0] * shape[1] - len(id_of):
        result.notes.append(f"{lacking:,} pairs of an id and a class have no row: probability 0")
    return result


def _numbered(table: Table, column: Column, cells: pa.Array) -> tuple[list[str], Integers]:
    """Factorize a column, merging cells that differ only in blanks and refusing empty ones."""
    texts, codes = factorize(cells)
    names = {name: code for code, name in enumerate(dict.fromkeys(texts))}
    codes = np.array([names[text] for text in texts])[codes]
    if "" in names:
        row = int((codes == names[""]).argmax())
        raise ValueError(f"{table.locate(row)}: {column.name!r} is empty")
    return list(names), codes


def _marked_rows(cells: pa.Array) -> Integers:
    """Return the rows that say yes, or none unless the column says only yes or no."""
    texts, codes = factorize(cells)
    answers = list(map(as_boolean, texts))
    return _NO_ROWS if None in answers else np.flatnonzero(np.array(answers, bool)[codes])


def _check_pairs(
    table: Table, class_column: Column, pairs: Integers, shape: tuple[int, int]
) -> None:
    """Raise an error unless the ids share their classes, and each has a class at most once.

    `pairs` is each row's flat index into a matrix of `shape`, which is `[ids, classes]`.
    """
    if shape[0] * shape[1] > max(_MOST_VALUES, _MOST_VALUES_PER_ROW * len(pairs)):
        raise ValueError(
            f"{table.name}: its {shape[0]:,} ids share few of the {shape[1]:,} classes in "
            f"{class_column.name!r}; number each id's classes from 0"
        )
    if (repeated := np.flatnonzero(np.bincount(pairs)[pairs] > 1)).size:
        first, second = np.flatnonzero(pairs == pairs[repeated[0]])[:2].tolist()
        raise QuestionError(
            f"{table.locate(second)} has the same id and {class_column.name} as "
            f"{table.locate(first)}",
            choice("to name all the columns of the id, with commas between them", on=...),
        )
    if shape[0] == len(pairs):
        raise QuestionError(
            f"{table.name} has one row for each id", choice("to name the id", on=...)
        )
