"""CSV and its kin.

DuckDB is fast, but once it allows ragged rows it drops those after an open quote without a word.
So it gets the UTF-8 files that have a row a line, and Python's strict reader gets the others.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from crossent.evaluate.encodings import decoding, reading_codec
from crossent.evaluate.tables.cells import encode
from crossent.evaluate.tables.grid import first_of, grid_table, too_many_cells, usual_width
from crossent.evaluate.tables.sql import file_literal, literal, query
from crossent.evaluate.tables.table import Batch, Table

# The default of 128 KiB is less than a document or a list of logits can take.
_LONGEST_LINE = 2**24
csv.field_size_limit(max(_LONGEST_LINE, csv.field_size_limit()))
_NEITHER_QUOTE_NOR_LINE_END = bytes(set(range(256)) - set(b'"\r\n'))


def open_delimited(path: Path, name: str, encoding: str, lines: list[str]) -> Table:
    """The table in a text file that begins with `lines`."""
    separator, codec = _separator(lines), reading_codec(encoding)

    def rows() -> Iterator[list[str]]:
        with decoding(name, encoding), path.open(encoding=codec, newline="") as file:
            yield from _rows(file, separator, name)

    is_plain = codec == "utf-8-sig" and separator != " " and _has_a_row_a_line(path)
    expected = path.stat().st_size * len(lines) // max(sum(map(len, lines)), 1)
    scan = _Scanner(path, name, separator, lines) if is_plain else None
    return grid_table(name, rows, expected, scan)


def _separator(lines: list[str]) -> str:
    """The one that splits the earliest row as it splits most."""
    starts = {}
    # Commas come last, because decimal commas make a file of semicolons look regular under both.
    for separator in "\t;|,":
        head = first_of(_rows(lines, separator))
        if (width := usual_width(head)) > 1:
            starts[separator] = next(i for i, row in enumerate(head) if len(row) >= width)
    if starts:
        return min(starts, key=starts.__getitem__)
    has_scores = any(re.search(r"\d[.,]\d|\.\d", line) for line in lines)
    return " " if has_scores and usual_width(first_of(_rows(lines, " "))) > 1 else ","


def _rows(lines: Iterable[str], separator: str, name: str | None = None) -> Iterator[list[str]]:
    """The rows that are not empty. Quotes are checked if the file's `name` is given."""
    if separator == " ":
        lines = (line.strip().removeprefix("# ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(name))
    line = 0
    try:
        for row in reader:
            line = reader.line_num
            if any(map(str.strip, row)):
                yield row
    except csv.Error as error:
        cause = f"a quote is not closed rightly ({error})"
        raise ValueError(f"{name or 'the file'}, line {line + 1}: {cause}") from None


def _has_a_row_a_line(path: Path) -> bool:
    """Whether every line closes the quotes that it opens."""
    with path.open("rb") as file:
        while chunk := file.read(2**18):
            if b'"' in chunk:
                marks = (chunk + file.readline()).translate(None, _NEITHER_QUOTE_NOR_LINE_END)
                if b'"' in marks.replace(b'""', b""):
                    return False
    return True


@dataclass(frozen=True)
class _Scanner:
    """Reads with DuckDB, which is told every type and guesses none."""

    path: Path
    name: str
    separator: str
    lines: list[str]

    def __call__(
        self, width: int, skip: int, places: Mapping[int, bool], size: int
    ) -> Iterator[Batch]:
        start = 0
        for batch in self._batches(width, skip, places, size):
            *columns, extra = batch.columns
            if extra.null_count < len(extra) and any((found := encode(extra))[0]):
                first = next(row for row, index in enumerate(found[1]) if found[0][index])
                raise too_many_cells(self.name, start + first, width)
            start += len(batch)
            yield dict(zip(places, columns, strict=True))

    def _batches(
        self, width: int, skip: int, places: Mapping[int, bool], size: int
    ) -> Iterator[pa.RecordBatch]:
        """The columns at `places`, and one more that catches long rows."""
        numeric = [f"c{place}" for place, is_numeric in places.items() if is_numeric]
        selected = [f"c{place}" for place in (*places, width)]
        types = {f"c{place}": "VARCHAR" for place in range(width + 1)}
        # Parsing in place is a third faster. It lasts until a cell is no plain number.
        if numeric and len(list(_rows(self.lines[:skip], self.separator))) == skip:
            source = self._source(types | dict.fromkeys(numeric, "DOUBLE"), skip)
            with suppress(ValueError):
                for batch in query(self.name, f"SELECT {', '.join(selected)} FROM {source}", size):
                    if any(batch[column].null_count for column in numeric):
                        break
                    skip += len(batch)
                    yield batch
                else:
                    return
        cells = ", ".join(_number(column) if column in numeric else column for column in selected)
        is_filled = f"""CASE WHEN c0 >= '!' AND c0 < '~' THEN true
            ELSE regexp_matches(concat({", ".join(types)}), '[^\\s\\pZ]') END"""
        sql = f"SELECT {cells} FROM {self._source(types, 0)} WHERE {is_filled}"
        for batch in query(self.name, sql, size):
            yield batch.slice(min(skip, len(batch)))
            skip = max(skip - len(batch), 0)

    def _source(self, types: dict[str, str], skip: int) -> str:
        return f"""read_csv({file_literal(self.path)}, columns = {types}, skip = {skip},
            auto_detect = false, header = false, delim = {literal(self.separator)}, quote = '"',
            escape = '"', strict_mode = false, null_padding = true, hive_partitioning = false,
            max_line_size = {_LONGEST_LINE}, buffer_size = {_LONGEST_LINE}, compression = 'none')"""


def _number(text: str) -> str:
    """`cells.number_in` as SQL, which DuckDB's threads run as they read."""
    plain = f"translate({text}, ',\N{MINUS SIGN}\N{NO-BREAK SPACE}', '.- ')"
    plain = rf"regexp_replace({plain}, '\s*%\s*$', 'e-2')"
    # COALESCE is lazy, so ordinary numbers cost one cast. That holds only while `plain` stands
    # once in it: DuckDB computes a repeated expression for every row, 10 times slower.
    return f"coalesce(TRY_CAST({text} AS DOUBLE), TRY_CAST({plain} AS DOUBLE))"
