"""Queries for DuckDB. Text from users reaches one only through `literal`."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

import crossent
from crossent.evaluate.tables.table import damage_named


def literal(text: str) -> str:
    """Quote a string. Bound parameters would do too, but binding one imports pandas."""
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character")
    return "'" + text.replace("'", "''") + "'"


def file_literal(path: Path) -> str:
    """Quote a path so that DuckDB takes it for neither a pattern nor an address."""
    return literal(glob.escape(str(path.absolute())))


def query(name: str, sql: str, rows: int) -> Iterator[pa.RecordBatch]:
    """Stream the result of a query on the file that messages call `name`."""
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": "",
        # More threads than this outrun the scoring, and each holds a piece of the file in memory.
        "threads": min(crossent.get_num_threads(), 4),
    }
    with damage_named(name, duckdb.Error, OSError), duckdb.connect(config=settings) as connection:
        connection.execute("SET enable_progress_bar = false")
        if rows > 1000:  # lets DuckDB's threads read on while a batch is being scored
            connection.execute("SET streaming_buffer_size = '32MB'")
        yield from connection.sql(sql).to_arrow_reader(rows)
