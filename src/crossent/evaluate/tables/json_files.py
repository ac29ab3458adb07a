"""Reads JSON files: a sequence of records, or one document in a layout of pandas or `json.dump`."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from crossent.evaluate.tables.arrays import arrow_table
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.chunks import read_chunks
from crossent.evaluate.tables.json_lines import DECODER, lines_table
from crossent.evaluate.tables.names import has_any, is_label, is_score
from crossent.evaluate.tables.table import Table, reporting_damage

_VALUE_START = re.compile(r"\S")
_NEXT_LINE = re.compile(r"[ \t]*\n\s*\S")
_ARRAY_MARK = re.compile(r"\s*([,\]]?)\s*")


def open_json(path: Path, name: str, wanted: Collection[str]) -> Any:
    """Return a table of the records in a UTF-8 file, or the named columns of its one object."""
    with (
        path.open(encoding="utf-8") as file,
        reporting_damage(f"{name}, as JSON,", json.JSONDecodeError, RecursionError),
    ):
        text = file.read(2**24)
        if _has_a_value_a_line(text.lstrip()):
            return lines_table(name, partial(read_chunks, path), path.stat().st_size, wanted)
        text = (text + file.read()).strip()
        if re.match(r"\[\s*\{", text):
            return _records(name, _items(text), wanted)
        document, source = next(_values(text), (None, ""))
        if len(source) < len(text):
            return _records(name, (source for _, source in _values(text)), wanted)
    if isinstance(document, list):
        if not _are_mixed_rows(document):
            return _records(name, _items(text), wanted)
        # This is pandas' layout "values".
        columns = [pa.array(map(text_of, cells)) for cells in zip(*document, strict=True)]
        return arrow_table(name, pa.table(columns, [""] * len(columns)))
    if not isinstance(document, dict) or not document:
        raise ValueError(f"{name} has no columns")
    is_lines = bool(re.search(r"\.(jsonl|ndjson)\b", name.lower()))
    return columns_in(document, name, is_lines, wanted) or _records(name, iter([source]), wanted)


def _has_a_value_a_line(text: str) -> bool:
    """Whether the first value takes one line, and more follow."""
    with suppress(json.JSONDecodeError):  # It may be longer than this start of the file.
        end = DECODER.raw_decode(text)[1]
        return "\n" not in text[:end] and bool(_NEXT_LINE.match(text, end))
    return False


def _values(text: str) -> Iterator[tuple[Any, str]]:
    """Yield each of the JSON values that follow one another in a text, with its own text."""
    end = 0
    while found := _VALUE_START.search(text, end):
        value, end = DECODER.raw_decode(text, found.start())
        yield value, text[found.start() : end]


def _items(array: str) -> Iterator[str]:
    """Yield the text of each item of an array, without holding them all as Python objects."""
    mark = _ARRAY_MARK.match(array, 1)
    while mark and mark[1] != "]":
        end = DECODER.raw_decode(array, mark.end())[1]
        yield array[mark.end() : end]
        if not (mark := _ARRAY_MARK.match(array, end)) or not mark[1]:
            raise json.JSONDecodeError("Expecting ',' delimiter", array, end)
    if mark and mark.end() < len(array):
        raise json.JSONDecodeError("Extra data", array, mark.end())


def _records(name: str, sources: Iterator[str], wanted: Collection[str]) -> Table:
    """Return a table of records from their JSON texts, which are held in memory as JSON Lines."""
    lines = [source.replace("\n", " ").encode() for source in sources]
    size = sum(map(len, lines))

    def chunks(wanted_bytes: int) -> Iterator[bytes]:
        step = wanted_bytes * len(lines) // max(size, 1) + 1
        return (b"\n".join(lines[start : start + step]) for start in range(0, len(lines), step))

    return lines_table(name, chunks, size, wanted)


def _are_mixed_rows(rows: list[Any]) -> bool:
    """Whether lists are rows of a table with labels, and not each one row's scores."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return False
    kinds = [set(map(type, cells)) for cells in zip(*rows, strict=True)]
    return {bool(found & {float, list}) for found in kinds} == {False, True}


def columns_in(document: dict[str, Any], name: str, is_lines: bool, wanted: Collection[str]) -> Any:
    """Return the columns or records in a file's one object, or `None` if it is a single row.

    `is_lines` says that the file is named as JSON Lines, which makes a single row likelier.
    `wanted` is as in `Files`.
    """
    if {"columns", "data"} <= document.keys():  # This is pandas' layout "split".
        index = {"index": document["index"]} if "index" in document else {}
        columns = zip(*document["data"], strict=True)
        return index | dict(zip(map(str, document["columns"]), map(list, columns), strict=False))
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        holds_lists = len(values) == 1 and all(isinstance(x, list) for x in values[0].values())
        if holds_lists and not has_any(document, wanted):  # A key such as "test" wraps the columns.
            return columns_in(values[0], name, is_lines, wanted)
        return _columns_of_nested_objects(document, wanted)

    lists = [value for value in values if isinstance(value, list) and value]
    if any(is_label(key) and not isinstance(value, list | dict) for key, value in document.items()):
        return None  # One label means one row.
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        return lists[0]  # The records lie under one key, as in pandas' layout "table".

    distributions = list(filter(_is_distribution, lists))
    if is_lines and distributions:
        # `{"p": [0.7, 0.3], "y": [1, 0]}` is one row, but `{"y": [1, 0], "x": [5, 8]}` may not be.
        if all(set(value) <= {0, 1} for value in distributions):
            raise ValueError(
                f"{name} may be one row with a one-hot label, or columns. Name it .json if it is "
                "columns, or else give the label as a class"
            )
        return None
    if not is_lines and _is_series(document):
        return {"index": list(document), "values": values}
    return document if lists else None


def _is_distribution(value: Any) -> bool:
    is_numeric = isinstance(value, list) and all(isinstance(x, int | float) for x in value)
    return is_numeric and abs(sum(value) - 1) < 0.01


def _is_series(document: dict[str, Any]) -> bool:
    """Whether an object maps ids to values, as `{"a1": 0.7}` or `{"a1": [0.7, 0.3], ...}` does."""
    values = list(document.values())
    if _has_column_names(document):
        return False
    if not any(isinstance(value, list | dict) for value in values):
        return True
    # A table has more rows than classes, and columns would be the other way round.
    return all(map(_is_distribution, values)) and len(values) > len(values[0])


def _columns_of_nested_objects(
    document: dict[str, dict[str, Any]], wanted: Collection[str]
) -> dict[str, list[Any]]:
    """Return the columns of `{column: {id: value}}` or `{id: {column: value}}`; pandas writes both.

    The columns are on the level that has a wanted name, or else one such as `label`, or else on the
    one with fewer keys.
    """
    inner_keys = list(dict.fromkeys(key for inner in document.values() for key in inner))

    def likeness_to_columns(keys: Collection[str]) -> tuple[bool, bool, int]:
        return has_any(keys, wanted), _has_column_names(keys), -len(keys)

    are_outer_columns = likeness_to_columns(document) >= likeness_to_columns(inner_keys)
    if are_outer_columns:
        columns = {key: list(map(inner.get, inner_keys)) for key, inner in document.items()}
        return {"index": inner_keys} | columns
    columns = {key: [inner.get(key) for inner in document.values()] for key in inner_keys}
    return {"index": list(document)} | columns


def _has_column_names(keys: Iterable[str]) -> bool:
    return any(is_label(key) or is_score(key) for key in keys)
