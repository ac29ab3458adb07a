"""Reads JSON Lines.

The first rows give each column a type. Arrow parses the chunks whose values keep those types, and
Python's slower parser the others.
"""

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import json as arrow_json

from crossent.evaluate.encodings import decoding
from crossent.evaluate.tables.cells import parse_number, text_of
from crossent.evaluate.tables.chunks import parse_ahead
from crossent.evaluate.tables.names import has_any
from crossent.evaluate.tables.table import HEAD_ROWS, Batch, NoRows, Table

DECODER = json.JSONDecoder(strict=False)
_SCALAR_TYPES = {bool: pa.bool_(), int: pa.int64(), str: pa.string()}


def lines_table(
    name: str, chunks: Callable[[int], Iterator[bytes]], size: int, wanted: Collection[str]
) -> Table:
    """Return the table in `size` bytes of JSON Lines. `chunks(n)` yields them about n at a time.

    Columns that are `wanted` by name are not read as floats, which would make NaN of later words.
    """
    head = list(itertools.islice((x for c in chunks(2**16) for x in _lines(c)), HEAD_ROWS))
    if not head:
        raise NoRows(name)
    records = _decode(name, head, 0)
    # Lines that hold lists or numbers are one column without a name.
    are_objects = any(isinstance(record, dict) and record for record in records)
    fields = list(_written_type(records if are_objects else [{"": value} for value in records]))
    fields = [
        f.with_type(pa.string()) if f.type == pa.float64() and has_any([f.name], wanted) else f
        for f in fields
    ]
    bytes_per_line = sum(map(len, head)) // len(head) + 1

    def scan(positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        written, done = pa.struct([fields[position] for position in positions]), 0
        parse = partial(_parse, written, are_objects)
        for parsed in parse_ahead(parse, chunks(rows * bytes_per_line)):
            if isinstance(parsed, bytes):
                kind = _read_type(written)
                values = _decode(name, _lines(parsed), done)
                cells = [
                    _converted(value if are_objects else {"": value}, kind) for value in values
                ]
                parsed = pa.table(pa.array(cells, kind).flatten(), [f.name for f in kind])
            for batch in parsed.to_batches(rows):
                yield dict(zip(positions, batch.columns, strict=True))
            done += len(parsed)

    return Table(name, [field.name for field in fields], scan, size // bytes_per_line)


def _lines(chunk: bytes) -> list[bytes]:
    return list(filter(bytes.strip, chunk.splitlines()))


def _parse(written: pa.StructType, are_objects: bool, chunk: bytes) -> pa.Table | bytes:
    """Return a chunk's columns, or the chunk itself if Arrow cannot read it."""
    text = chunk if are_objects else b"".join(b'{"":%b}\n' % line for line in _lines(chunk))
    if text.lstrip().startswith(b"{"):  # Arrow crashes on a chunk that starts with `null`.
        with suppress(pa.ArrowInvalid):
            table = arrow_json.read_json(
                pa.BufferReader(text),
                arrow_json.ReadOptions(use_threads=False, block_size=len(text)),
                arrow_json.ParseOptions(pa.schema(written), unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)  # The parser does not check that text is UTF-8.
            return table.cast(pa.schema(_read_type(written)))
    return chunk


def _decode(name: str, lines: list[bytes], start: int) -> list[Any]:
    """Parse lines with Python's parser. The first has the index `start` in the table."""
    values: list[Any] = []
    try:
        with decoding(name, "utf-8"):
            for line in lines:
                values.append(DECODER.decode(line.decode()))
    except (json.JSONDecodeError, RecursionError) as error:
        where = f"{name}, row {start + len(values) + 1}"
        raise ValueError(
            f"{where} cannot be read as JSON: {getattr(error, 'msg', error)}"
        ) from None
    return values


def _written_type(values: list[Any]) -> pa.DataType:
    """Return the Arrow type in which the first rows write these values."""
    if objects := [value for value in values if isinstance(value, dict) and value]:
        keys = dict.fromkeys(key for value in objects for key in value)
        return pa.struct(
            {key: _written_type([value.get(key) for value in objects]) for key in keys}
        )
    if lists := [value for value in values if isinstance(value, list)]:
        return pa.list_(_written_type([item for value in lists[:100] for item in value]))
    kinds = set(map(type, values)) - {type(None)}
    if float in kinds and kinds <= {float, int}:
        return pa.float64()
    return _SCALAR_TYPES.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string()


def _read_type(written: pa.DataType) -> pa.DataType:
    """Return the type to read a column as, where whole numbers and booleans become text.

    Later rows may have fractions or words in their place.
    """
    if pa.types.is_struct(written):
        return pa.struct({field.name: _read_type(field.type) for field in written})
    if pa.types.is_list(written):
        return pa.list_(_read_type(written.value_type))
    return written if pa.types.is_floating(written) else pa.string()


def _converted(value: Any, kind: pa.DataType) -> Any:
    """Convert a value to a column's type. One of another shape becomes a null."""
    if pa.types.is_struct(kind):
        members = value if isinstance(value, dict) else {}
        return {field.name: _converted(members.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        item_type = kind.value_type
        return [_converted(item, item_type) for item in value] if isinstance(value, list) else None
    if value is None:
        return None
    if pa.types.is_floating(kind):
        return value if isinstance(value, float) else parse_number(text_of(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
