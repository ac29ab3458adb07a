"""Reads the rows' weights, and refuses those in which a mark may separate thousands."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossent.evaluate.tables.cells import WITH_THOUSANDS, Floats, as_numbers, is_text
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.table import Table, TableBlock


class WeightReader:
    """Reads a column of weights. `check_marks` must follow its last block.

    A comma or a point is read as a decimal mark, which would be wrong for a weight of 1,250. It
    takes the whole column to tell, as only the large weights have such a mark.
    """

    def __init__(
        self, column: Column, tables: list[Table], locate: Callable[[Column, int], str]
    ) -> None:
        self._column, self._locate = column, locate
        self._has_decimal_commas = any(table.has_decimal_commas for table in tables)
        self._decimal_marks: set[str] = set()
        """The marks that some weight shows to be decimal, as 0,5 does."""
        self._examples: dict[str, str] = {}
        """For each mark, the first weight that has it."""

    def __call__(self, block: TableBlock) -> Floats:
        cells = block.cells[self._column]
        weights = as_numbers(cells).astype(np.float64)
        if not (valid := (weights >= 0) & (weights < np.inf)).all():
            row = int(valid.argmin())
            where = self._locate(self._column, block.start + row)
            raise ValueError(
                f"{where}: the weight must be a number from 0 up, "
                f"without thousands marks, and is {cells[row].as_py() or ''!r}"
            )
        if is_text(cells.type):
            self._note_marks(cells)
        return weights

    def _note_marks(self, cells: pa.Array) -> None:
        for mark in {",", "."} - self._decimal_marks:
            if len(marked := cells.filter(pc.match_substring(cells, mark))):
                self._examples.setdefault(mark, marked[0].as_py())
                as_thousands = WITH_THOUSANDS.format(mark=mark)
                if not pc.all(pc.match_substring_regex(marked, as_thousands)).as_py():
                    self._decimal_marks.add(mark)

    def check_marks(self) -> None:
        """Raise a `ValueError` if a mark stood before three digits wherever it occurred."""
        doubtful = {",": "comma"}
        if self._has_decimal_commas or "," in self._decimal_marks:
            doubtful["."] = "point"
        for mark, name in doubtful.items():
            if mark in self._examples and mark not in self._decimal_marks:
                example = self._examples[mark]
                raise ValueError(
                    f"the {name} in the weight {example!r} may mark thousands or decimals"
                )
