"""Converts Arrow arrays to text, numbers and matrices.

A cell that is not a number becomes NaN and raises nothing, so that the caller can report its row.
"""

import itertools
import json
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

from crossent.evaluate.tables.names import naturally_sorted

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]

WITH_THOUSANDS = r"^\s*[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*$"
"""The pattern of a number such as 1,250, in which the `mark` may or may not be a decimal one."""

_SPREADSHEET_MARKS = str.maketrans(",\N{MINUS SIGN}", ".-")
# What Python prints around a value, as in `np.float64(0.7)` or `tensor([0.7], device='cuda:0')`.
_TYPE_NAME = r"\b(?:np\.\w+|array|tensor)\((\[[^\]]*\]|[^(),]*)[^()]*\)"
_KEY = r"""(?:"[^"]*"|'[^']*'|[\w.+-]+)\s*:"""
_ITEM_SEPARATOR = r"\s*[,\s]\s*"
# In a list with quotes, a blank may be part of a name, as in `['science fiction' 'drama']`.
_QUOTED_SEPARATOR = r"""['"\s]*,['"\s]*|['"]\s+['"]"""
_LIST_OF_NUMBERS = re.compile(r"[\[({][\s\"']*[-+]?(\d|\.\d|inf|nan|null).*[\])}]", re.I | re.S)


def is_text(cell_type: pa.DataType) -> bool:
    return bool(
        types.is_string(cell_type)
        or types.is_large_string(cell_type)
        or types.is_string_view(cell_type)
    )


def is_list(cell_type: pa.DataType) -> bool:
    return isinstance(cell_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def flatten(name: str, cells: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column's name and cells in plain types, or those of each member if it is a struct.

    A list of structs gives one list column for each member.
    """
    cell_type = cells.type
    if types.is_struct(cell_type):
        for field, member in zip(cell_type, cells.flatten(), strict=True):
            yield from flatten(f"{name}.{field.name}" if name else field.name, member)
    elif isinstance(cell_type, pa.ListType | pa.LargeListType) and types.is_struct(
        cells.values.type
    ):
        for inner, member in flatten(name, cells.values):
            yield inner, pa.LargeListArray.from_arrays(cells.offsets.cast(pa.int64()), member)
    elif types.is_dictionary(cell_type):
        # Arrow cannot decode a dictionary of string views, which is what Polars writes.
        for inner, values in flatten(name, cells.dictionary):
            yield inner, values.take(cells.indices)
    elif isinstance(cell_type, pa.UuidType):
        yield name, pa.array(map(text_of, cells.to_pylist()), pa.large_string())
    elif isinstance(cell_type, pa.BaseExtensionType):
        yield from flatten(name, cells.storage)
    else:
        yield name, cells.cast(pa.large_string()) if types.is_string_view(cell_type) else cells


def text_of(cell: object, *, strip: bool = True) -> str:
    """Return a cell as text, by default without surrounding blanks. A null is the empty string."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    text = "" if cell is None else str(cell)
    return text.strip() if strip else text


def as_texts(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the cells as text. Bytes that are not UTF-8, as in a hash, become hexadecimal."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.large_string())
    texts = [None if cell is None else cell.hex() for cell in cells.to_pylist()]
    return pa.chunked_array([texts], pa.large_string())


def parse_number(text: str) -> float:
    """Return the number that a spreadsheet may have written as `0,25` or `25%`, or else NaN."""
    text = text.translate(_SPREADSHEET_MARKS).strip()
    try:
        return float(text[:-1].rstrip() + "e-2" if text.endswith("%") else text)
    except ValueError:
        return math.nan


def factorize(cells: pa.Array, *, strip: bool = True) -> tuple[list[str], Integers]:
    """Return the different cells as text, as they first come, and each row's index into them."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    texts = [text_of(cell, strip=strip) for cell in encoded.dictionary.to_pylist()]
    return texts, _as_numpy(encoded.indices)


def as_numbers(cells: pa.Array) -> Floats:
    """Return one number for each cell, without a copy where the cells are floats."""
    if cells.type in (pa.float32(), pa.float64()):
        return _as_numpy(cells.fill_null(math.nan) if cells.null_count else cells)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cells[:8].cast(pa.float64(), safe=False)  # A long cast is slow to fail, so try a few.
        return as_numbers(cells.cast(pa.float64(), safe=False))
    if is_text(cells.type):
        with suppress(pa.ArrowInvalid):
            return _spreadsheet_numbers(cells)
    return np.array([parse_number(text_of(cell)) for cell in cells.to_pylist()])


def _spreadsheet_numbers(cells: pa.Array) -> Floats:
    """Do what `parse_number` does to a whole array, whose cells must all be numbers or empty."""
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), ",", ".")
    cells = pc.replace_substring(cells, "%", "e-2")
    sizes, numbers = pc.binary_length(cells), np.full(len(cells), np.nan)
    filled = cells.filter(sizes.cast(pa.bool_()))
    numbers[as_numbers(sizes) > 0] = _as_numpy(filled.cast(pa.float64()))
    return numbers


def _as_numpy(cells: pa.Array) -> NDArray[Any]:
    # `to_numpy` imports pandas, which takes as long as scoring two million rows.
    return np.from_dlpack(cells)


def as_lists(cells: pa.Array) -> pa.Array:
    """Return the cells as lists, splitting text that JSON, Python or NumPy wrote for one."""
    if is_list(cells.type):
        return cells
    cells = _without_names(cells)
    values = pc.utf8_trim(cells, "[](){},'\" \t\r\n")
    lists = pc.split_pattern_regex(values, _ITEM_SEPARATOR)
    if pc.any(has_quotes := pc.match_substring_regex(cells, "['\"]")).as_py():
        return pc.if_else(has_quotes, pc.split_pattern_regex(values, _QUOTED_SEPARATOR), lists)
    return lists


def _without_names(cells: pa.Array) -> pa.Array:
    """Remove the names of types and the keys of objects, which leaves only the values."""
    for mark, pattern, replacement in ("(", _TYPE_NAME, r"\1"), (":", _KEY, ""):
        if pc.any(pc.match_substring(cells, mark)).as_py():  # Looking is quicker than replacing.
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def holds_objects(cells: pa.Array) -> bool:
    """Whether the cells are text such as `{"cat": 0.7, "dog": 0.3}`."""
    return is_text(cells.type) and any(
        re.fullmatch(r"\{.*:.*\}", text_of(cell), re.S) for cell in cells[:3].to_pylist()
    )


def factorize_keys(cells: pa.Array) -> tuple[list[str], Integers, Integers]:
    """Factorize the items of lists, or the keys of objects that are written as text.

    Returns:
        The different names, the index into them of every item of every row, and each row's count of
        items.
    """
    if is_list(cells.type):
        return *factorize(cells.flatten()), lengths(cells)
    text = pc.utf8_trim(pc.replace_substring_regex(cells, _TYPE_NAME, r"\1"), "{}, \t\r\n")
    text = pc.replace_substring_regex(text, r":[^:]*$", "")
    keys = pc.split_pattern_regex(text, r""":\s*["']?[\w.+-]+["']?\s*,""")
    names, codes = factorize(keys.flatten())
    return list(map(_unquoted, names)), codes, lengths(keys)


def object_keys(cells: pa.Array) -> list[str]:
    """Return the keys of objects in text: as they are written, or sorted if the rows differ."""
    names, codes, _ = factorize_keys(cells)
    classes = list(dict.fromkeys(names))
    rows_agree = all(names[code] == name for code, name in zip(codes, itertools.cycle(classes)))
    return classes if rows_agree else naturally_sorted(classes)


def _unquoted(key: str) -> str:
    with suppress(ValueError):
        return text_of(json.loads(key))
    return key.strip("'")


def lengths(lists: pa.Array) -> Integers:
    """Return the length of each list, which is 0 for a null."""
    return np.nan_to_num(as_numbers(lists.value_lengths())).astype(np.intp)


def list_width(cells: pa.Array) -> int:
    """Return the commonest length of a column's lists, or 0 if it holds none."""
    if is_text(cells.type):
        first = map(text_of, _without_names(cells[:3]).to_pylist())
        if not any(map(_LIST_OF_NUMBERS.fullmatch, first)):
            return 0
    elif not is_list(cells.type):
        return 0
    found = Counter(filter(None, lengths(as_lists(cells)).tolist()))
    return max(found, key=found.__getitem__, default=0)


def as_matrix(cells: pa.Array, width: int) -> Floats:
    """Return lists as `[rows, width]`. A list of another length gives a row of NaN."""
    lists = as_lists(cells)
    items, found = lists.flatten(), lengths(lists)
    values = _log_likelihoods(items) if is_list(items.type) else as_numbers(items)
    if (fits := found == width).all():
        return values.reshape(-1, width)
    matrix = np.full((len(lists), width), np.nan)
    matrix[fits] = values[np.repeat(fits, found)].reshape(-1, width)
    return matrix


def _log_likelihoods(pairs: pa.Array) -> Floats:
    """Return the number in lm-evaluation-harness's `[log-likelihood, is greedy]`, or NaN."""
    if is_text(pairs.type.value_type) and len(pairs) and (lengths(pairs) == 2).all():
        items = pairs.flatten()
        texts, codes = factorize(items)
        if {texts[code].lower() for code in np.unique(codes[1::2])} <= {"false", "true"}:
            return np.array(list(map(parse_number, texts)))[codes[::2]]
    return np.full(len(pairs), np.nan)


def sort_by_keys(matrix: Floats, keys: pa.Array, classes: list[str]) -> Floats:
    """Bring rows whose `keys` name each value's class into the order of `classes`."""
    names, codes, found = factorize_keys(keys)
    index = {name: code for code, name in enumerate(classes)}
    width = matrix.shape[1]
    fits = found == width
    columns = np.array([index.get(name, -1) for name in names], np.intp)[codes]
    # The last column takes unknown keys.
    ordered = np.full((len(matrix), len(classes) + 1), np.nan)
    rows = np.flatnonzero(fits)[:, None]
    ordered[rows, columns[np.repeat(fits, found)].reshape(-1, width)] = matrix[fits]
    return ordered[:, :-1]
