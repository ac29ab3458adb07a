"""The layout of a CSV file: its separator, its header, and the titles above it.

DuckDB's own detection may settle on a later first line or a comment character to make a ragged
file fit, which drops rows silently. So it is given the layout, and parses strictly.
"""

import csv
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

# Commas come late, because decimal commas make a file of semicolons look regular under both.
_SEPARATORS = "\t;|,"
_BLANKS = " "
# The default of 128 KiB is less than a document or a list of logits can take.
LONGEST_LINE = 2**24
csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))


@dataclass(frozen=True)
class Dialect:
    """How a file is laid out."""

    separator: str
    names: list[str]
    """One a column, empty where the file gives none."""
    lines_before_data: int
    titles: int
    """How many rows of text stand above the table."""

    @property
    def is_aligned(self) -> bool:
        """Whether runs of blanks separate the cells, as `numpy.savetxt` writes them."""
        return self.separator == _BLANKS


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    """Without the empty cells at the end."""
    length: int
    first_line: int
    last_line: int


def detect_dialect(lines: list[str], name: str) -> Dialect:
    """Find the layout from a file's first lines."""
    readings = [(separator, list(_rows(lines, separator))) for separator in _SEPARATORS]
    if not readings[-1][1]:
        raise ValueError(f"{name} is empty")
    tables = [(separator, rows) for separator, rows in readings if _usual_width(rows) > 1]
    if not tables:
        aligned = list(_rows(lines, _BLANKS))
        has_scores = _usual_width(aligned) > 1 and any(_has_fraction(row) for row in aligned)
        tables = [(_BLANKS, aligned) if has_scores else readings[-1]]
    # The right separator splits the header as well as the data, so its table starts first.
    separator, rows = min(tables, key=lambda table: table[1][_first_full(table[1])].first_line)

    top = _first_full(rows)
    width = max(len(rows[top].cells), Counter(r.length for r in rows[top:]).most_common(1)[0][0])
    if _is_header(rows[top], rows[top + 1 :]):
        names = rows[top].cells
    elif top and len(rows[top - 1].cells) == width - 1 > 1 and not _has_fraction(rows[top - 1]):
        top -= 1
        names = ["", *rows[top].cells]  # R writes no cell above its row names
    else:
        # Without a header, a short row of numbers is damaged data and no title.
        top = next((i for i, row in enumerate(rows[:top]) if _has_fraction(row)), top)
        return Dialect(separator, [""] * width, rows[top].first_line - 1, top)
    names = [names[0].removeprefix("# "), *names[1:]]  # as numpy.savetxt writes a header
    return Dialect(separator, names + [""] * (width - len(names)), rows[top].last_line, top)


def tidy(source: TextIO, copy: TextIO, dialect: Dialect, name: str) -> Dialect:
    """Write the data rows again as regular CSV, for files that DuckDB's strict reader refuses."""
    width, skipped = len(dialect.names), dialect.lines_before_data
    lines = itertools.islice(source, skipped, None)
    reader = _reader(lines, dialect.separator, strict=True)
    writer = csv.writer(copy)
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                raise csv.Error(f"it has {len(cells)} cells, but there are {width} columns")
            if any(map(str.strip, cells)):
                writer.writerow(cells[:width] + [""] * (width - len(cells)))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = str(error) if "cells" in str(error) else f"a quote is not closed rightly ({error})"
        raise ValueError(f"{name}, line {line}: {cause}") from None
    return replace(dialect, separator=",", lines_before_data=0)


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == _BLANKS:
        lines = (line.strip().removeprefix("# ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows(lines: list[str], separator: str) -> Iterator[_Row]:
    reader = _reader(lines, separator)
    line = 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(cells, len(row), line, reader.line_num)
        line = reader.line_num + 1


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _first_full(rows: list[_Row]) -> int:
    """The first row that spans the table."""
    width = _usual_width(rows)
    return next(index for index, row in enumerate(rows) if len(row.cells) >= width)


def _is_header(row: _Row, below: list[_Row]) -> bool:
    """Classes may be named 0, 1, 2, so numbers alone do not make a row data."""
    if len(row.cells) == 1 and below:
        # A bare list of labels: its first one is a number, or comes again.
        return _number(row.cells[0]) is None and all(row.cells != other.cells for other in below)
    if not _has_fraction(row):
        return True
    return any(
        _number(cell) is None and all(_number(lower) is not None for lower in column)
        for cell, *column in zip(row.cells, *(other.cells for other in below), strict=False)
        if cell and column
    )


def _has_fraction(row: _Row) -> bool:
    numbers = [_number(cell) for cell in row.cells]
    # 1.000000000000000000e+00 is how numpy.savetxt writes data, and nobody a class.
    return any("e+0" in cell for cell in row.cells) or any(
        number is not None and math.isfinite(number) and number % 1 for number in numbers
    )


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None
