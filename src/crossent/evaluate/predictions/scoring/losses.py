"""Each row's loss, written as CSV or Parquet while the rows are scored."""

import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from crossent.evaluate.predictions.scoring.rows import Rows
from crossent.evaluate.predictions.scoring.tally import label_names
from crossent.evaluate.tables.cells import Floats


class LossFile:
    """Takes the place of `path` only once every row has been scored."""

    def __init__(self, path: Path, inputs: Iterable[object], base: float) -> None:
        self._path, self._nats, self._is_csv = path, math.log(base), path.suffix.lower() == ".csv"
        if not self._is_csv and path.suffix.lower() != ".parquet":
            raise ValueError(f"{path}: the name of the losses' file must end in .csv or .parquet")
        if not path.parent.is_dir():
            raise ValueError(f"{path}: there is no folder {path.parent}")
        files = [name for name in inputs if isinstance(name, str | os.PathLike)]
        if path.exists() and any(os.path.exists(name) and path.samefile(name) for name in files):
            raise ValueError(f"{path} is an input, which the losses would overwrite")
        self._folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=".crossent-")
        self._draft = Path(self._folder.name, path.name)
        # Given a path, Arrow's CSV writer never closes it, and Windows renames no open file.
        self._file = self._draft.open("wb")
        self._writer: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._folder:
            with self._file:
                if self._writer is not None:
                    self._writer.close()
            if failure is None:
                self._draft.replace(self._path)

    def add(
        self,
        rows: Rows,
        losses: Floats,
        against: Floats | None,
        classes: list[str],
        groups: list[str],
    ) -> None:
        columns = {
            "row": rows.places + 1,
            "id": rows.ids,
            "group": None if rows.groups is None else [groups[i] for i in rows.groups.tolist()],
            "label": label_names(rows.targets, classes),
            "predicted": label_names(rows.scores.predicted, classes),
            "probability": np.exp(-losses),
            "loss": losses / self._nats,
            "against_loss": None if against is None else against / self._nats,
        }
        table = pa.table({name: cells for name, cells in columns.items() if cells is not None})
        if self._is_csv:
            table = pa.table(list(map(_defused, table.columns)), table.column_names)
        writer = csv.CSVWriter if self._is_csv else parquet.ParquetWriter
        self._writer = self._writer or writer(self._file, table.schema)
        self._writer.write_table(table)


def _defused(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    cells = cells.cast(pa.string())
    is_number = pc.match_substring_regex(cells, r"^[-+]?\d+(\.\d+)?$")
    return pc.if_else(is_number, cells, pc.replace_substring_regex(cells, r"^(\s*[-+=@])", r"'\1"))
