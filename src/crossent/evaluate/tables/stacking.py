"""Reads several files, or all those in a folder, as one table with each file's rows in turn."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from crossent.evaluate.tables.cells import is_list
from crossent.evaluate.tables.names import (
    are_numbered,
    is_row_number,
    naturally_sorted,
    normalized,
    quoted_list,
)
from crossent.evaluate.tables.table import (
    Batch,
    NoRows,
    Scan,
    Table,
    describe_row,
    reporting_damage,
)

FILE_COLUMN = "file"
"""The column that is added with each row's file, unless the files have one of that name."""
# Spark and Arrow name a partition's folder so when its value is null.
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NOT_DATA = re.compile(
    r"[._].*"  # Bookkeeping, such as `_SUCCESS` and `.part-0.crc`.
    r"|(README|LICENSE)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json"  # Beside a data set.
    r"|cache-[0-9a-f]{16}\w*\.arrow"  # The copy of its rows that `datasets` makes in `map`.
)


class _StackedFile(NamedTuple):
    """What is kept of a file. Its first rows are not, as there may be thousands of files."""

    name: str
    scan: Scan
    fields: list[pa.Field]
    partitions: dict[str, str]
    """The columns that its folders give, such as `fold=0`."""
    classes: dict[str, list[str]]
    """The classes of each list column, where the file names them once for all rows."""
    expected_rows: int
    is_text: bool
    notes: list[str]
    with_other_header: Callable[[], Table] | None


def stack(paths: list[str], open_table: Callable[[str], Table]) -> Table:
    """Return one table of the files at `paths` and in the folders there.

    They must have the same columns, in any order. Files without rows are skipped.
    """
    opened: list[tuple[_StackedFile | NoRows, dict[str, str]]] = []
    seen = set()
    for path, partitions in (file for given in paths for file in files_at(given)):
        if (real := os.path.realpath(path)) in seen:
            raise ValueError(f"{path} is given twice")
        seen.add(real)
        try:
            opened.append((_stacked_file(open_table(path), partitions), partitions))
        except NoRows as error:
            opened.append((error.with_traceback(None), partitions))
    name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    first = next((file for file, _ in opened if isinstance(file, _StackedFile)), None)
    if first is None:
        raise NoRows(name)
    parts = []
    for file, partitions in opened:
        if isinstance(file, _StackedFile):
            parts.append(file)
        elif file.as_data and _is_data_beside(file.header, first):
            parts.append(_stacked_file(file.as_data(), partitions))
    return _stacked(name, parts, are_listed=not any(map(os.path.isdir, paths)))


def _is_data_beside(only_row: list[str], other: _StackedFile) -> bool:
    """Whether a file's only row, which looked like a header, is not the header of another file."""
    names = {normalized(f.name) for f in other.fields if f.name and not is_row_number(f.name)}
    is_its_header = bool(names) and names.issubset(map(normalized, only_row))
    return len(only_row) == len(other.fields) and not is_its_header


def files_at(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield a file, or each file below a folder, with the columns from folders like `fold=0`."""
    if not os.path.isdir(path):
        yield path, {}
        return
    for folder, folders, files in os.walk(path, onerror=_raise, followlinks=True):
        folders[:] = naturally_sorted(
            name for name in folders if name[0] not in "._" or "=" in name
        )
        pairs = (name.partition("=") for name in Path(folder).relative_to(path).parts)
        partitions = {
            unquote(key): "" if value == _NO_VALUE else unquote(value)
            for key, equals, value in pairs
            if equals
        }
        if "dataset_info.json" in files:  # Anywhere else, such a file may be data.
            files = [name for name in files if name != "state.json"]
        for name in naturally_sorted(name for name in files if not _NOT_DATA.fullmatch(name)):
            yield os.path.join(folder, name), partitions


def _raise(error: OSError) -> None:
    raise error


def _stacked_file(table: Table, partitions: dict[str, str]) -> _StackedFile:
    return _StackedFile(
        table.name,
        table.scan,
        table.fields,
        {key: value for key, value in partitions.items() if not table.find(key)},
        {c.name: c.classes for c in table.columns if c.classes and not c.class_names_at},
        table.expected_rows or 0,
        table.is_text,
        table.notes,
        table.with_other_header,
    )


def _stacked(name: str, parts: list[_StackedFile], *, are_listed: bool) -> Table:
    """Return the table of `parts`, with a column added for each partition and for the file.

    `are_listed` says that the user gave each file, and so their order.
    """
    first = parts[0]
    names = [field.name for field in first.fields]
    # pandas saves its index only where that is not the default one, so some files may lack it.
    if any(len(part.fields) != len(names) for part in parts):
        names = [name for name in names if not is_row_number(name)]
    orders = [_positions_in(part, names, first) for part in parts]
    stored_types = [[parts[i].fields[p].type for p in order] for i, order in enumerate(orders)]
    types = [
        _common_type(name, column, set(kinds))
        for column, *kinds in zip(names, *stored_types, strict=True)
    ]
    added = list(first.partitions)
    if any(names) and FILE_COLUMN not in map(normalized, names + added):
        added.append(FILE_COLUMN)

    def scan_part(index: int, positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        part, order = parts[index], orders[index]
        stored = {order[p]: is_numeric for p, is_numeric in positions.items() if p < len(names)}
        constants = {FILE_COLUMN: part.name} | part.partitions
        with reporting_damage(part.name):
            for batch in part.scan(stored or {0: False}, rows):
                size, found = len(next(iter(batch.values()))), {}
                for position, is_numeric in positions.items():
                    if position >= len(names):
                        found[position] = pa.repeat(constants[added[position - len(names)]], size)
                    else:
                        cells = batch[order[position]]
                        found[position] = cells if is_numeric else cells.cast(types[position])
                yield found

    def scan(positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        for index in range(len(parts)):
            yield from scan_part(index, positions, rows)

    def at(row: int) -> str:
        for index, part in enumerate(parts[:-1]):
            count = sum(len(batch[0]) for batch in scan_part(index, {0: False}, 2**16))
            if row < count:
                return describe_row(part.name, row)
            row -= count
        return describe_row(parts[-1].name, row)

    table = Table(name, names + added, scan, sum(part.expected_rows for part in parts))
    table.locate, table.notes = at, [note for part in parts for note in part.notes]
    table.is_text = any(part.is_text for part in parts)
    # A shell lists `fold_10` before `fold_2`, and partitions regroup the rows.
    paths = [part.name for part in parts]
    is_in_order = paths == naturally_sorted(paths) if are_numbered(paths) else are_listed
    table.has_known_order = is_in_order and not first.partitions
    table.columns = [
        replace(column, classes=first.classes.get(column.name, column.classes))
        for column in table.columns
    ]
    if first.with_other_header:
        table.with_other_header = partial(_with_other_header, name, parts, are_listed)
    return table


def _with_other_header(name: str, parts: list[_StackedFile], are_listed: bool) -> Table:
    """Return the table with each file's doubtful first row read the other way."""
    others = [
        _stacked_file(p.with_other_header(), p.partitions) if p.with_other_header else p
        for p in parts
    ]
    return _stacked(name, others, are_listed=are_listed)


def _positions_in(part: _StackedFile, wanted: list[str], first: _StackedFile) -> list[int]:
    """Return a file's position of each `wanted` column, as their order and spelling may differ."""
    own = [field.name for field in part.fields]
    if part.classes != first.classes:
        raise ValueError(f"{part.name} and {first.name} list different classes")
    if part.partitions.keys() == first.partitions.keys():
        if own == wanted:
            return list(range(len(own)))
        for spell in str, normalized:
            positions = {spell(name): position for position, name in enumerate(own)}
            keys = list(map(spell, wanted))
            is_same = positions.keys() >= set(keys) and all(
                map(is_row_number, positions.keys() - keys)
            )
            if is_same and len(positions) == len(own) and len(set(keys)) == len(keys):
                return [positions[key] for key in keys]
    raise ValueError(
        f"{part.name} has the columns {quoted_list([*own, *part.partitions])}, "
        f"but {first.name} has {quoted_list([*wanted, *first.partitions])}"
    )


def _common_type(name: str, column: str, types: set[pa.DataType]) -> pa.DataType:
    """Return a type that loses nothing of any file's cells: their own, or else text."""
    if len(types) == 1:
        return next(iter(types))
    if not any(map(pa.types.is_nested, types)):
        return pa.large_string()
    if all(is_list(kind) and not pa.types.is_nested(kind.value_type) for kind in types):
        return pa.large_list(pa.large_string())
    found = quoted_list(sorted(map(str, types)))
    raise ValueError(f"{name}: the files store {column!r} in different types: {found}")
