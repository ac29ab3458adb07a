"""Rows of text, from a CSV file or a sheet: which one is the header, and where the data starts."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import pyarrow as pa

from crossent.evaluate.tables.cells import parse_number
from crossent.evaluate.tables.names import is_id, is_label
from crossent.evaluate.tables.table import Batch, Table

RowSource = Callable[[], Iterator[list[str]]]
"""Gives a file's rows from the first, without the empty ones."""
GridScan = Callable[[int, int, Mapping[int, bool], int], Iterator[Batch]]
"""A `Scan` that first takes the number of columns, and of rows to skip."""


def head_rows(rows: Iterable[list[str]]) -> list[list[str]]:
    """The first rows, without blanks around the cells or empty cells at the end."""
    head, size = [], 0
    for row in rows:
        cells = [cell.strip() for cell in row]
        head.append(cells[: max(index for index, cell in enumerate(cells) if cell) + 1])
        size += sum(map(len, row))
        if size > 2**17 and len(head) >= 8:
            break
    return head


def usual_width(head: list[list[str]]) -> int:
    counts = Counter(map(len, head))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def grid_table(
    name: str, rows: RowSource, expected: int | None, scan: GridScan | None = None
) -> Table:
    """The table below any titles. `scan` is a faster way to the same rows."""
    if not (head := head_rows(rows())):
        raise ValueError(f"{name} is empty")
    usual = usual_width(head)
    top = next(index for index, row in enumerate(head) if len(row) >= usual)
    while top + 2 < len(head) and _is_title(*head[top : top + 3]):
        top += 1
    is_header, is_sure = _is_header(head[top], head[top + 1 :])
    names, width = head[top], max(map(len, head[top : top + 2]))
    if not (is_header and is_sure) and top and _names_all_but_one(head[top - 1], usual):
        top, names, is_header, is_sure = top - 1, ["", *head[top - 1]], True, True
    # A column may have no name and few cells, if most rows have room for it.
    room = Counter(map(len, itertools.islice(rows(), top, len(head)))).most_common(1)[0][0]
    width = max(len(names), min(width, usual), room)

    def table(has_header: bool) -> Table:
        # Without a header, a short row of numbers is damaged data and no title.
        short = (index for index in range(top) if not has_header and _has_fraction(head[index]))
        titles = next(short, top)
        # `numpy.savetxt` writes its header as a comment.
        given = [names[0].removeprefix("# "), *names[1:]] if has_header else []
        read = partial(scan or partial(_scan, name, rows), width, titles + has_header)
        found = Table(name, given + [""] * (width - len(given)), read, expected)
        if titles:
            found.notes.append(f"{name}: rows of text above the table were skipped: {titles}")
        return found

    found = table(is_header)
    if not is_sure:
        found.with_other_header = partial(table, not is_header)
    return found


def row_batches(
    name: str,
    rows: Iterable[list[str]],
    start: int,
    width: int,
    places: Mapping[int, bool],
    size: int,
) -> Iterator[Batch]:
    """Rows of text as batches of columns. The first one is the table's row `start`."""
    data = enumerate(rows, start)
    while batch := list(itertools.islice(data, min(size, 2**17 // width + 1))):
        for index, row in batch:
            if len(row) > width and any(map(str.strip, row[width:])):
                problem = f"it has more cells than the {width} columns"
                raise ValueError(f"{name}, row {index + 1}: {problem}")
        yield {
            place: pa.array([row[place] if place < len(row) else "" for _, row in batch])
            for place in places
        }


def _scan(
    name: str, rows: RowSource, width: int, skip: int, places: Mapping[int, bool], size: int
) -> Iterator[Batch]:
    return row_batches(name, itertools.islice(rows(), skip, None), 0, width, places, size)


def _is_title(row: list[str], below: list[str], data: list[str]) -> bool:
    """Whether a row of words stands above a better header."""
    names = [cell for cell in below if cell]
    is_better = len(set(names)) == len(names) >= sum(map(bool, row)) and len(below) >= len(data)
    return is_better and not any(map(_is_number, row + below)) and _has_fraction(data)


def _names_all_but_one(row: list[str], width: int) -> bool:
    """R writes no cell above its row names."""
    return len(row) == width - 1 > 1 and not _has_fraction(row)


def _is_header(row: list[str], below: list[list[str]]) -> tuple[bool, bool]:
    """Whether a row names the columns, and whether that is sure. Classes may be named 0, 1, 2."""
    columns = [[r[i] for r in below if i < len(r) and r[i]] for i in range(len(row))]
    texts = [(c, lower) for c, lower in zip(row, columns, strict=True) if c and not _is_number(c)]
    numbers = [parse_number(cell) for cell in row if _is_number(cell)]
    if not below or any(lower and all(map(_is_number, lower)) for _, lower in texts):
        return bool(below) or not _has_fraction(row), True
    if _has_fraction(row) or len(set(numbers)) < len(numbers):
        return False, True
    # `y` may also be a label, beside `n`.
    if any(is_label(c) or is_id(c) for c, lower in texts if c[1:] or not {*lower} & {*"nNxXyY"}):
        return True, True
    if any(cell in lower for cell, lower in texts):
        return False, not texts[1:] and len(row) == 1
    if len(row) == 1 and numbers:
        return False, row != ["0"]  # what pandas calls a column without a name
    # Names of classes rise, and are written without a point.
    is_plain = numbers == sorted(numbers) and not any("." in c for c in row if _is_number(c))
    if sorted(numbers) == [0, 1]:
        return is_plain or not row[0], not row[0]
    return is_plain or _has_fraction(below[0]) or not numbers, False


def _has_fraction(row: list[str]) -> bool:
    # 1.000000000000000000e+00 is how numpy.savetxt writes data, and nobody a class.
    return any(parse_number(cell) % 1 > 0 or ("e+0" in cell and _is_number(cell)) for cell in row)


def _is_number(cell: str) -> bool:
    return not math.isnan(parse_number(cell))
