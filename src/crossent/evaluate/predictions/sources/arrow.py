"""A DuckDB result as a stream of NumPy arrays.

DuckDB's `fetchnumpy` holds the whole result in memory, and its batch readers need pandas or
PyArrow. It also exports Arrow's C stream interface, a frozen ABI that ctypes can read:
https://arrow.apache.org/docs/format/CStreamInterface.html
"""

import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class StreamError(Exception):
    """The query failed part of the way through."""


class _Array(ctypes.Structure):
    pass


_Array._fields_ = (
    ("length", c_int64),
    ("null_count", c_int64),
    ("offset", c_int64),
    ("n_buffers", c_int64),
    ("n_children", c_int64),
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(_Array))),
    ("dictionary", c_void_p),
    ("release", CFUNCTYPE(None, c_void_p)),
    ("private_data", c_void_p),
)


class _Stream(ctypes.Structure):
    _fields_ = (
        ("get_schema", c_void_p),
        ("get_next", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("release", c_void_p),
        ("private_data", c_void_p),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Strings:
    """A VARCHAR column. NULL reads as the empty string."""

    def __init__(self, offsets: NDArray[np.int64], data: NDArray[np.uint8]) -> None:
        self._offsets, self._data = offsets, data

    def __getitem__(self, row: int) -> str:
        return self._data[self._offsets[row] : self._offsets[row + 1]].tobytes().decode()

    def starting_at(self, row: int) -> "Strings":
        return Strings(self._offsets[row:], self._data)


class Batch:
    """Some rows of a result, by column number. The memory lives as long as any view of it.

    The caller knows each column's type from its own query. Offsets are 64-bit, which DuckDB's
    setting `arrow_large_buffer_size` asks for.
    """

    def __init__(self) -> None:
        self.array = _Array()

    def __del__(self) -> None:
        if self.array.release:
            self.array.release(ctypes.addressof(self.array))

    def __len__(self) -> int:
        return int(self.array.length)

    def doubles(self, column: int) -> NDArray[np.float64]:
        """A DOUBLE column, with NaN for NULL."""
        return self._doubles(self.array.children[column].contents)

    def unsigned(self, column: int) -> NDArray[np.uint64]:
        """A UBIGINT column without NULLs."""
        array = self.array.children[column].contents
        return self._buffer(array, 1, np.uint64, array.offset + array.length)[array.offset :]

    def strings(self, column: int) -> Strings:
        """A VARCHAR column."""
        array = self.array.children[column].contents
        offsets = self._offsets(array)
        return Strings(offsets, self._buffer(array, 2, np.uint8, int(offsets[-1])))

    def matrix(self, column: int, width: int) -> NDArray[np.float64]:
        """A DOUBLE[] column. A list of another length than `width` becomes a row of NaN."""
        array = self.array.children[column].contents
        offsets, values = self._offsets(array), self._doubles(array.children[0].contents)
        fits = np.diff(offsets) == width
        if fits.all():
            return values[offsets[0] : offsets[-1]].reshape(-1, width)
        matrix = np.full((len(fits), width), np.nan)
        matrix[fits] = values[offsets[:-1][fits, None] + np.arange(width)]
        return matrix

    def _offsets(self, array: _Array) -> NDArray[np.int64]:
        return self._buffer(array, 1, np.int64, array.offset + array.length + 1)[array.offset :]

    def _doubles(self, array: _Array) -> NDArray[np.float64]:
        end = array.offset + array.length
        values = self._buffer(array, 1, np.float64, end)
        if array.null_count and array.buffers[0]:
            bitmap = self._buffer(array, 0, np.uint8, (end + 7) // 8)
            values = np.where(np.unpackbits(bitmap, count=end, bitorder="little"), values, np.nan)
        return values[array.offset :]

    def _buffer(self, array: _Array, index: int, dtype: DTypeLike, count: int) -> NDArray[Any]:
        if count == 0:
            return np.empty(0, dtype)
        return np.asarray(_View(self, array.buffers[index], np.dtype(dtype), count))


class _View:
    """Shows NumPy a buffer. NumPy keeps this object, and so the batch, alive."""

    def __init__(self, batch: Batch, address: int, dtype: np.dtype[Any], count: int) -> None:
        self.batch = batch
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": dtype.str,
            "shape": (count,),
        }


def batches(relation: Any) -> Iterator[Batch]:
    """Run a relation, and give its rows in order as they come."""
    capsule = relation.__arrow_c_stream__()  # releases the stream when it is collected
    address = _capsule_pointer(capsule, b"arrow_array_stream")
    stream = _Stream.from_address(address)
    while True:
        batch = Batch()
        if stream.get_next(address, ctypes.addressof(batch.array)):
            raise StreamError((stream.get_last_error(address) or b"").decode(errors="replace"))
        if not batch.array.release:
            return
        if len(batch):
            yield batch
