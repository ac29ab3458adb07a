"""Predictions and labels, from any format, as columns that are read in blocks of rows."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from numpy.typing import ArrayLike

from crossent.evaluate.predictions.sources.arrays import ArraySource, load_arrays
from crossent.evaluate.predictions.sources.base import Source

Data = str | os.PathLike[str] | Mapping[str, ArrayLike] | ArrayLike
"""A path (`-` is standard input), named columns such as a dict or a data frame, or an array."""

_NOT_READ = {
    ".xlsx": "a spreadsheet: save it as CSV",
    ".xls": "a spreadsheet: save it as CSV",
    ".ods": "a spreadsheet: save it as CSV",
    ".zip": "an archive: unpack it",
    **dict.fromkeys(
        [".pkl", ".pickle", ".pt", ".pth", ".joblib"],
        "a pickle, which can run code when read: save the arrays with numpy.save",
    ),
}


@contextmanager
def open_source(
    data: Data, role: str, encoding: str, labelled: Source | None = None
) -> Iterator[Source]:
    """Open `data`. `role` names it in messages if it is no file.

    `labelled` is the source of the predictions, when `data` holds their labels.
    """
    if not isinstance(data, str | os.PathLike):
        arrays = dict(data.items()) if hasattr(data, "items") else {role: data}
        yield ArraySource(role, arrays, labelled)
        return

    path, name = Path(data), os.fspath(data)
    if path.suffix.lower() in _NOT_READ:
        raise ValueError(f"{name} is {_NOT_READ[path.suffix.lower()]}")
    with tempfile.TemporaryDirectory(prefix="crossent-") as folder:
        if name == "-" or not path.is_file():
            # A pipe can be read only once, and a file is read several times.
            path = Path(folder, "piped")
            with (
                nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as pipe,
                path.open("wb") as copy,
            ):
                shutil.copyfileobj(pipe, copy)
            name = "standard input" if name == "-" else name
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith((b"\x93NUMPY", b"PK\x03\x04")) or path.suffix in (".npy", ".npz"):
            yield ArraySource(name, load_arrays(path, name, role), labelled)
            return

        from crossent.evaluate.predictions.sources.formats import open_table

        with open_table(path, name, encoding, Path(folder)) as table:
            yield table
