"""Reads CSV, and text with other separators.

Arrow's reader is fast, but it takes only regular rows, and does not report a quote that is left
open. So it gets those chunks of UTF-8 files in which each row is one line. Python's reader gets the
rest.
"""

import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from crossent.evaluate.encodings import decoding, has_byte_order_mark, reading_codec
from crossent.evaluate.private_csv import private_csv_module
from crossent.evaluate.tables.chunks import parse_ahead, read_chunks
from crossent.evaluate.tables.grid import (
    MOST_TITLE_ROWS,
    grid_table,
    head_rows,
    looks_like_data,
    row_batches,
    usual_width,
)
from crossent.evaluate.tables.names import has_any
from crossent.evaluate.tables.table import Batch, Table

_NEITHER_QUOTE_NOR_LINE_END = bytes(set(range(256)) - set(b'"\r\n'))


_csv = private_csv_module(longest_cell=2**24)


def open_delimited(
    path: Path, name: str, encoding: str, lines: list[str], wanted: Collection[str]
) -> Table:
    """Return the table in a text file whose first lines are `lines`. `wanted` is as in `Files`."""
    separator = _separator(lines)
    separator = _separator_in_header(lines, wanted, separator) if wanted else separator
    file = _DelimitedFile(path, name, encoding, separator, lines)
    expected_rows = path.stat().st_size // file.bytes_per_line
    return grid_table(name, file.rows, expected_rows, wanted, file.scan)


def _separator_in_header(lines: list[str], wanted: Collection[str], guess: str) -> str:
    """Return the separator of a row that has a wanted name, or else the `guess`."""
    heads = {each: list(_rows(lines[:MOST_TITLE_ROWS], each)) for each in guess + ",\t;|"}
    # A whole name such as `Age, years` outranks its parts, and a header outranks a title.
    matches = [
        (len(name), len(row), separator)
        for separator, head in heads.items()
        for row in head
        for name in wanted
        if has_any(row, [name])
    ]
    _, width, separator = max(matches, key=lambda match: match[:2], default=(0, 0, guess))
    if width != 1 or guess == "\t":  # With tabs, the other column has R's row names.
        return separator
    # The rows of one column must not be cut, as `Portland, OR` would be at its comma.
    return next((each for each in ",\t;|" if max(map(len, heads[each])) == 1), guess)


def _separator(lines: list[str]) -> str:
    """Return the separator that gives rows of their usual width, from the earliest line on."""
    starts = {}
    # Commas come last, because decimal commas make a file of semicolons look regular under both.
    for separator in "\t;|,":
        head = head_rows(_rows(lines, separator))
        if (width := usual_width(head)) > 1:
            starts[separator] = next(i for i, row in enumerate(head) if len(row) >= width)
    if starts:
        return min(starts, key=starts.__getitem__)
    # Blanks separate cells only beside decimal numbers, since a column of names has blanks too.
    has_scores = any(re.search(r"\d[.,]\d|\.\d", line) for line in lines)
    return " " if has_scores and usual_width(head_rows(_rows(lines, " "))) > 1 else ","


def _rows(
    lines: Iterable[str], separator: str, name: str | None = None, is_one_column: bool = False
) -> Iterator[list[str]]:
    """Yield the rows that are not empty. Quotes are checked if the file's `name` is given.

    In a table of one column, a line with only `""` is an empty cell, and so counts as a row.
    """
    if separator == " ":
        lines = _without_comments(lines)
    reader = _csv.reader(
        lines, delimiter=separator, skipinitialspace=not is_one_column, strict=bool(name)
    )
    line = 0
    try:
        for row in reader:
            line = reader.line_num
            if any(map(str.strip, row)) or (is_one_column and row == [""]):
                yield row
    except _csv.Error as error:
        cause = f"a quote is not closed rightly ({error})"
        raise ValueError(f"{name or 'the file'}, line {line + 1}: {cause}") from None


def _without_comments(lines: Iterable[str]) -> Iterator[str]:
    """Make each comment an empty line, apart from a header as `numpy.savetxt` writes it."""
    lines, ahead = itertools.tee(map(str.strip, lines))
    width = next((len(line.split()) for line in ahead if line and not _is_comment(line)), 0)
    del ahead  # It would keep every line.
    is_above_data = True
    for line in lines:
        if not _is_comment(line):
            is_above_data = is_above_data and not line
            yield line
        elif not looks_like_data(cells := line.split()):
            yield line[2:] if is_above_data else ""
        elif len(cells) == width:  # A row may start with the token `#`.
            is_above_data = False
            yield line
        else:  # One that is commented out has a cell more.
            yield ""


def _is_comment(line: str) -> bool:
    return line == "#" or line.startswith("# ")


@dataclass(frozen=True)
class _DelimitedFile:
    """A file whose separator is known. `lines` are its first lines."""

    path: Path
    name: str
    encoding: str
    separator: str
    lines: list[str]

    @property
    def bytes_per_line(self) -> int:
        return max(sum(map(len, self.lines)) // len(self.lines), 1)

    def rows(self, is_one_column: bool = False) -> Iterator[list[str]]:
        """Yield all rows through Python's reader."""
        codec = reading_codec(self.encoding)
        with decoding(self.name, self.encoding), self.path.open(encoding=codec, newline="") as file:
            yield from _rows(file, self.separator, self.name, is_one_column)

    def scan(
        self, width: int, skip: int, positions: Mapping[int, bool], size: int
    ) -> Iterator[Batch]:
        """Yield batches of `size` rows of a table with `width` columns, after `skip` rows.

        Chunks are parsed in parallel for as long as each row is one line, and the rest of the file
        row by row.
        """
        done = 0
        if reading_codec(self.encoding) == "utf-8-sig" and self.separator != " ":
            chunks = read_chunks(self.path, size * self.bytes_per_line, self._offset_after(skip))
            for parsed in parse_ahead(partial(self._parse, width, positions), chunks):
                if parsed is None:
                    break
                if isinstance(parsed, list):
                    yield from row_batches(self.name, parsed, done, width, positions, size)
                else:
                    for batch in parsed.to_batches(size):
                        yield {position: batch[str(position)] for position in positions}
                done += len(parsed)
            else:
                return
        rest = itertools.islice(self.rows(width == 1), skip + done, None)
        yield from row_batches(self.name, rest, done, width, positions, size)

    def _offset_after(self, rows: int) -> int:
        """Return the byte at which the file goes on after its first `rows` rows."""
        unread = iter(self.lines)
        list(itertools.islice(_rows(unread, self.separator), rows))
        skipped = self.lines[: len(self.lines) - len(list(unread))]
        return len(
            "".join(skipped).encode("utf-8-sig" if has_byte_order_mark(self.path) else "utf-8")
        )

    def _parse(
        self, width: int, positions: Mapping[int, bool], chunk: bytes
    ) -> pa.Table | list[list[str]] | None:
        """Parse a chunk in the fastest way that works. Return `None` if a row may span lines."""
        has_quotes = b'"' in chunk
        if has_quotes and _has_open_quote(chunk):
            return None
        # Arrow would keep the quotes of a cell that has blanks before them.
        blank_before_quote = re.escape(self.separator).encode() + b' +"'
        if not (has_quotes and re.search(blank_before_quote, chunk)):
            if any(positions.values()):  # An empty row has no number, so it fails here.
                with suppress(pa.ArrowInvalid):
                    return self._columns(chunk, width, positions)
            with suppress(pa.ArrowInvalid):
                texts = self._columns(chunk, width, dict.fromkeys(range(width), False))
                return _without_empty_rows(texts)
        try:
            lines = io.StringIO(chunk.decode(), newline="")
            return list(_rows(lines, self.separator, self.name, width == 1))
        except ValueError:
            return None  # The reader of the whole file reports this with its line.

    def _columns(self, chunk: bytes, width: int, positions: Mapping[int, bool]) -> pa.Table:
        """Parse the wanted columns with Arrow, which is told every type so that it guesses none."""
        types = {
            str(p): pa.float64() if numeric else pa.string() for p, numeric in positions.items()
        }
        return arrow_csv.read_csv(
            pa.BufferReader(chunk),
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(width))), use_threads=False, block_size=len(chunk)
            ),
            arrow_csv.ParseOptions(delimiter=self.separator),
            arrow_csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=[]
            ),
        )


def _has_open_quote(chunk: bytes) -> bool:
    """Whether some line does not close the quotes that it opens."""
    marks = chunk.translate(None, _NEITHER_QUOTE_NOR_LINE_END)
    return b'"' in marks.replace(b'""', b"")


def _without_empty_rows(texts: pa.Table) -> pa.Table:
    """Leave out the empty rows, as `_rows` does."""
    if texts.num_columns == 1:
        return texts.filter(pc.invert(pc.utf8_is_space(texts[0])))
    is_filled = None
    for cells in texts.columns:
        has_text = pc.utf8_length(pc.utf8_trim_whitespace(cells)).cast(pa.bool_())
        is_filled = has_text if is_filled is None else pc.or_(is_filled, has_text)
        if pc.all(is_filled).as_py():
            return texts
    return texts.filter(is_filled)
