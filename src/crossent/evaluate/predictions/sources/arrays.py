"""NumPy arrays as columns: a vector is a column, and a matrix is a list column."""

import hashlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.names import is_score
from crossent.evaluate.predictions.sources.base import (
    ZERO_DECIMALS,
    Block,
    Column,
    Floats,
    Source,
    Texts,
    block_rows,
    head_rows,
)


def load_arrays(path: Path, name: str, role: str) -> dict[str, NDArray[Any]]:
    """Map a .npy file into memory, or read the arrays of a .npz file. Never unpickles."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {field: loaded[field] for field in loaded.dtype.names or ()} or {role: loaded}
        with loaded:
            return {key: np.asarray(loaded[key]) for key in loaded.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise ValueError(
                f"{name} is not a file of plain NumPy arrays. Pickles and arrays of objects can "
                "run code when read, and are refused: save numbers, or text with .astype(str)"
            ) from None
        raise ValueError(f"{name} is damaged: {error}") from None


class ArraySource(Source):
    """Arrays with one entry a row. Leading axes, such as batch and time, all count as rows."""

    def __init__(self, name: str, arrays: Mapping[Any, Any], labelled: Source | None) -> None:
        self.name = name
        named = {str(key): np.asarray(array) for key, array in arrays.items()}
        # The predictions say how many rows there are; an archive may also hold images or weights.
        likely = [array for key, array in named.items() if is_score(key)] or list(named.values())
        largest = max(likely, key=lambda array: (array.ndim, array.size), default=np.empty(0))
        if not largest.size:
            raise ValueError(f"{name} has no rows")
        self.shape: tuple[int, ...] = largest.shape or (1,)

        rows = self.shape[:-1] or self.shape
        if isinstance(labelled, ArraySource) and self.shape == labelled.shape[:-1]:
            rows = self.shape
        self._rows = self.expected_rows = int(np.prod(rows))
        self._head = head_rows(largest.size // self._rows)
        self.head_is_all = self._rows <= self._head

        self._arrays: dict[Column, NDArray[Any]] = {}
        self.notes = notes = list[str]()
        for key, array in named.items():
            if array.shape in (rows, (*rows, 1), (self._rows,)):
                self._add(key, array.reshape(-1))
            elif array.shape[:-1] == rows:
                self._add(key, array.reshape(self._rows, -1))
            elif len(named) > 1:
                notes.append(f"{name}: {key!r} of shape {array.shape} does not fit {self.shape}")
        self.columns = list(self._arrays)

    def _add(self, name: str, array: NDArray[Any]) -> None:
        if array.dtype.kind in "OS":
            array = array.astype(str)
        head = array[: self._head]
        is_numeric = array.dtype.kind in "biuf"
        if array.ndim == 2 and not is_numeric:
            raise ValueError(f"{self.name}: {name!r} holds {array.dtype}, not real numbers")
        texts = [str(cell).strip() for cell in head] if array.ndim == 1 else []
        epsilon = float(np.finfo(array.dtype if array.dtype.kind == "f" else np.float64).eps)
        column = Column(name, texts, head.astype(np.float64) if is_numeric else None, epsilon)
        self._arrays[column] = array

    def read(self, numbers: Sequence[Column] = (), texts: Sequence[Column] = ()) -> Iterator[Block]:
        width = sum(self._arrays[column].size for column in numbers) // self._rows
        # Nothing is copied here, so a block may be larger than the cache.
        step = 4 * block_rows(max(width, 1))
        for start in range(0, self._rows, step):
            rows = slice(start, min(start + step, self._rows))
            yield Block(
                start,
                rows.stop - start,
                {column: _as_floats(self._arrays[column][rows]) for column in numbers},
                {column: _as_texts(self._arrays[column][rows]) for column in texts},
            )

    def distinct(self, column: Column, most: int) -> set[str]:
        return {str(cell).strip() for cell in np.unique(self._arrays[column])[:most]}

    def fingerprints(self, column: Column) -> NDArray[np.uint64]:
        cells = (
            re.sub(ZERO_DECIMALS, "", str(cell).strip(" ")).encode()
            for cell in self._arrays[column]
        )
        digests = (hashlib.md5(cell, usedforsecurity=False).digest()[:8] for cell in cells)
        return np.fromiter((int.from_bytes(digest, "little") for digest in digests), np.uint64)

    def cell(self, column: Column, row: int) -> str:
        return str(self._arrays[column][row])


def _as_floats(array: NDArray[Any]) -> Floats:
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float64)


def _as_texts(array: NDArray[Any]) -> Texts:
    if array.dtype.kind in "biu":
        return Texts(array.astype(np.uint64), array)
    if array.dtype.kind == "f":
        return Texts(array.astype(np.float64).view(np.uint64), array)
    keys = np.fromiter(map(hash, array.astype(str).tolist()), np.int64, len(array))
    return Texts(keys.view(np.uint64), array)
