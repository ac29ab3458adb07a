"""Keeps each row's loss for the option `losses`: in an array, or in a CSV or Parquet file."""

import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv, parquet

from crossent.evaluate.predictions.decide.layout import Layout
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.scoring.metrics import row_classes
from crossent.evaluate.predictions.scoring.rows import RowBlock
from crossent.evaluate.tables.cells import Floats, as_texts


class LossArray:
    """Holds a loss for each row of a table, 8 bytes a row. A row that is ignored has NaN."""

    def __init__(self) -> None:
        self._parts: list[Floats] = []
        self._end = 0

    def add(self, rows: RowBlock, losses: Floats) -> None:
        self._parts.append(np.full(rows.indices[-1] + 1 - self._end, np.nan))
        self._parts[-1][rows.indices - self._end] = losses
        self._end += len(self._parts[-1])

    def whole(self, result: Score) -> NDArray[np.float64]:
        """Return the losses in nats. `result` tells how many ignored rows end the table."""
        rest = np.full(result.rows + result.ignored_rows - self._end, np.nan)
        return np.concatenate([*self._parts, rest])


class LossFile:
    """Writes the losses to a draft, which replaces `path` only once every row has been scored."""

    def __init__(self, path: Path, inputs: Iterable[str], base: float) -> None:
        self._path, self._nats_per_unit = path, math.log(base)
        self._is_csv = path.suffix.lower() == ".csv"
        if not self._is_csv and path.suffix.lower() != ".parquet":
            raise ValueError(f"{path}: the name of the losses' file must end in .csv or .parquet")
        if not path.parent.is_dir():
            raise ValueError(f"{path}: there is no folder {path.parent}")
        for name in filter(os.path.exists, inputs):
            if path.exists() and path.samefile(name):
                raise ValueError(f"{path} is an input, which the losses would overwrite")
            if Path(name).resolve() in path.resolve().parents:
                raise ValueError(f"{path} would be read with the other files in {name}")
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
        rows: RowBlock,
        losses: Floats,
        against: list[Floats],
        layout: Layout,
        groups: list[str],
    ) -> None:
        """Write a block's rows, with their `losses` and each model's in `against`, in nats."""
        labels, predicted = row_classes(rows, layout, slice(None))
        columns = {
            "row": rows.indices + 1,
            "id": rows.ids,
            "group": None if rows.groups is None else [groups[i] for i in rows.groups.tolist()],
            "label": labels,
            "predicted": predicted,
            "probability": np.exp(-losses),
            "loss": losses / self._nats_per_unit,
        }
        for number, theirs in enumerate(against, 1):
            name = "against_loss" if number == 1 else f"against_loss_{number}"
            columns[name] = theirs / self._nats_per_unit
        table = pa.table({name: cells for name, cells in columns.items() if cells is not None})
        if self._is_csv:
            table = pa.table(list(map(_escape_formulas, table.columns)), table.column_names)
        writer = csv.CSVWriter if self._is_csv else parquet.ParquetWriter
        self._writer = self._writer or writer(self._file, table.schema)
        self._writer.write_table(table)


def _escape_formulas(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    cells = as_texts(cells)
    is_number = pc.match_substring_regex(cells, r"^[-+]?\d+(\.\d+)?$")
    return pc.if_else(is_number, cells, pc.replace_substring_regex(cells, r"^(\s*[-+=@])", r"'\1"))
