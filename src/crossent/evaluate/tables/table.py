"""The `Table`, which keeps its first rows in memory and streams the rest.

The first rows are called the head. They are what decisions about a table are mostly based on.
"""

import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from crossent.evaluate.tables import cells
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.column import Column, first_rows, make_column, with_class_names
from crossent.evaluate.tables.names import normalized, quoted_list

Batch = dict[int, pa.Array]
"""Some rows of a file's columns, keyed by each column's position in the file."""
Scan = Callable[[Mapping[int, bool], int], Iterator[Batch]]
"""A format's reader, which starts from the first row at each call.

It takes the positions of the wanted columns, and the most rows in a batch. Each position maps to
whether only its numbers are needed, which lets a reader of text parse them at once.
"""

HEAD_ROWS = 1000
_HEAD_BYTES = 2_000_000
# A block of this many values stays in the processor's cache between passes over it.
_BLOCK_VALUES = 2**19
_DAMAGE = (pa.ArrowException, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


class TableBlock(NamedTuple):
    """Consecutive rows of some columns: some converted to `numbers`, and some as stored `cells`."""

    start: int
    size: int
    numbers: dict[Column, Floats]
    cells: dict[Column, pa.Array]


class NoRows(ValueError):
    """A table without rows. Among several files it is skipped, and alone it is an error.

    Attributes:
        header: The names of its columns, if it has any.
        as_data: If a text's only row was taken for that header, a function that reads it as data.
    """

    def __init__(self, name: str, problem: str = "has no rows") -> None:
        super().__init__(f"{name} {problem}")
        self.header: list[str] = []
        self.as_data: Callable[[], Table] | None = None


@contextmanager
def reporting_damage(name: str, *failures: type[Exception]) -> Iterator[None]:
    """Turn a library's error about a damaged file into a `ValueError` of one line that names it."""
    try:
        yield
    except (*_DAMAGE, *failures) as error:
        cause = re.sub(r"^[\w ]*Error: ", "", str(error).partition("\n")[0])
        raise ValueError(f"{name} cannot be read: {cause}") from None


class Table:
    """Named columns whose rows are read anew for each pass, so that they need not fit in memory.

    Attributes:
        name: The file's name, or the argument's, for messages.
        scan: The format's reader.
        has_header: Whether the file names its columns. If not, they are `column1`, `column2`, ...
        columns: The columns, with each member of a struct as one of its own.
        fields: The columns as the file stores them.
        head_is_complete: Whether the first rows, which each `Column` holds, are all the rows.
        expected_rows: The number of rows, or an estimate of it.
        is_text: Whether it is CSV or a sheet, where people leave blanks around a cell.
        has_known_order: False for several files, unless their names or the user give their order.
        notes: Remarks for the user on how the file was read.
        with_other_header: If the first row could be a header or data, a function that returns the
            table with that row read the other way.
        locate: A function that returns the file and row of a row's index, to start a message.
    """

    def __init__(self, name: str, names: Sequence[str], scan: Scan, rows: int | None) -> None:
        self.name, self.scan, self.has_header = name, scan, any(names)
        self.expected_rows = rows
        self.is_text, self.has_known_order = False, True
        self.notes: list[str] = []
        self.with_other_header: Callable[[], Table] | None = None
        self.locate: Callable[[int], str] = partial(describe_row, name)
        head, self.head_is_complete = self._read_head(len(names))
        self._head_rows = len(head[0])
        self.fields = [pa.field(outer, head[index].type) for index, outer in enumerate(names)]
        members = {
            (index, member): (inner or f"column{index + 1}", array)
            for index, outer in enumerate(names)
            for member, (inner, array) in enumerate(cells.flatten(outer, head[index]))
        }
        columns = [
            make_column(inner, position, array) for position, (inner, array) in members.items()
        ]
        self.columns = with_class_names(
            columns, {position: array for position, (_, array) in members.items()}
        )
        for column_name, count in Counter(column.name for column in self.columns).items():
            if count > 1:
                raise ValueError(f"{name} has {count} columns named {column_name!r}")

    @cached_property
    def has_decimal_commas(self) -> bool:
        """Whether some column of numbers has a comma, as in 0,25, that cannot mark thousands."""
        texts = (text for c in self.columns if c.has_fractions for text in c.texts[:20])
        with_thousands = cells.WITH_THOUSANDS.format(mark=",")
        return any("," in text and not re.fullmatch(with_thousands, text) for text in texts)

    def _read_head(self, width: int) -> tuple[Batch, bool]:
        """Return the first rows of all `width` columns, and whether they are the whole table."""
        batches, rows, size = [], 0, 0
        # Batches are small, since a cell may be a long list. With many columns they are larger.
        batch_rows = 100 if width >= 100 else 20
        for batch in self._batches(dict.fromkeys(range(width), False), batch_rows):
            batches.append(batch)
            rows += len(batch[0])
            size += sum(plain.nbytes for a in batch.values() for _, plain in cells.flatten("", a))
            if is_cut := rows >= HEAD_ROWS or size > _HEAD_BYTES:
                break
        if not rows:
            raise NoRows(self.name)
        return {i: pa.concat_arrays([batch[i] for batch in batches]) for i in batch}, not is_cut

    def _batches(self, positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        with reporting_damage(self.name):
            yield from (
                batch for batch in self.scan(positions, rows) if any(map(len, batch.values()))
            )

    def read(
        self, numbers: Sequence[Column] = (), texts: Sequence[Column] = ()
    ) -> Iterator[TableBlock]:
        """Stream blocks with some columns as `numbers`, and those of `texts` as they are stored.

        A thread reads one batch ahead.
        """
        positions = {column.position[0]: not column.is_list for column in numbers}
        positions |= {c.class_names_at[0]: False for c in numbers if c.class_names_at}
        positions |= {column.position[0]: False for column in texts}
        width = sum(column.width for column in (*numbers, *texts))
        block_rows = min(max(_BLOCK_VALUES // width, 16), 2**16)
        batches, start = self._batches(positions, block_rows), 0
        with ThreadPoolExecutor(1) as reader:
            next_batch = reader.submit(next, batches, None)
            while (batch := next_batch.result()) is not None:
                next_batch = reader.submit(next, batches, None)
                found = {
                    (index, member): array
                    for index in batch
                    for member, (_, array) in enumerate(cells.flatten("", batch[index]))
                }
                size = len(next(iter(batch.values())))
                converted = {column: _numbers(column, found) for column in numbers}
                yield TableBlock(start, size, converted, {c: found[c.position] for c in texts})
                start += size

    def records(self) -> Iterator[dict[str, object]]:
        """Yield each row as a dict, with nested cells as they are stored."""
        names = [field.name for field in self.fields]
        positions = range(len(names))
        for batch in self._batches(dict.fromkeys(positions, False), 256):
            for row in zip(*(batch[position].to_pylist() for position in positions), strict=True):
                yield dict(zip(names, row, strict=True))

    def all_cells(self, column: Column) -> pa.ChunkedArray:
        """Return every cell of a column."""
        return pa.chunked_array([block.cells[column] for block in self.read(texts=[column])])

    def count_rows(self) -> int:
        return sum(block.size for block in self.read(texts=self.columns[:1]))

    def distinct(self, column: Column, most: int) -> set[str]:
        """Return the different cells of a column, stopping once there are more than `most`."""
        found = set(column.texts)
        for block in () if self.head_is_complete else self.read(texts=[column]):
            if len(found) > most:
                break
            found.update(cells.factorize(block.cells[column])[0][: most + 1])
        return found

    def all_rows_satisfy(
        self, columns: Sequence[Column], test: Callable[[Floats], ArrayLike]
    ) -> bool:
        """Whether `test` is true throughout numeric columns, which it gets as `[rows, classes]`."""
        blocks = () if self.head_is_complete else self.read(columns)
        rest = (np.column_stack([block.numbers[c] for c in columns]) for block in blocks)
        with np.errstate(all="ignore"):
            return bool(np.all(test(first_rows(columns))) and all(np.all(test(x)) for x in rest))

    def cell(self, column: Column, row: int) -> str:
        """Return one cell as it is written, for a message."""
        block = next(b for b in self.read(texts=[column]) if row < b.start + b.size)
        return cells.text_of(block.cells[column][row - block.start].as_py())

    def first_row(self, column: Column, text: str) -> int:
        """Return the index of the first row in which a column holds `text`. There must be one."""
        blocks = ((b.start, *cells.factorize(b.cells[column])) for b in self.read(texts=[column]))
        start, texts, positions = next(block for block in blocks if text in block[1])
        return start + int((positions == texts.index(text)).argmax())

    def find(self, name: str) -> Column | None:
        """Return the column of that name, or else the only one that is another spelling of it."""
        found = [column for column in self.columns if column.name == name]
        found = found or [
            column for column in self.columns if normalized(column.name) == normalized(name)
        ]
        return found[0] if len(found) == 1 else None

    def column(self, name: str) -> Column:
        """Return the column that `find` does, and raise a `ValueError` if there is none."""
        if (column := self.find(name)) is None:
            names = quoted_list(column.name for column in self.columns)
            raise ValueError(f"{self.name} has no column {name!r}; it has {names}")
        return column

    def columns_named(self, names: Sequence[str]) -> list[Column]:
        """Return the columns of these names. A name may also be several, joined by commas."""
        parts = (
            part for name in names for part in ([name] if self.find(name) else name.split(","))
        )
        return [self.column(part) for part in parts]

    def attach(self, name: str, values: pa.Array) -> None:
        """Add a column that has a value for each row, in the rows' order."""
        if len(values) != (count := self.count_rows()):
            raise ValueError(f"{self.name} has {count:,} rows, but {name} has {len(values):,}")
        scan, position = self.scan, len(self.fields)

        def scan_both(positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
            start, own = 0, {p: is_numeric for p, is_numeric in positions.items() if p != position}
            for batch in scan(own or {0: False}, rows):
                end = start + len(next(iter(batch.values())))
                yield {p: values[start:end] if p == position else batch[p] for p in positions}
                start = end

        self.scan = scan_both
        self.fields.append(pa.field(name, values.type))
        self.columns.append(make_column(name, (position, 0), values[: self._head_rows]))


def describe_row(name: str, row: int) -> str:
    """Return a file's name and a row's number, counted from 1 as people do."""
    return f"{name}, row {row + 1}"


def _numbers(column: Column, found: dict[tuple[int, int], pa.Array]) -> Floats:
    """Return a column's numbers from a batch's arrays, with a list's items in class order."""
    if not column.is_list:
        return cells.as_numbers(found[column.position])
    matrix = cells.as_matrix(found[column.position], column.width)
    if column.class_names_at and column.classes:
        return cells.sort_by_keys(matrix, found[column.class_names_at], column.classes)
    return matrix
