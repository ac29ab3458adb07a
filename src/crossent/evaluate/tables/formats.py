"""Reads the binary formats. Each imports its library only when a file needs it."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.arrays import arrow_table
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.grid import grid_table
from crossent.evaluate.tables.names import quoted_list
from crossent.evaluate.tables.table import Batch, Table, reporting_damage
from crossent.extras import needs_extra


def open_parquet(path: Path, name: str) -> Table:
    """Return a table that streams a Parquet file."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    index = _range_index(schema)

    def scan(positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        names, start = [schema.names[p] for p in positions if p < len(schema)], 0
        with (
            reporting_damage(name, OSError),
            parquet.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(rows, columns=names or schema.names[:1]):
                ids = [ids[start : start + len(batch)] for ids in index.values()]
                start += len(batch)
                yield {
                    position: batch[schema.names[position]]
                    if position < len(schema)
                    else pa.array(*ids)
                    for position in positions
                }

    if len(set(schema.names)) < len(schema):
        raise ValueError(
            f"{name} has several columns of the same name: {quoted_list(schema.names)}"
        )
    return Table(name, [*schema.names, *index], scan, count)


def open_feather(path: Path, name: str, is_stream: bool) -> Table:
    """Return the table in an Arrow file, or in an Arrow stream that was saved as one."""
    with pa.memory_map(str(path)) as file:
        data = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all()
    for key, ids in _range_index(data.schema).items():
        data = data.append_column(key, pa.array(ids))
    return arrow_table(name, data)


def _range_index(schema: pa.Schema) -> dict[str, range]:
    """Return an index of evenly spaced ids, which pandas keeps in the metadata and not as a column.

    The default index, which has no name and starts at 0, is left out.
    """
    return {
        str(index["name"] or "index"): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and (index["name"] or index["start"])
        if (index["name"] or "index") not in schema.names
    }


def open_workbook(path: Path, name: str, sheet: str | None) -> Table:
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
    # A sheet with a single column or row is more likely notes than data.
    tables = [title for title, rows in sheets.items() if len(rows) > 1 and len(rows[0]) > 1]
    tables = tables or [title for title, rows in sheets.items() if rows] or list(sheets)[:1]
    if len(tables) > 1:
        raise QuestionError(
            f"{name} has several sheets", *(choice(sheet=title) for title in tables)
        )
    rows = [list(map(_cell_text, row)) for row in sheets[tables[0]] if any(map(text_of, row))]
    return grid_table(name, lambda: iter(rows), len(rows))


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
