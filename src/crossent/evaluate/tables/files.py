"""Opens a path or an object as a table, telling its format from its content."""

import bz2
import gzip
import lzma
import os
import pickle
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from crossent.evaluate.encodings import decoding, has_byte_order_mark, reading_codec
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables import formats
from crossent.evaluate.tables.arrays import (
    Arrays,
    array_table,
    arrow_table,
    find_axes,
    named_arrays,
)
from crossent.evaluate.tables.stacking import stack
from crossent.evaluate.tables.table import Table, reporting_damage

FilePath = str | os.PathLike[str]
Data = FilePath | Sequence[FilePath] | Mapping[Any, ArrayLike] | ArrayLike
"""Files or folders (`-` is standard input), named columns such as a data frame, or an array."""

# These are the first bytes of each format's files.
ZIP, PARQUET, OLD_EXCEL = b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"
ARROW_FILE, ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"
COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd"),
}


def paths_in(data: object) -> list[str]:
    """Return the paths, if `data` is one or a list of them, and otherwise an empty list."""
    items = data if isinstance(data, list | tuple) else [data]
    paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return paths if len(paths) == len(items) else []


@contextmanager
def opened_files(
    encoding: str, sheet: str | None = None, wanted: Collection[str] = ()
) -> Iterator["Files"]:
    """Give a `Files` with a temporary folder. Its tables can be read until the block ends."""
    # Windows cannot delete a copy that is still mapped or open, which must not cost the result.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Files(folder, encoding, sheet, wanted)


def archive_members(archive: zipfile.ZipFile) -> list[str]:
    """Return the files in an archive, without the hidden ones that macOS adds."""
    return [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]


class Files:
    """Opens inputs. Whatever must be unpacked or decoded first is copied into `folder`.

    A file's header is usually told from the scores below it. A caller that reads text instead
    gives the names of the columns that are `wanted`, and the header is where one of those stands.
    """

    def __init__(
        self, folder: str, encoding: str, sheet: str | None, wanted: Collection[str]
    ) -> None:
        self._folder, self._encoding, self._sheet, self._wanted = folder, encoding, sheet, wanted

    def tables(
        self, data: Data, role: str, labels: Data | None = None, class_axis: int | None = None
    ) -> tuple[Table, Table]:
        """Return the tables of `data` and `labels`. Without labels, the first is returned twice.

        They are opened together because the labels' shape tells which axes of an array are rows.
        `role` names `data` in messages if it is not a file.
        """
        name, content = self.load(data, role, class_axis)
        labels_name, label_content = (name, {}) if labels is None else self.load(labels, "labels")
        axes = None
        if isinstance(content, Table):
            table = content
        else:
            label_arrays = {} if isinstance(label_content, Table) else label_content
            axes = find_axes(name, content, label_arrays, class_axis)
            table = array_table(name, content, axes)
        if labels is None:
            return table, table
        if isinstance(label_content, Table):
            return table, label_content

        # The labels have the predictions' rows if they have a value for each, or a class axis.
        if axes is None or not any(
            array.size == table.expected_rows or array.ndim > len(axes.row_shape) > 1
            for array in label_content.values()
        ):
            axes = find_axes(labels_name, label_content, {}, -1)
        return table, array_table(labels_name, label_content, axes)

    def load(
        self, data: Data, role: str, class_axis: int | None = None
    ) -> tuple[str, Table | Arrays]:
        """Return a name for messages, and the content as a table or as named arrays."""
        found: Any = data
        # A list of strings that is given as `labels` holds the labels themselves, and not paths.
        if (paths := paths_in(data)) and (role != "labels" or isinstance(data, str | os.PathLike)):
            if len(paths) > 1 or os.path.isdir(paths[0]):
                table = stack(paths, lambda path: self.tables(path, role, None, class_axis)[0])
                return table.name, table
            data = paths[0]
        if isinstance(data, str | os.PathLike):
            path, name = Path(data), "standard input" if data == "-" else os.fspath(data)
            if data == "-" or not path.is_file():
                # A pipe can be read only once, and a file is read several times.
                path = self._copy(nullcontext(sys.stdin.buffer) if data == "-" else path.open("rb"))
            with reporting_damage(name, gzip.BadGzipFile):
                found = self._open(path, name)
        else:
            name = role
            is_frame = hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema")
            if is_frame and not hasattr(data, "iloc"):
                found = arrow_table(name, pa.table(data))
        return name, found if isinstance(found, Table) else named_arrays(found, role)

    def _copy(self, opened: AbstractContextManager[IO[Any]], mode: str = "wb", **text: Any) -> Path:
        """Copy an open file into the temporary folder, and close it."""
        with (
            opened as source,
            tempfile.NamedTemporaryFile(mode, dir=self._folder, delete=False, **text) as copy,
        ):
            shutil.copyfileobj(source, copy)
        return Path(copy.name)

    def _open(self, path: Path, name: str, depth: int = 0) -> Any:
        """Return a file's table, arrays or columns. `depth` counts the packings already undone."""
        with path.open("rb") as file:
            start = file.read(10)
        suffix = Path(name).suffix.lower()
        if depth > 2:
            raise ValueError(f"{name} is packed more than twice; unpack it")
        for magic, opener in COMPRESSIONS.items():
            if start.startswith(magic):
                return self._open(self._copy(opener(path)), name, depth + 1)
        if start.startswith(ZIP):
            return self._open_archive(path, name, depth)
        if start.startswith(PARQUET) or suffix == ".parquet":
            return formats.open_parquet(path, name)
        if start.startswith((ARROW_FILE, ARROW_STREAM)):
            return formats.open_feather(path, name, is_stream=start.startswith(ARROW_STREAM))
        if start.startswith(OLD_EXCEL) or suffix in (".xlsx", ".xls", ".ods"):
            return formats.open_workbook(path, name, self._sheet, self._wanted)
        # Safetensors begins with its header's length in eight bytes, and then that header's JSON.
        if start[5:9] == b"\0\0\0{":
            return formats.open_safetensors(path, name)
        if suffix in (".pt", ".pth"):
            return formats.open_torch(path, name)
        if start[:1] == pickle.PROTO or suffix in (".pkl", ".pickle", ".joblib"):
            raise ValueError(
                f"{name} is a pickle, which can run code when read: save the arrays with numpy.save"
            )
        if start.startswith(np.lib.format.MAGIC_PREFIX) or suffix in (".npy", ".npz"):
            return formats.open_numpy(path, name)
        return self._open_text(path, name)

    def _open_archive(self, path: Path, name: str, depth: int) -> Any:
        """Open a zip archive, which may be a workbook, a .pt or .npz file, or one packed file."""
        with zipfile.ZipFile(path) as archive:
            members = archive_members(archive)
            if {"[Content_Types].xml", "content.xml"} & set(members):
                return formats.open_workbook(path, name, self._sheet, self._wanted)
            if any(member.endswith("/data.pkl") for member in members):
                return formats.open_torch(path, name)
            if all(member.endswith(".npy") for member in members):
                return formats.open_numpy(path, name)
            if len(members) > 1:
                raise ValueError(f"{name} holds {len(members)} files; unpack the one to score")
            # It may have a password or an odd compression.
            with reporting_damage(name, RuntimeError):
                copy = self._copy(archive.open(members[0]))
        return self._open(copy, name, depth + 1)

    def _open_text(self, path: Path, name: str) -> Any:
        """Open a file of text, as JSON if its start or its name says so, and otherwise as CSV."""
        from crossent.evaluate.tables import delimited, json_files

        codec = reading_codec(self._encoding)
        with decoding(name, self._encoding), path.open(encoding=codec, newline="") as file:
            lines = file.readlines(2**17)
            lines += [file.readline() for _ in range(8 - len(lines))]
            head = "".join(lines)
            if head[:200].count("\0") > 1:
                raise QuestionError(
                    f"{name} is in none of the formats that can be read",
                    choice("if it is UTF-16 text", encoding="utf-16-le"),
                )
            # JSON begins with an object, a list of objects or a list of lists.
            starts_as_json = re.match(r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\[', head)
            is_named_json = re.search(r"\.(nd)?jsonl?$", name.lower())
            if not (starts_as_json or (head and is_named_json)):
                return delimited.open_delimited(path, name, self._encoding, lines, self._wanted)
            # Arrow's reader of JSON takes only UTF-8 without a byte-order mark.
            if codec != "utf-8-sig" or has_byte_order_mark(path):
                path = self._copy(path.open(encoding=codec), "w", encoding="utf-8")
            return json_files.open_json(path, name, self._wanted)
