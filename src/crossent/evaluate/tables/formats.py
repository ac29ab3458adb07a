"""Reads the binary formats. Each imports its library only when a file needs it."""

import pickle
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.arrays import arrow_table
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.grid import MOST_TITLE_ROWS, grid_table
from crossent.evaluate.tables.names import has_any, quoted_list
from crossent.evaluate.tables.table import Batch, Table, reporting_damage
from crossent.extras import needs_extra


def open_parquet(path: Path, name: str) -> Table:
    """Return a table that streams a Parquet file."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    index = _range_index(schema, count)

    def scan(positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        names, start = [schema.names[p] for p in positions if p < len(schema)], 0
        with (
            reporting_damage(name, OSError),
            parquet.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(rows, columns=names or schema.names[:1]):
                found = {p: batch[schema.names[p]] for p in positions if p < len(schema)}
                if index and len(schema) in positions:
                    found[len(schema)] = pa.array(index.ids[start : start + len(batch)])
                start += len(batch)
                yield found

    if len(set(schema.names)) < len(schema):
        raise ValueError(
            f"{name} has several columns of the same name: {quoted_list(schema.names)}"
        )
    return Table(name, schema.names + ([index.name] if index else []), scan, count)


def open_feather(path: Path, name: str, is_stream: bool) -> Table:
    """Return the table in an Arrow file, or in an Arrow stream that was saved as one."""
    with pa.memory_map(str(path)) as file:
        data = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all()
    if index := _range_index(data.schema, len(data)):
        data = data.append_column(index.name, pa.array(index.ids))
    return arrow_table(name, data)


class _RangeIndex(NamedTuple):
    """An index of evenly spaced ids, which pandas keeps in the metadata and not as a column."""

    name: str
    ids: range


def _range_index(schema: pa.Schema, rows: int) -> _RangeIndex | None:
    """Return a file's index of that kind, unless it is the default one, which only counts rows."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):  # Any other is the name of a column.
            name = str(index["name"] or "index")
            ids = range(index["start"], index["stop"], index["step"])
            is_default = not index["name"] and ids == range(rows)
            # A partition or a slice keeps the metadata of the whole frame, and not its own ids.
            if len(ids) == rows and not is_default and name not in schema.names:
                return _RangeIndex(name, ids)
    return None


def open_workbook(path: Path, name: str, sheet: str | None, wanted: Collection[str]) -> Table:
    """Return the table on the named `sheet`, or else on the only sheet that holds one."""
    from python_calamine import CalamineError, CalamineWorkbook

    with reporting_damage(name, CalamineError), path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
        # The option applies to every file, so a workbook with one sheet may name it otherwise.
        if sheet is not None and sheet not in book.sheet_names and len(book.sheet_names) > 1:
            raise ValueError(
                f"{name} has no sheet {sheet!r}; it has {quoted_list(book.sheet_names)}"
            )
        titles = [sheet] if sheet in book.sheet_names else book.sheet_names
        sheets = {
            title: book.get_sheet_by_name(title, load_merged_cells=False).to_python()
            for title in map(str, titles)
        }
    tables = [title for title, rows in sheets.items() if _has_wanted_header(rows, wanted)]
    # A sheet with a single column or row is more likely notes than data.
    tables = tables or [t for t, rows in sheets.items() if len(rows) > 1 and len(rows[0]) > 1]
    tables = tables or [title for title, rows in sheets.items() if rows] or list(sheets)[:1]
    if len(tables) > 1:
        raise QuestionError(
            f"{name} has several sheets", *(choice(sheet=title) for title in tables)
        )
    rows = [list(map(_cell_text, row)) for row in sheets[tables[0]] if any(map(text_of, row))]
    return grid_table(name, lambda: iter(rows), len(rows), wanted)


def _has_wanted_header(rows: list[list[Any]], wanted: Collection[str]) -> bool:
    # A single column with the name further down is more likely a list of the columns.
    may_have_titles = bool(rows) and len(rows[0]) > 1
    head = rows[: MOST_TITLE_ROWS if may_have_titles else 1]
    return any(has_any(map(text_of, row), wanted) for row in head)


def _cell_text(cell: object) -> str:
    """Return a cell as text. Blanks are kept, because a completion begins with its space."""
    if isinstance(cell, str):
        return cell
    return text_of(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def open_numpy(path: Path, name: str) -> Any:
    """Map a .npy file into memory, or read the arrays of a .npz file. Never unpickles."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except ValueError as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise ValueError(
                f"{name} is not a file of plain NumPy arrays. Pickles and arrays of objects can "
                "run code when read, and are refused: save numbers, or text with .astype(str)"
            ) from None
        raise ValueError(f"{name} cannot be read: {error}") from None


def open_safetensors(path: Path, name: str) -> Any:
    """Return the named arrays in a safetensors file."""
    import ml_dtypes  # noqa: F401 (gives NumPy bfloat16)
    from safetensors import SafetensorError, numpy

    with reporting_damage(name, SafetensorError):
        return numpy.load_file(path)


def open_torch(path: Path, name: str) -> Any:
    """Return the tensor or dict of tensors in a PyTorch file, without running any code in it."""
    with needs_extra("torch"):
        import torch

    try:
        with reporting_damage(name, RuntimeError, IndexError, KeyError), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{name} holds more than tensors, and such a pickle can run code when read: "
            "save a tensor, or a dict of tensors"
        ) from None
