"""Reads documents from CSV, and from other tables whose cells are all text.

`score`'s reader is made for numbers: it trims cells, and may take a space for the separator. Here
every character of a cell counts, and the header alone decides the separator.
"""

import ast
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

from crossent.evaluate.private_csv import private_csv_module

_csv = private_csv_module(longest_cell=2**31 - 1)
_LISTS = ("choices", "messages", "tools")
_REPLIES = ("completion", "choices")


def csv_rows(
    text: TextIO, name: str, field: str | None, prefers_tabs: bool
) -> Iterator[tuple[int, str, Any]]:
    """Yield each row below the header as its line number, its text, and its fields or an error."""
    # Excel may write a line such as `sep=;` above the header.
    filled = ((n, line) for n, line in enumerate(text) if line.strip() and line[:4] != "sep=")
    top, first = next(filled, (0, ""))
    separator = max("\t,;|" if prefers_tabs else ",\t;|", key=first.count)
    # A blank after a separator is a cell's own, unless the header has one there too.
    is_spaced = first.count(separator + " ") == first.count(separator) > 0
    lines = chain([first], text)
    reader = _csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    rows = _rows(reader, name, top)
    header = [cell.strip() for cell in next(rows, (0, []))[1]]
    for repeated, count in Counter(filter(None, header)).most_common(1):
        if count > 1:
            raise ValueError(f"{name} has {count} columns named {repeated!r}")
    for line, row in rows:
        if len(row) > len(header):
            cause = f"it has more cells than the columns {header}; put a text in quotes"
            yield line, "", ValueError(f"{name}, line {line}: {cause}")
        elif "".join(row).strip() or len(row) == len(header) == 1:
            yield line, "".join(row), from_cells(dict(zip(header, row, strict=False)), field)


def _rows(reader: Any, name: str, lines_above: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the number of the line on which it starts."""
    line = lines_above + 1
    try:
        for row in reader:
            yield line, row
            line = lines_above + reader.line_num + 1
    except _csv.Error as error:
        raise ValueError(f"{name}, line {line}: a quote is not closed rightly ({error})") from None


def from_cells(cells: Mapping[str, Any], field: str | None) -> dict[str, Any]:
    """Return a row of text as a record's fields, with its lists and its answer parsed.

    An empty cell becomes a null, unless it is the document's own text or prompt.
    """
    filled = {name.lower() for name, cell in cells.items() if cell}
    may_be_empty = "prompt" if filled.intersection(_REPLIES) else "text"
    chosen = field and field.lower()
    record: dict[str, Any] = {}
    for name, cell in cells.items():
        key = name.lower()
        if not cell:
            is_text = key == chosen or (key == may_be_empty and "messages" not in filled)
            record[name] = "" if is_text else None
        elif key in _LISTS or (key == chosen and cell.startswith("[{")):
            record[name] = _as_list(cell)
        elif key == "answer" and "choices" in filled and not field:
            record[name] = _as_number(cell)
        else:
            record[name] = cell
    return record


def _as_list(cell: str) -> Any:
    """Parse a list as JSON or Python writes it. Anything else stays text."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if cell.lstrip().startswith("[") else cell
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy writes no commas, and Python would join such strings into one.
        if repr(value := ast.literal_eval(cell)) == cell:
            return value
    return cell


def _as_number(cell: str) -> float | str:
    try:
        return float(cell)
    except ValueError:
        return cell
