"""How DuckDB scans each kind of table. Columns are always called c0, c1, ... in the queries."""

import gzip
import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import duckdb

import crossent
from crossent.evaluate.encodings import decoding, reading_codec
from crossent.evaluate.predictions.sources import delimited
from crossent.evaluate.predictions.sources.sql import file_literal, literal
from crossent.evaluate.predictions.sources.tables import Field, Scan, TableSource, table_errors

_HEAD_CHARACTERS = 2**17
_HEAD_LINES = 8
_JSON = (".json", ".jsonl", ".ndjson")


@contextmanager
def open_table(path: Path, name: str, encoding: str, folder: Path) -> Iterator[TableSource]:
    """Open a Parquet, JSON or delimited file, told apart by content. `folder` is for copies."""
    with path.open("rb") as file:
        magic = file.read(4)
    is_parquet = magic == b"PAR1" or path.suffix.lower() == ".parquet"
    settings: dict[str, Any] = {
        "arrow_large_buffer_size": True,
        "autoinstall_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": str(folder),
        # More threads than this outrun the scoring, and each holds a piece of the file in memory.
        "threads": min(crossent.get_num_threads(), 2 if is_parquet else 4),
    }
    with duckdb.connect(config=settings) as connection:
        connection.execute("SET enable_progress_bar = false")
        with table_errors(name):
            if is_parquet:
                scan = _parquet(connection, path)
            else:
                scan = _TextFile(path, name, encoding, folder, magic).scan(connection)
        yield TableSource(name, connection, scan)


def _parquet(connection: duckdb.DuckDBPyConnection, path: Path) -> Scan:
    table = f"read_parquet({file_literal(path)}, hive_partitioning = false)"
    types = connection.sql(f"FROM {table}").types
    # DuckDB renames a column that differs from another in letter case; the file's schema does not.
    schema = f"SELECT name, num_children FROM parquet_schema({file_literal(path)})"
    names, nested = [], 0
    for name, children in connection.sql(schema).fetchall()[1:]:
        if nested:
            nested -= 1
        else:
            names.append(name)
        nested += children or 0

    fields = []
    for index, (name, kind) in enumerate(zip(names, types, strict=True)):
        if kind.id == "struct":
            fields += [
                Field(f"{name}.{key}", f"struct_extract(c{index}, {literal(key)})", str(member))
                for key, member in kind.children
            ]
        else:
            fields.append(Field(name, f"c{index}", str(kind)))
    [(rows,)] = connection.sql(f"SELECT count(*) FROM {table}").fetchall()
    return Scan(_aliased(table, len(names)), fields, rows)


def _aliased(table: str, columns: int) -> str:
    return f"{table} AS source({', '.join(f'c{index}' for index in range(columns))})"


class _TextFile:
    """A JSON or delimited file. Every cell is read as text, so that no type is guessed wrongly."""

    def __init__(self, path: Path, name: str, encoding: str, folder: Path, magic: bytes) -> None:
        self._path, self._name, self._copy = path, name, folder / "copy"
        self._encoding, self._codec = encoding, reading_codec(encoding)
        self._is_compressed = magic.startswith(b"\x1f\x8b")
        self._has_mark = magic.startswith(b"\xef\xbb\xbf")

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        opener: Any = gzip.open if self._is_compressed else open
        with (
            decoding(self._name, self._encoding),
            opener(self._path, "rt", encoding=self._codec, newline="") as file,
        ):
            yield file

    def scan(self, connection: duckdb.DuckDBPyConnection) -> Scan:
        with self._open() as file:
            lines = file.readlines(_HEAD_CHARACTERS)
            lines += [file.readline() for _ in range(_HEAD_LINES - len(lines))]
        head = "".join(lines)
        if "\0" in head:
            raise ValueError(
                f"{self._name} is not CSV, JSON Lines, Parquet, .npy or .npz; "
                "if it is UTF-16 text, pass --encoding utf-16"
            )
        rows = self._path.stat().st_size * len(lines) // max(len(head.encode()), 1)
        expected_rows = None if self._is_compressed else rows
        if re.match(r'\s*(\[\s*)?\{\s*["}]', head) or (head and self._path.suffix in _JSON):
            return self._json(connection, expected_rows)

        dialect = delimited.detect_dialect(lines, self._name)
        # DuckDB does not count every kind of line as Python does, so it skips a plain header only.
        if self._codec != "utf-8-sig" or dialect.is_aligned or dialect.lines_before_data > 1:
            return self._tidy_csv(dialect, expected_rows)
        scan = _csv(self._path, dialect, expected_rows, self._is_compressed)
        scan.repair = lambda: self._tidy_csv(dialect, expected_rows)
        return scan

    def _tidy_csv(self, dialect: delimited.Dialect, expected_rows: int | None) -> Scan:
        with self._open() as file, self._copy.open("w", encoding="utf-8", newline="") as copy:
            dialect = delimited.tidy(file, copy, dialect, self._name)
        return _csv(self._copy, dialect, expected_rows, is_compressed=False)

    def _json(self, connection: duckdb.DuckDBPyConnection, expected_rows: int | None) -> Scan:
        path = self._path
        if self._codec != "utf-8-sig" or self._has_mark or self._is_compressed:
            with self._open() as file, self._copy.open("w", encoding="utf-8", newline="") as copy:
                shutil.copyfileobj(file, copy)
            path = self._copy
        arguments = f"{file_literal(path)}, format = 'auto', hive_partitioning = false"

        members: dict[str, dict[str, None]] = {}
        first = f"SELECT json_structure(json) FROM read_json_objects({arguments}) LIMIT 100"
        for (structure,) in connection.sql(first).fetchall():
            if not isinstance(record := json.loads(structure or "null"), dict):
                raise ValueError(f"{self._name} must hold one JSON object a row")
            for key, kind in record.items():
                members.setdefault(key, {}).update(
                    dict.fromkeys(kind) if type(kind) is dict else {}
                )
        if not members:
            raise ValueError(f"{self._name} has no columns")

        fields = []
        for index, (key, inner) in enumerate(members.items()):
            for member in inner:
                pointer = literal("/" + member.replace("~", "~0").replace("/", "~1"))
                fields.append(Field(f"{key}.{member}", f"json_extract_string(c{index}, {pointer})"))
            if not inner:
                fields.append(Field(key, f"c{index}"))
        columns = ", ".join(f"{literal(key)}: 'VARCHAR'" for key in members)
        table = f"read_json({arguments}, records = true, columns = {{{columns}}})"
        return Scan(_aliased(table, len(members)), fields, expected_rows)


def _csv(path: Path, dialect: delimited.Dialect, rows: int | None, is_compressed: bool) -> Scan:
    aliases = [f"c{index}" for index in range(len(dialect.names))]

    def table(numeric: Collection[str] = ()) -> str:
        columns = ", ".join(f"{c}: '{'DOUBLE' if c in numeric else 'VARCHAR'}'" for c in aliases)
        # Empty rows are left out. The first test settles nearly every row without joining cells.
        filled = "c0 IS NOT NULL" if "c0" in numeric else "c0 >= '!'"
        return f"""read_csv(
            {file_literal(path)}, columns = {{{columns}}}, auto_detect = false, header = false,
            skip = {dialect.lines_before_data}, delim = {literal(dialect.separator)},
            quote = '"', escape = '"', hive_partitioning = false,
            max_line_size = {delimited.LONGEST_LINE}, buffer_size = {2 * delimited.LONGEST_LINE},
            compression = '{"gzip" if is_compressed else "none"}')
            WHERE CASE WHEN {filled} THEN true ELSE trim(concat({", ".join(aliases)})) != '' END"""

    fields = list(map(Field, dialect.names, aliases))
    return Scan(table(), fields, rows, dialect.titles, typed=table)
