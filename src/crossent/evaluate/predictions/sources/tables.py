"""Tables, read through DuckDB."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import duckdb
import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.sources import arrow
from crossent.evaluate.predictions.sources.base import (
    NOT_ONE_HOT,
    ZERO_DECIMALS,
    Block,
    Column,
    Floats,
    Source,
    Texts,
    block_rows,
    head_rows,
)
from crossent.evaluate.predictions.sources.sql import literal, text_to_list, text_to_number

_FAILURES = (duckdb.Error, arrow.StreamError)


class Field(NamedTuple):
    """A column's name in the file, its SQL expression and its SQL type."""

    name: str
    expression: str
    type: str = "VARCHAR"

    def as_text(self) -> str:
        return f"coalesce(CAST({self.expression} AS VARCHAR), '')"

    def as_numbers(self, is_list: bool) -> str:
        if self.type == "VARCHAR":
            return text_to_list(self.expression) if is_list else text_to_number(self.expression)
        return f"TRY_CAST({self.expression} AS DOUBLE{'[]' if is_list else ''})"


@dataclass
class Scan:
    """What follows FROM in a query, and what it gives."""

    table: str
    fields: list[Field]
    expected_rows: int | None
    titles: int = 0
    typed: Callable[[Collection[str]], str] | None = None
    """A faster `table` that parses some columns as numbers, and fails on any unusual cell."""
    repair: Callable[[], "Scan"] | None = None
    """A slower way to the same rows, for when DuckDB refuses the file."""


@contextmanager
def table_errors(name: str) -> Iterator[None]:
    """Report a damaged file by the first line of DuckDB's message; the rest is about SQL."""
    try:
        yield
    except (*_FAILURES, EOFError, zlib.error) as error:
        cause = re.sub(r"^[\w ]*Error: ", "", str(error).partition("\n")[0])
        raise ValueError(f"{name} cannot be read: {cause}") from None


class TableSource(Source):
    """A file that DuckDB scans anew for each question, so that it need not fit in memory."""

    def __init__(self, name: str, connection: duckdb.DuckDBPyConnection, scan: Scan) -> None:
        self.name, self._connection, self._scan = name, connection, scan
        self.expected_rows = scan.expected_rows
        self.has_header = any(field.name for field in scan.fields)
        if scan.titles:
            self.notes = [f"{name}: rows of text above the table were skipped: {scan.titles}"]
        for repeated, count in Counter(field.name for field in scan.fields).items():
            if repeated and count > 1:
                raise ValueError(f"{name} has {count} columns named {repeated!r}")
        self._fields = dict(zip(self._read_head(), scan.fields, strict=True))
        self.columns = list(self._fields)

    def _read_head(self) -> list[Column]:
        fields = self._scan.fields
        first = self._texts([field.as_text() for field in fields], limit=3)
        if not first[0]:
            raise ValueError(f"{self.name} has no rows")
        widths = [_list_width(cells) for cells in first]
        limit = head_rows(sum(width or 1 for width in widths))

        selection = []
        for field, width in zip(fields, widths, strict=True):
            selection += ["''" if width else field.as_text(), field.as_numbers(bool(width))]
        batches = list(self._query(selection, limit=limit))
        self.head_is_all = sum(map(len, batches)) < limit

        columns = []
        for index, (field, width) in enumerate(zip(fields, widths, strict=True)):
            texts = [] if width else _strings(batches, 2 * index)
            numbers = np.concatenate([_numbers(batch, 2 * index + 1, width) for batch in batches])
            # A few bad cells leave a column numeric, so that they are reported with their rows.
            filled = numbers.size if width else sum(map(bool, texts))
            is_numeric = 0 < filled <= 2 * np.count_nonzero(~np.isnan(numbers))
            precision = np.finfo(np.float32 if field.type.startswith("FLOAT") else np.float64)
            name = field.name or f"column{index + 1}"
            columns.append(
                Column(name, texts, numbers if is_numeric else None, float(precision.eps))
            )
        return columns

    def read(self, numbers: Sequence[Column] = (), texts: Sequence[Column] = ()) -> Iterator[Block]:
        selection = [self._fields[column].as_numbers(column.is_list) for column in numbers]
        for column in texts:
            field = self._fields[column]
            selection += [f"hash({field.expression})", field.as_text()]
        widths = [column.width if column.is_list else 0 for column in numbers]
        step = block_rows(sum(widths) + len(selection))

        start = 0
        scalars = {self._fields[c] for c in numbers if not c.is_list and c not in texts}
        for batch in self._query(selection, numeric=scalars):
            arrays: dict[Column, Floats] = {
                column: _numbers(batch, index, width)
                for index, (column, width) in enumerate(zip(numbers, widths, strict=True))
            }
            places = range(len(numbers), len(selection), 2)
            strings = [(batch.unsigned(place), batch.strings(place + 1)) for place in places]
            for first in range(0, len(batch), step):
                rows = slice(first, min(first + step, len(batch)))
                yield Block(
                    start + first,
                    rows.stop - first,
                    {column: array[rows] for column, array in arrays.items()},
                    {
                        column: Texts(keys[rows], cells.starting_at(first))
                        for column, (keys, cells) in zip(texts, strings, strict=True)
                    },
                )
            start += len(batch)

    def merge_one_hot(self, columns: list[Column]) -> Column:
        values = f"[{', '.join(self._fields[column].as_numbers(False) for column in columns)}]"
        names = f"[{', '.join(literal(column.name) for column in columns)}]"
        one_hot = f"[{'0, ' * (len(columns) - 1)}1]::DOUBLE[]"
        field = Field(
            "one-hot columns",
            f"""CASE WHEN list_sort({values}) = {one_hot} THEN {names}[list_position({values}, 1)]
            ELSE {literal(NOT_ONE_HOT)} END""",
        )
        [texts] = self._texts([field.as_text()], limit=len(columns[0].texts))
        merged = Column(field.name, texts, None)
        self._fields[merged] = field
        return merged

    def distinct(self, column: Column, most: int) -> set[str]:
        [cells] = self._texts([f"DISTINCT {self._fields[column].as_text()}"], most)
        return set(cells)

    def fingerprints(self, column: Column) -> NDArray[np.uint64]:
        text = f"regexp_replace(trim({self._fields[column].as_text()}), '{ZERO_DECIMALS}', '')"
        selection = [f"md5_number_upper({text})"]
        return np.concatenate([batch.unsigned(0).copy() for batch in self._query(selection)])

    def cell(self, column: Column, row: int) -> str:
        [[cell]] = self._texts([self._fields[column].as_text()], limit=1, offset=row)
        return cell

    def _texts(self, selection: list[str], limit: int, offset: int = 0) -> list[list[str]]:
        batches = list(self._query(selection, limit, offset))
        return [_strings(batches, index) for index in range(len(selection))]

    def _query(
        self,
        selection: list[str],
        limit: int | None = None,
        offset: int = 0,
        numeric: Collection[Field] = (),
    ) -> Iterator[arrow.Batch]:
        """Stream a query's rows. Where DuckDB stops, carry on from that row by a slower way."""
        done = 0
        # A cursor of its own lets other queries run while this one is being read.
        with table_errors(self.name), self._connection.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            # Lets DuckDB's threads read on while the last batch is being scored.
            cursor.execute("SET streaming_buffer_size = '32MB'")
            while True:
                items, table = selection, self._scan.table
                if numeric and self._scan.typed:
                    parsed = {field.as_numbers(False): field.expression for field in numeric}
                    items = [parsed.get(item, item) for item in selection]
                    table = self._scan.typed(set(parsed.values()))
                query = f"SELECT {', '.join(items)} FROM {table}"
                if limit is not None:
                    query += f" LIMIT {limit}"
                if offset + done:
                    query += f" OFFSET {offset + done}"
                try:
                    for batch in arrow.batches(cursor.sql(query)):
                        yield batch
                        done += len(batch)
                    return
                except _FAILURES:
                    if numeric and self._scan.typed:
                        self._scan.typed = None
                    elif self._scan.repair:
                        self._scan = self._scan.repair()
                    else:
                        raise


def _strings(batches: list[arrow.Batch], column: int) -> list[str]:
    parts = [(batch.strings(column), len(batch)) for batch in batches]
    return [cells[row].strip() for cells, rows in parts for row in range(rows)]


def _numbers(batch: arrow.Batch, column: int, width: int) -> Floats:
    return batch.matrix(column, width) if width else batch.doubles(column)


def _list_width(cells: list[str]) -> int:
    """The length of the lists in a column's first cells, or 0 if they hold none."""
    lists = [cell for cell in cells if cell.startswith("[") and cell.endswith("]")]
    lengths = Counter(len(re.findall(r"[^\s,\[\]]+", cell)) for cell in lists)
    is_numeric = any(
        re.match(r"\[[\s\"']*[-+]?(\d|\.\d|inf|nan|null)", cell, re.I) for cell in lists
    )
    return lengths.most_common(1)[0][0] if is_numeric else 0
