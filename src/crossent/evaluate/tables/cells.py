"""Arrow arrays as text and as numbers. A cell that is not a number is NaN."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]

_SPREADSHEET_MARKS = str.maketrans(",\N{MINUS SIGN}", ".-")
_LIST_OF_NUMBERS = re.compile(r"\[[\s\"']*[-+]?(\d|\.\d|inf|nan|null).*\]", re.I | re.DOTALL)


def is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def flatten(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A column in plain types: a struct gives its members, and a list of them a list of each."""
    kind = cells.type
    if types.is_struct(kind):
        for field, member in zip(kind, cells.flatten(), strict=True):
            yield from flatten(f"{name}.{field.name}" if name else field.name, member)
    elif isinstance(kind, pa.ListType | pa.LargeListType) and types.is_struct(cells.values.type):
        for inner, member in flatten(name, cells.values):
            yield inner, pa.LargeListArray.from_arrays(cells.offsets.cast(pa.int64()), member)
    elif types.is_dictionary(kind):
        yield from flatten(name, cells.dictionary_decode())
    else:
        yield name, cells.cast(pa.large_string()) if types.is_string_view(kind) else cells


def text_of(cell: object) -> str:
    """A cell without surrounding blanks."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell).strip()


def number_in(text: str) -> float:
    """A number as a spreadsheet may have written it, such as `0,25` or `25%`."""
    text = text.translate(_SPREADSHEET_MARKS).strip()
    try:
        return float(text[:-1].rstrip() + "e-2" if text.endswith("%") else text)
    except ValueError:
        return math.nan


def encode(cells: pa.Array) -> tuple[list[str], Integers]:
    """The different cells in the order in which they come, and each row's place among them."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    return list(map(text_of, encoded.dictionary.to_pylist())), _view(encoded.indices)


def as_numbers(cells: pa.Array) -> Floats:
    """One number a cell, without a copy where the cells are floats."""
    if cells.type in (pa.float32(), pa.float64()):
        return _view(cells.fill_null(math.nan) if cells.null_count else cells)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cells[:8].cast(pa.float64(), safe=False)  # A long cast takes long to fail.
        return as_numbers(cells.cast(pa.float64(), safe=False))
    if is_text(cells.type):
        with suppress(pa.ArrowInvalid):
            return _spreadsheet_numbers(cells)
    return np.array([number_in(text_of(cell)) for cell in cells.to_pylist()])


def _spreadsheet_numbers(cells: pa.Array) -> Floats:
    """What `number_in` does, at once for cells that are all numbers or empty."""
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), ",", ".")
    cells = pc.replace_substring(cells, "%", "e-2")
    sizes, numbers = pc.binary_length(cells), np.full(len(cells), np.nan)
    filled = cells.filter(sizes.cast(pa.bool_()))
    numbers[as_numbers(sizes) > 0] = _view(filled.cast(pa.float64()))
    return numbers


def _view(cells: pa.Array) -> NDArray[Any]:
    # `to_numpy` imports pandas, which takes as long as scoring two million rows.
    return np.from_dlpack(cells)


def as_lists(cells: pa.Array) -> pa.Array:
    """Split text as JSON and Python write a list, or as NumPy does, without commas."""
    if is_list(cells.type):
        return cells
    return pc.split_pattern_regex(pc.utf8_trim(cells, "[]'\" \t\r\n"), r"['\"\s]*[,\s]['\"\s]*")


def lengths(lists: pa.Array) -> Integers:
    return np.nan_to_num(as_numbers(lists.value_lengths())).astype(np.intp)


def list_width(cells: pa.Array) -> int:
    """The usual length of a column's lists of numbers, or 0 if it holds none."""
    if is_text(cells.type):
        if not any(_LIST_OF_NUMBERS.fullmatch(text_of(cell)) for cell in cells[:3].to_pylist()):
            return 0
    elif not is_list(cells.type):
        return 0
    found = Counter(filter(None, lengths(as_lists(cells)).tolist()))
    return max(found, key=found.__getitem__, default=0)


def as_matrix(cells: pa.Array, width: int) -> Floats:
    """Lists as `[rows, width]`. A list of another length gives a row of NaN."""
    lists = as_lists(cells)
    values, found = as_numbers(lists.flatten()), lengths(lists)
    if (fits := found == width).all():
        return values.reshape(-1, width)
    matrix = np.full((len(lists), width), np.nan)
    matrix[fits] = values[np.repeat(fits, found)].reshape(-1, width)
    return matrix


def sort_by_keys(matrix: Floats, keys: pa.Array, classes: list[str]) -> Floats:
    """Bring rows whose `keys` name each value's class into the order of `classes`."""
    names, places = encode(keys.flatten())
    index = {name: place for place, name in enumerate(classes)}
    found, width = lengths(keys), matrix.shape[1]
    fits = found == width
    columns = np.array([index.get(name, -1) for name in names], np.intp)[places]
    ordered = np.full((len(matrix), len(classes) + 1), np.nan)  # the last is for unknown keys
    rows = np.flatnonzero(fits)[:, None]
    ordered[rows, columns[np.repeat(fits, found)].reshape(-1, width)] = matrix[fits]
    return ordered[:, :-1]
