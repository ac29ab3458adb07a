"""Finds the header and the data in rows of text, which come from a CSV file or a sheet."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from crossent.evaluate.tables.cells import parse_number
from crossent.evaluate.tables.names import has_any, is_id, is_label, is_score
from crossent.evaluate.tables.table import Batch, NoRows, Table

RowSource = Callable[[], Iterator[list[str]]]
"""A function that gives a file's rows from the first, without the empty ones."""
GridScan = Callable[[int, int, Mapping[int, bool], int], Iterator[Batch]]
"""A `Scan` that first takes the number of columns, and of rows to skip."""

MOST_TITLE_ROWS = 20
"""A header with a wanted name is looked for in this many rows."""
_LETTER_LABELS = {"n", "N", "x", "X", "y", "Y"}


def head_rows(rows: Iterable[list[str]]) -> list[list[str]]:
    """Return the first rows, without blanks around the cells or empty cells at the end."""
    head, size = [], 0
    for row in rows:
        cells = [cell.strip() for cell in row]
        head.append(cells[: max(index for index, cell in enumerate(cells) if cell) + 1])
        size += sum(map(len, row))
        if size > 2**17 and len(head) >= 8:
            break
    return head


def usual_width(head: list[list[str]]) -> int:
    """Return the commonest number of cells in a row, or the largest of several that tie."""
    counts = Counter(map(len, head))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def grid_table(
    name: str,
    rows: RowSource,
    expected: int | None,
    wanted: Collection[str],
    scan: GridScan | None = None,
) -> Table:
    """Return the table below any titles.

    `expected` is an estimate of the number of rows, and `wanted` is as in `Files`. `scan` is a
    faster way to read the same rows, if the format has one.
    """
    if not (head := head_rows(rows())):
        raise NoRows(name, "is empty")
    written_widths = list(map(len, itertools.islice(rows(), len(head))))
    top, names, is_header, is_sure = _first_row(head, written_widths, wanted)
    # Empty cells at the end of a row are not in the head, so each of these may be too few: the
    # header leaves a column unnamed; a short row lacks its last cells; a last column has few cells.
    filled_width = min(max(map(len, head[top : top + 2])), usual_width(head))
    cells_per_row = Counter(written_widths[top:]).most_common(1)[0][0]
    width = max(len(names), filled_width, cells_per_row)

    def table(has_header: bool) -> Table:
        # Without a header, a short row of numbers is damaged data and no title.
        damaged = (index for index in range(top) if not has_header and looks_like_data(head[index]))
        titles = next(damaged, top)
        # `numpy.savetxt` writes its header as a comment.
        given = [names[0].removeprefix("# "), *names[1:]] if has_header else []
        skipped = titles + 1 if has_header else titles
        read = partial(scan or partial(_scan, name, rows), width, skipped)
        found = Table(name, given + [""] * (width - len(given)), read, expected)
        found.is_text = True
        if titles:
            found.notes.append(f"{name}: rows of text above the table were skipped: {titles}")
        return found

    try:
        found = table(is_header)
    except NoRows as error:
        error.header, error.as_data = names, partial(table, False)
        raise
    if not is_sure:
        found.with_other_header = partial(table, not is_header)
    return found


class _FirstRow(NamedTuple):
    """The row at which a table starts, below any titles."""

    place: int
    cells: list[str]
    is_header: bool
    is_sure: bool


def _first_row(
    head: list[list[str]], written_widths: list[int], wanted: Collection[str]
) -> _FirstRow:
    """Return the first row of full width that is not a title, or one above it that is `wanted`.

    `written_widths` count the empty cells at each row's end too.
    """
    usual = usual_width(head)
    top = next(index for index, row in enumerate(head) if len(row) >= usual)
    while top + 2 < len(head) and _is_title(*head[top : top + 3]):
        top += 1
    # A title may have a wanted name too, but is shorter than the header.
    if places := [place for place in range(top + 1) if has_any(head[place], wanted)]:
        top = max(places, key=lambda place: len(head[place]))
        # R writes no cell above its row names. An empty one at the end is another column's.
        unnamed = [""] if written_widths[top] == usual - 1 else []
        return _FirstRow(top, unnamed + head[top], is_header=True, is_sure=True)
    is_header, is_sure = _is_header(head[top], head[top + 1 :])
    if not (is_header and is_sure) and top and _names_all_but_one(head[top - 1], usual):
        # R's header is one cell short, so it was passed over above.
        return _FirstRow(top - 1, ["", *head[top - 1]], is_header=True, is_sure=True)
    return _FirstRow(top, head[top], is_header, is_sure)


def row_batches(
    name: str,
    rows: Iterable[list[str]],
    start: int,
    width: int,
    positions: Mapping[int, bool],
    size: int,
) -> Iterator[Batch]:
    """Yield rows of text as batches of columns. The first has the index `start` in the table."""
    data = enumerate(rows, start)
    while batch := list(itertools.islice(data, min(size, 2**17 // width + 1))):
        for index, row in batch:
            if len(row) > width and any(map(str.strip, row[width:])):
                problem = f"it has more cells than the {width} columns"
                raise ValueError(f"{name}, row {index + 1}: {problem}")
        yield {
            position: pa.array([row[position] if position < len(row) else "" for _, row in batch])
            for position in positions
        }


def _scan(
    name: str, rows: RowSource, width: int, skip: int, positions: Mapping[int, bool], size: int
) -> Iterator[Batch]:
    return row_batches(name, itertools.islice(rows(), skip, None), 0, width, positions, size)


def _is_title(row: list[str], below: list[str], data: list[str]) -> bool:
    """Whether a row of words stands above a better header."""
    names = [cell for cell in below if cell]
    are_distinct = len(set(names)) == len(names)
    covers_all_columns = len(names) >= sum(map(bool, row)) and len(below) >= len(data)
    # A first row of data may have only words, such as `a1,yes,NA`.
    loses_usual_names = _usual_names(below) == 0 and _usual_names(row) > 1
    is_better = are_distinct and covers_all_columns and not loses_usual_names
    return is_better and not any(map(_is_number, row + below)) and looks_like_data(data)


def _usual_names(row: list[str]) -> int:
    return sum(is_label(cell) or is_id(cell) or is_score(cell) for cell in row)


def _names_all_but_one(row: list[str], width: int) -> bool:
    """Whether a row is a header as R writes it, with no cell above the row names."""
    return len(row) == width - 1 > 1 and not looks_like_data(row)


def _is_header(row: list[str], below: list[list[str]]) -> tuple[bool, bool]:
    """Return whether `row` names the columns, and whether that is certain.

    Numbers do not settle it, because the columns of classes may be named 0, 1, 2.
    """
    if not below:
        return not looks_like_data(row), True
    columns = [[r[i] for r in below if i < len(r) and r[i]] for i in range(len(row))]
    # Each cell of the row that is not a number is paired with the cells under it.
    words = [(c, under) for c, under in zip(row, columns, strict=True) if c and not _is_number(c)]
    numbers = [parse_number(cell) for cell in row if _is_number(cell)]

    is_word_above_numbers = any(under and all(map(_is_number, under)) for _, under in words)
    if is_word_above_numbers:
        return True, True
    has_repeated_number = len(set(numbers)) < len(numbers)
    if looks_like_data(row) or has_repeated_number:
        return False, True
    if any(_is_usual_column_name(word, under) for word, under in words):
        return True, True
    if any(word in under for word, under in words):  # A name would not come again as a value.
        return False, len(row) == 1
    if len(row) == 1 and numbers:
        return False, row != ["0"]  # pandas calls a column without a name `0`.

    # Numbers that name classes rise, and are written without a decimal point.
    has_point = any("." in cell for cell in row if _is_number(cell))
    look_like_classes = numbers == sorted(numbers) and not has_point
    if sorted(numbers) == [0, 1]:
        # This could well be a one-hot label, unless pandas left the cell above its index empty.
        has_unnamed_index = not row[0]
        return look_like_classes or has_unnamed_index, has_unnamed_index
    return look_like_classes or looks_like_data(below[0]), False


def _is_usual_column_name(word: str, cells_under: list[str]) -> bool:
    """Whether a word is a name such as `label` or `id`, and not a value like those under it."""
    # `y` is a usual name for labels, but it is also a label itself in a column of y/n or x/y.
    may_be_a_value = len(word) == 1 and any(cell in _LETTER_LABELS for cell in cells_under)
    return (is_label(word) or is_id(word)) and not may_be_a_value


def looks_like_data(row: list[str]) -> bool:
    """Whether a row has a number that would not name a class, such as 0.25."""
    # `numpy.savetxt` writes 1 as 1.000000000000000000e+00, which is data and never a class's name.
    return any(parse_number(cell) % 1 > 0 or ("e+0" in cell and _is_number(cell)) for cell in row)


def _is_number(cell: str) -> bool:
    return not math.isnan(parse_number(cell))
