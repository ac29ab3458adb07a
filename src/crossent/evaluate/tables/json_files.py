"""JSON: a stream of records, or one document in a layout of pandas or of `json.dump`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import pyarrow as pa

from crossent.evaluate.tables.arrays import arrow_table
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.chunks import read_chunks
from crossent.evaluate.tables.json_lines import DECODER, lines_table
from crossent.evaluate.tables.names import is_label, is_score
from crossent.evaluate.tables.table import Table, reporting_damage

_VALUE_START = re.compile(r"\S")
_NEXT_LINE = re.compile(r"[ \t]*\n\s*\S")
_ARRAY_MARK = re.compile(r"\s*([,\]]?)\s*")


def open_json(path: Path, name: str) -> Any:
    """The records in a UTF-8 file, or the named columns of its one object."""
    with (
        path.open(encoding="utf-8") as file,
        reporting_damage(f"{name}, as JSON,", json.JSONDecodeError, RecursionError),
    ):
        text = file.read(2**24)
        if _has_a_value_a_line(text.lstrip()):
            return lines_table(name, partial(read_chunks, path), path.stat().st_size)
        text = (text + file.read()).strip()
        if re.match(r"\[\s*\{", text):
            return _records(name, _items(text))
        document, source = next(_values(text), (None, ""))
        if len(source) < len(text):
            return _records(name, (source for _, source in _values(text)))
    if isinstance(document, list):
        if not _are_mixed_rows(document):
            return _records(name, _items(text))
        columns = [pa.array(map(text_of, cells)) for cells in zip(*document, strict=True)]
        return arrow_table(name, pa.table(columns, [""] * len(columns)))  # pandas' "values"
    if not isinstance(document, dict) or not document:
        raise ValueError(f"{name} has no columns")
    is_lines = bool(re.search(r"\.(jsonl|ndjson)\b", name.lower()))
    return _columns(document, name, is_lines) or _records(name, iter([source]))


def _has_a_value_a_line(text: str) -> bool:
    """Whether the first value takes one line, and more follow."""
    with suppress(json.JSONDecodeError):  # It may be longer than this start of the file.
        end = DECODER.raw_decode(text)[1]
        return "\n" not in text[:end] and bool(_NEXT_LINE.match(text, end))
    return False


def _values(text: str) -> Iterator[tuple[Any, str]]:
    """Each of the values that follow one another in a text, with its source."""
    end = 0
    while found := _VALUE_START.search(text, end):
        value, end = DECODER.raw_decode(text, found.start())
        yield value, text[found.start() : end]


def _items(array: str) -> Iterator[str]:
    """The source of each item of an array, without holding them all as Python objects."""
    mark = _ARRAY_MARK.match(array, 1)
    while mark and mark[1] != "]":
        end = DECODER.raw_decode(array, mark.end())[1]
        yield array[mark.end() : end]
        if not (mark := _ARRAY_MARK.match(array, end)) or not mark[1]:
            raise json.JSONDecodeError("Expecting ',' delimiter", array, end)
    if mark and mark.end() < len(array):
        raise json.JSONDecodeError("Extra data", array, mark.end())


def _records(name: str, sources: Iterator[str]) -> Table:
    """Records that are laid out in any other way, held in memory as JSON Lines."""
    lines = [source.replace("\n", " ").encode() for source in sources]
    size = sum(map(len, lines))

    def chunks(wanted_bytes: int) -> Iterator[bytes]:
        step = wanted_bytes * len(lines) // max(size, 1) + 1
        return (b"\n".join(lines[start : start + step]) for start in range(0, len(lines), step))

    return lines_table(name, chunks, size)


def _are_mixed_rows(rows: list[Any]) -> bool:
    """Whether lists are rows of a table with labels, and not each one row's scores."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return False
    kinds = [set(map(type, cells)) for cells in zip(*rows, strict=True)]
    return {bool(found & {float, list}) for found in kinds} == {False, True}


def _columns(document: dict[str, Any], name: str, is_lines: bool) -> Any:
    """The columns of a lone object, or `None` if it is one row."""
    if {"columns", "data"} <= document.keys():  # pandas' "split"
        index = {"index": document["index"]} if "index" in document else {}
        columns = zip(*document["data"], strict=True)
        return index | dict(zip(map(str, document["columns"]), map(list, columns), strict=False))
    parts: list[Any] = [part for part in document.values() if isinstance(part, list | dict)]
    if len(parts) == len(document) and all(isinstance(part, dict) for part in parts):
        if len(parts) == 1 and all(isinstance(value, list) for value in parts[0].values()):
            return _columns(parts[0], name, is_lines)  # such as {"test": {...}}
        inner = list(dict.fromkeys(key for part in parts for key in part))
        named = [any(is_label(k) or is_score(k) for k in keys) for keys in (document, inner)]
        if named[0] > named[1] or (named[0] == named[1] and len(inner) >= len(document)):
            return {"index": inner} | {k: list(map(v.get, inner)) for k, v in document.items()}
        return {"index": list(document)} | {k: [part.get(k) for part in parts] for k in inner}

    lists = [part for part in parts if isinstance(part, list) and part]
    if any(is_label(key) and not isinstance(part, list | dict) for key, part in document.items()):
        return None
    if len(tables := [rows for rows in lists if isinstance(rows[0], dict)]) == len(lists) == 1:
        return tables[0]  # pandas' "table", and records under one key
    numeric = [part for part in lists if all(isinstance(x, int | float) for x in part)]
    sums_to_one = [abs(sum(part) - 1) < 0.01 for part in numeric]
    is_named = any(is_label(key) or is_score(key) for key in document)
    are_rows = not parts or (sum(sums_to_one) == len(document) > len(numeric[0]))
    if are_rows and not (is_lines or is_named):  # a Series, or each id's value
        return {"index": list(document), "values": list(document.values())}
    if not (is_lines and any(sums_to_one)):
        return document if lists else None
    if all(set(part) <= {0, 1} for part in compress(numeric, sums_to_one)):
        raise ValueError(
            f"{name} may be one row with a one-hot label, or columns. Name it .json if it is "
            "columns, or else give the label as a class"
        )
    return None
