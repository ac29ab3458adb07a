"""JSON: a stream of records, or one document in a layout of pandas or of `json.dump`."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import pyarrow as pa

from crossent.evaluate.tables.arrays import arrow_table
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.names import is_label, is_score
from crossent.evaluate.tables.sql import file_literal, literal, query
from crossent.evaluate.tables.table import HEAD_ROWS, Batch, Table, damage_named


def open_json(path: Path, name: str) -> Any:
    """The records in a UTF-8 file, or the named columns of its one object."""
    with path.open(encoding="utf-8") as file, damage_named(name, RecursionError):
        text = file.read(2**24).lstrip()
        try:
            first, end = json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError:
            first, end = None, len(text)  # longer, or damaged, which its reader reports
        if text[end:].strip():
            layout = "unstructured" if "\n" in text[:end] or text[end] not in "\r\n" else "nd"
            return _records(path, name, layout)
        if isinstance(first, list) and _are_mixed_rows(first):  # pandas' "values"
            columns = [pa.array(map(text_of, cells)) for cells in zip(*first, strict=True)]
            return arrow_table(name, pa.table(columns, [""] * len(columns)))
        if text.startswith("["):
            return _records(path, name, "array")
        with damage_named(f"{name}, as JSON,", json.JSONDecodeError):
            document = json.loads(text + file.read())
    if not isinstance(document, dict) or not document:
        raise ValueError(f"{name} has no columns")
    is_lines = bool(re.search(r"\.(jsonl|ndjson)\b", name.lower()))
    return _columns(document, name, is_lines) or _records(path, name, "unstructured")


def _are_mixed_rows(rows: list[Any]) -> bool:
    """Whether lists are rows of a table with labels, and not each one row's scores."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return False
    kinds = [set(map(type, cells)) for cells in zip(*rows, strict=True)]
    return {bool(found & {float, list}) for found in kinds} == {False, True}


def _records(path: Path, name: str, layout: str) -> Table:
    source = f"""read_json_objects({file_literal(path)}, format = '{layout}',
        compression = 'uncompressed', hive_partitioning = false)"""
    [first] = query(name, f"SELECT json FROM {source} LIMIT {HEAD_ROWS}", HEAD_ROWS)
    texts = first[0].to_pylist()
    with damage_named(f"{name}, as JSON,", json.JSONDecodeError):
        types = _types([json.loads(text or "null", strict=False) for text in texts])
    members = types if isinstance(types, dict) else {"": types}

    def scan(places: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        wanted = {key: members[key] for key in map(list(members).__getitem__, places)}
        shape = literal(json.dumps(wanted if members is types else types))
        for batch in query(name, f"SELECT json_transform(json, {shape}) FROM {source}", rows):
            columns = batch[0].flatten() if members is types else batch.columns
            yield dict(zip(places, columns, strict=True))

    expected = path.stat().st_size * len(texts) // (sum(map(len, map(str, texts))) + len(texts))
    return Table(name, list(members), scan, expected)


def _types(values: list[Any]) -> Any:
    """DuckDB's types for values. Whole numbers are text, as later ones may have fractions."""
    if objects := [value for value in values if isinstance(value, dict) and value]:
        keys = dict.fromkeys(key for value in objects for key in value)
        return {key: _types([value.get(key) for value in objects]) for key in keys}
    if lists := [value for value in values if isinstance(value, list)]:
        return [_types([item for value in lists[:100] for item in value])]
    kinds = set(map(type, values))
    return "DOUBLE" if float in kinds and str not in kinds else "VARCHAR"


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
