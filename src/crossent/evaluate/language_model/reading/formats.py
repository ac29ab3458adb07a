"""Reads one file's values, whatever its format and compression.

The modules of `tables` are imported where they are used, because Arrow would slow the start of
every command.
"""

import gzip
import io
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from crossent.evaluate.encodings import decoding, reading_codec
from crossent.evaluate.language_model.reading.delimited import csv_rows, from_cells
from crossent.evaluate.language_model.reading.json_text import json_lines, json_values
from crossent.evaluate.questions import QuestionError, choice

FORMATS = ("text", "jsonl", "csv")

Value = tuple[int, str, Any]
"""A record's line, its place for messages, and its value or the error that reading it gave."""

_HEAD_BYTES = 4096
_MOST_PACKINGS = 2
# JSON starts with an object, a list of objects, or a list of strings.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*"(\\.|[^"\\\n])*"\s*,\s*"')
_JSON_STRING = re.compile(r'\s*"(\\.|[^"\\])*"\s*')
# "surrogateescape" puts one of these in place of each byte that it cannot decode.
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class ReadOptions(NamedTuple):
    """The user's options for reading files, as `read_documents` describes them."""

    format: str | None = None
    field: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None


class FileReader:
    """Reads one file. Text is streamed, and only a piped or packed table is copied first."""

    def __init__(self, raw: BinaryIO, path: str | None, options: ReadOptions) -> None:
        self.name, self._raw = path or "the input", raw
        self._format, self._field, self._encoding, self._sheet = options
        self._wanted = [self._field] if self._field else ["text", "prompt", "messages"]
        """The columns by which a table's header is known."""
        self._path = path if path and os.path.isfile(path) else None
        self._size = os.path.getsize(self._path) if self._path else 0
        self._suffixes = [suffix.lower() for suffix in Path(self.name).suffixes]
        self._share_of_rows: float | None = None

    def share(self) -> float:
        """Return the share of the file that has been read."""
        if self._share_of_rows is not None:
            return self._share_of_rows
        return self._raw.tell() / self._size if self._size else 0.0

    def values(self) -> Iterator[Value]:
        """Yield each record's line, place and value."""
        from crossent.evaluate.tables.files import ARROW_FILE, ARROW_STREAM, OLD_EXCEL, PARQUET, ZIP
        from crossent.evaluate.tables.table import reporting_damage

        with ExitStack() as stack, reporting_damage(self.name, gzip.BadGzipFile, OSError):
            stream, head, path = self._unpacked(stack)
            is_table = head.startswith((ZIP, OLD_EXCEL, PARQUET, ARROW_FILE, ARROW_STREAM))
            if is_table and self._format is None:
                path = path or _copied(stream, stack)
                yield from self._table_rows(path)
                return
            with decoding(self.name, self._encoding):
                yield from self._text_values(stream, head, stack)

    def _unpacked(self, stack: ExitStack) -> tuple[BinaryIO, bytes, str | None]:
        """Return the content, its first bytes, and the path of any file with just that content."""
        from crossent.evaluate.tables.files import COMPRESSIONS, ZIP, archive_members
        from crossent.evaluate.tables.table import reporting_damage

        stream: Any = self._raw
        path = self._path
        for _ in range(_MOST_PACKINGS + 1):
            head = stream.read(_HEAD_BYTES)
            stream = io.BufferedReader(_Rejoined(head, stream))
            openers = [opener for magic, opener in COMPRESSIONS.items() if head.startswith(magic)]
            if openers:
                stream, path = stack.enter_context(openers[0](stream)), None
                continue
            if not head.startswith(ZIP):
                return stream, head, path
            path = path or _copied(stream, stack)
            archive = stack.enter_context(zipfile.ZipFile(path))
            if len(members := archive_members(archive)) != 1:
                return stream, head, path  # A workbook is an archive of several files.
            self._suffixes += Path(members[0].lower()).suffixes
            with reporting_damage(self.name, RuntimeError):  # It may have a password.
                stream, path = stack.enter_context(archive.open(members[0])), None
        raise ValueError(f"{self.name} is packed more than twice; unpack it")

    def _table_rows(self, path: str) -> Iterator[Value]:
        """Yield a table's rows. A sheet's cells are parsed as those of CSV are."""
        from crossent.evaluate.tables.files import opened_files
        from crossent.evaluate.tables.table import NoRows

        with opened_files(self._encoding, self._sheet, self._wanted) as files, suppress(NoRows):
            table, _ = files.tables(path, self.name)
            for number, row in enumerate(table.records(), start=1):
                self._share_of_rows = min(number / (table.expected_rows or number), 1.0)
                value = from_cells(row, self._field) if table.is_text else row
                yield number, f"{self.name}, row {number}", value

    def _text_values(self, stream: BinaryIO, head: bytes, stack: ExitStack) -> Iterator[Value]:
        """Yield the values of a file of plain text, JSON or CSV, whose first bytes are `head`."""
        codec = reading_codec(self._encoding)
        start = head.decode(codec, "ignore")
        format = self._format or self._format_of(start)
        if format == "text":
            yield 1, self.name, stream.read().decode(codec)
            return
        # A byte that cannot be decoded spoils its own record, and not those around it.
        newline = "" if format == "csv" else None
        text = stack.enter_context(io.TextIOWrapper(stream, codec, "surrogateescape", newline))
        if format == "csv":
            values = csv_rows(text, self.name, self._field, ".tsv" in self._suffixes)
        elif re.match(r"\s*(\[|\{\s*\n)", start):  # It is an array, or has indented objects.
            values = json_values(text, self.name)
        else:
            values = json_lines(text, self.name)
        for index, (line, written, value) in enumerate(values):
            place = f"{self.name}, line {line}"
            error = self._undecodable(written, place)
            is_whole_table = not index and ".json" in self._suffixes and _holds_columns(value)
            if is_whole_table and not error:
                yield from self._json_rows(value)
            else:
                yield line, place, error or value

    def _json_rows(self, document: dict[str, Any]) -> Iterator[Value]:
        """Yield the rows of a table that is one JSON object, in any of pandas' layouts."""
        from crossent.evaluate.tables.json_files import columns_in

        rows = columns_in(document, self.name, False, self._wanted) or []
        if isinstance(rows, dict):
            lists = {key: cells for key, cells in rows.items() if isinstance(cells, list)}
            # A shorter list, such as one of the classes' names, is no column.
            count = max(map(len, lists.values()), default=0)
            columns = {key: cells for key, cells in lists.items() if len(cells) == count}
            rows = [{key: cells[row] for key, cells in columns.items()} for row in range(count)]
        for number, row in enumerate(rows, start=1):
            self._share_of_rows = number / len(rows)
            yield number, f"{self.name}, row {number}", row

    def _format_of(self, start: str) -> str:
        """Return the format of a text that begins with `start`.

        JSON shows in the content. CSV needs its name or a field, since prose has commas too.
        """
        is_named_text = self._suffixes[-1:] == [".txt"]
        suffixes = set() if is_named_text else set(self._suffixes)
        lines = [line for line in start.split("\n") if line.strip()]
        objects = sum(bool(_JSON_START.match(line)) for line in lines)
        # The first line of JSON Lines may be damaged, as when a file was split by bytes.
        is_json = _JSON_START.match(start) or 2 * objects > len(lines)
        if is_json or suffixes & {".jsonl", ".ndjson", ".json"}:
            return "jsonl"
        if suffixes & {".csv", ".tsv"} or self._field is not None:
            return "csv"
        # In UTF-16, every other byte of Latin text is zero.
        looks_like_utf16 = "\0" * 4 in (start[1:8:2], start[0:8:2])
        if looks_like_utf16 or "\0" * 8 in start:
            raise QuestionError(
                f"{self.name} is in none of the formats that can be read",
                choice("if it is UTF-16 text", encoding="utf-16"),
                choice("to score it as it is", format="text"),
            )
        # The last line may be cut short, so only its start is checked.
        is_quoted = len(lines) > 1 and all(map(_JSON_STRING.fullmatch, lines[:-1]))
        if is_quoted and lines[-1].startswith('"') and not is_named_text:
            raise QuestionError(
                f"{self.name} may be JSON Lines of strings, or prose with a quotation a line",
                choice("for a document a line", format="jsonl"),
                choice("for one document", format="text"),
            )
        return "text"

    def _undecodable(self, written: str, place: str) -> ValueError | None:
        """Return the error for a record with bytes that could not be decoded, or `None`."""
        if not _ESCAPED_BYTE.search(written):
            return None
        codec = reading_codec(self._encoding)
        try:
            with decoding(place, self._encoding):
                written.encode(codec, "surrogateescape").decode(codec)
        except ValueError as error:
            return error
        return None


def _holds_columns(value: Any) -> bool:
    """Whether a JSON object is a whole table, as pandas writes one. A chat has roles."""
    if not isinstance(value, dict) or not value:
        return False
    parts = list(value.values())
    if not all(isinstance(part, list | dict) for part in parts):
        return False
    items = (item for part in parts if isinstance(part, list) for item in part[:1])
    return not any(isinstance(item, dict) and "role" in item for item in items)


def _copied(stream: BinaryIO, stack: ExitStack) -> str:
    path = Path(
        stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "copy"
    )
    with path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return str(path)


class _Rejoined(io.RawIOBase):
    """A stream whose first bytes were read to tell its format. A pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head = io.BytesIO(head)
        # `read1` gives what a pipe has now, where `read` would wait for more.
        self._read = getattr(rest, "read1", rest.read)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
