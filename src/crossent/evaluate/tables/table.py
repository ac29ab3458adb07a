"""A table: its columns with their first rows, and its rows in blocks."""

import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from crossent.evaluate.tables import cells
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.names import normalized, quoted_list, words

Batch = dict[int, pa.Array]
"""Some rows of a file's columns, by their place."""
Scan = Callable[[Mapping[int, bool], int], Iterator[Batch]]
"""Takes the places to read, each with whether only its numbers matter, and the rows a batch."""

HEAD_ROWS = 1000
_HEAD_VALUES = 100_000
_BLOCK_VALUES = 2**19  # stays in the processor's cache between passes
_DAMAGE = (pa.ArrowException, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class Column:
    """A column, with its first rows."""

    name: str
    place: tuple[int, int]
    """The file's column, and the member of it."""
    texts: list[str]
    """The cells. A list column has none."""
    numbers: Floats | None
    """`[rows]`, or `[rows, classes]` for a list column; `None` if most cells are not numbers."""
    epsilon: float
    """The precision in which the numbers are stored."""
    classes: list[str] | None = None
    """Of a list column, where the file names them."""
    keys: tuple[int, int] | None = None
    """Where each row lists its own order of `classes`."""

    @property
    def is_list(self) -> bool:
        return self.numbers is not None and self.numbers.ndim == 2

    @property
    def width(self) -> int:
        return 1 if self.numbers is None else int(self.numbers[0].size)

    @cached_property
    def has_fractions(self) -> bool:
        return self.numbers is not None and bool((abs(np.modf(self.numbers)[0]) > 0).any())


class TableBlock(NamedTuple):
    """Consecutive rows of some columns."""

    start: int
    size: int
    numbers: dict[Column, Floats]
    cells: dict[Column, pa.Array]


class NoRows(ValueError):
    """A table without rows. Among several files it is skipped, and alone it is an error."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has no rows")


@contextmanager
def reporting_damage(name: str, *failures: type[Exception]) -> Iterator[None]:
    """Report a damaged file by the first line of the library's message."""
    try:
        yield
    except (*_DAMAGE, *failures) as error:
        cause = re.sub(r"^[\w ]*Error: ", "", str(error).partition("\n")[0])
        raise ValueError(f"{name} cannot be read: {cause}") from None


class Table:
    """Rows that are scanned anew for each question, so that they need not fit in memory."""

    def __init__(self, name: str, names: Sequence[str], scan: Scan, rows: int | None) -> None:
        self.name, self.scan, self.has_header = name, scan, any(names)
        self.expected_rows = rows
        """For a progress bar: it may be an estimate."""
        self.notes: list[str] = []
        self.with_other_header: Callable[[], Table] | None = None
        """The table with its first row read the other way, if it may be a header or data."""
        self.locate: Callable[[int], str] = partial(describe_row, name)
        """Where a row is, to start a message."""
        head, self.head_is_complete = self._read_head(len(names))
        self._head_rows = len(head[0])
        self.fields = [pa.field(outer, head[index].type) for index, outer in enumerate(names)]
        """The file's own columns, of which a struct gives several `columns`."""
        members = {
            (index, member): (inner or f"column{index + 1}", array)
            for index, outer in enumerate(names)
            for member, (inner, array) in enumerate(cells.flatten(outer, head[index]))
        }
        columns = [_describe(inner, place, array) for place, (inner, array) in members.items()]
        self.columns = _with_keys(columns, {place: array for place, (_, array) in members.items()})
        for repeated, count in Counter(column.name for column in self.columns).most_common(1):
            if count > 1:
                raise ValueError(f"{name} has {count} columns named {repeated!r}")

    def _read_head(self, width: int) -> tuple[Batch, bool]:
        batches, rows, size = [], 0, 0
        for batch in self._batches(dict.fromkeys(range(width), False), 100 if width > 99 else 20):
            batches.append(batch)
            rows += len(batch[0])
            size += sum(plain.nbytes for a in batch.values() for _, plain in cells.flatten("", a))
            if is_cut := rows >= HEAD_ROWS or size > 20 * _HEAD_VALUES:
                break
        if not rows:
            raise NoRows(self.name)
        return {i: pa.concat_arrays([batch[i] for batch in batches]) for i in batch}, not is_cut

    def _batches(self, places: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        with reporting_damage(self.name):
            yield from (batch for batch in self.scan(places, rows) if any(map(len, batch.values())))

    def read(
        self, numbers: Sequence[Column] = (), texts: Sequence[Column] = ()
    ) -> Iterator[TableBlock]:
        """Stream some columns as numbers and some as they are, reading one batch ahead."""
        places = {column.place[0]: not column.is_list for column in numbers}
        places |= {column.keys[0]: False for column in numbers if column.keys}
        places |= {column.place[0]: False for column in texts}
        width = sum(column.width for column in (*numbers, *texts))
        batches, start = self._batches(places, np.clip(_BLOCK_VALUES // width, 16, 2**16).item()), 0
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = reader.submit(next, batches, None)
                found = {
                    (index, member): array
                    for index in batch
                    for member, (_, array) in enumerate(cells.flatten("", batch[index]))
                }
                size = len(next(iter(batch.values())))
                converted = {column: _numbers(column, found) for column in numbers}
                yield TableBlock(start, size, converted, {c: found[c.place] for c in texts})
                start += size

    def records(self) -> Iterator[dict[str, object]]:
        """Each row by its columns' names, with nested cells as they are stored."""
        names = [field.name for field in self.fields]
        places = range(len(names))
        for batch in self._batches(dict.fromkeys(places, False), 256):
            for row in zip(*(batch[place].to_pylist() for place in places), strict=True):
                yield dict(zip(names, row, strict=True))

    def all_cells(self, column: Column) -> pa.ChunkedArray:
        """Every cell of a column."""
        return pa.chunked_array([block.cells[column] for block in self.read(texts=[column])])

    def count_rows(self) -> int:
        return sum(block.size for block in self.read(texts=self.columns[:1]))

    def distinct(self, column: Column, most: int) -> set[str]:
        """The different cells of a column, until there are more than `most`."""
        found = set(column.texts)
        for block in () if self.head_is_complete else self.read(texts=[column]):
            if len(found) > most:
                break
            found.update(cells.factorize(block.cells[column])[0][: most + 1])
        return found

    def all_rows_satisfy(
        self, columns: Sequence[Column], test: Callable[[Floats], ArrayLike]
    ) -> bool:
        """Whether `test` holds throughout numeric columns, given as `[rows, classes]`."""
        blocks = () if self.head_is_complete else self.read(columns)
        rest = (np.column_stack([block.numbers[c] for c in columns]) for block in blocks)
        with np.errstate(all="ignore"):
            return bool(np.all(test(first_rows(columns))) and all(np.all(test(x)) for x in rest))

    def cell(self, column: Column, row: int) -> str:
        """One cell as it is written, for a message."""
        block = next(b for b in self.read(texts=[column]) if row < b.start + b.size)
        return cells.text_of(block.cells[column][row - block.start].as_py())

    def first_row(self, column: Column, text: str) -> int:
        """The first row in which a column holds `text`, as it must somewhere."""
        blocks = ((b.start, *cells.factorize(b.cells[column])) for b in self.read(texts=[column]))
        start, texts, places = next(block for block in blocks if text in block[1])
        return start + int((places == texts.index(text)).argmax())

    def find(self, name: str) -> Column | None:
        """The column of that name, or the only one that is another spelling of it."""
        found = [column for column in self.columns if column.name == name]
        found = found or [
            column for column in self.columns if normalized(column.name) == normalized(name)
        ]
        return found[0] if len(found) == 1 else None

    def column(self, name: str) -> Column:
        """As `find`, but a missing column is an error."""
        if (column := self.find(name)) is None:
            names = quoted_list(column.name for column in self.columns)
            raise ValueError(f"{self.name} has no column {name!r}; it has {names}")
        return column

    def columns_named(self, names: Sequence[str]) -> list[Column]:
        """As `column`, where a name may also be several with commas between them."""
        parts = (
            part for name in names for part in ([name] if self.find(name) else name.split(","))
        )
        return [self.column(part) for part in parts]

    def attach(self, name: str, values: pa.Array) -> None:
        """Add a column that has a value for each row, in the rows' order."""
        if len(values) != (count := self.count_rows()):
            raise ValueError(f"{self.name} has {count:,} rows, but {name} has {len(values):,}")
        scan, place = self.scan, len(self.fields)

        def scan_both(places: Mapping[int, bool], rows: int) -> Iterator[Batch]:
            start, own = 0, {p: is_numeric for p, is_numeric in places.items() if p != place}
            for batch in scan(own or {0: False}, rows):
                end = start + len(next(iter(batch.values())))
                yield {p: values[start:end] if p == place else batch[p] for p in places}
                start = end

        self.scan = scan_both
        self.fields.append(pa.field(name, values.type))
        self.columns.append(_describe(name, (place, 0), values[: self._head_rows]))


def describe_row(name: str, row: int) -> str:
    """A file's row, counted from 1 as people do."""
    return f"{name}, row {row + 1}"


def first_rows(columns: Sequence[Column]) -> Floats:
    """The first rows of numeric columns, as `[rows, classes]`."""
    return np.column_stack([column.numbers for column in columns if column.numbers is not None])


def _describe(name: str, place: tuple[int, int], head: pa.Array) -> Column:
    width = cells.list_width(head)
    texts = [] if cells.is_list(head.type) or width else list(map(cells.text_of, head.to_pylist()))
    numbers = cells.as_matrix(head, width) if width else cells.as_numbers(head)
    # A few bad cells leave a column numeric, so that they are reported with their rows.
    filled = numbers.size if width else sum(text not in ("", "nan") for text in texts)
    is_numeric = 0 < filled <= 2 * np.count_nonzero(~np.isnan(numbers))
    kind = head.type.value_type if cells.is_list(head.type) else head.type
    if width and pa.types.is_floating(kind):  # padding may be NaN
        is_numeric = True
    precision = np.finfo(f"f{kind.byte_width if pa.types.is_floating(kind) else 8}")
    values = numbers.astype(np.float64) if is_numeric else None
    if values is not None and width and cells.holds_objects(head):
        classes = sorted(set(cells.factorize_keys(head)[0]))
        ordered = cells.sort_by_keys(values, head, classes)
        return Column(name, place, texts, ordered, float(precision.eps), classes, place)
    return Column(name, place, texts, values, float(precision.eps))


def _with_keys(columns: list[Column], head: dict[tuple[int, int], pa.Array]) -> list[Column]:
    """Join each list of scores to the list that names its classes row by row, if there is one."""
    lists = [column for column in columns if cells.is_list(head[column.place].type)]
    lists = [c for c in lists if not pa.types.is_nested(head[c.place].type.value_type)]
    for keys in (column for column in lists if not column.has_fractions):
        names = head[keys.place]
        classes = sorted(set(cells.factorize(names.flatten())[0])) if keys.width < 10**4 else []
        is_named = keys.numbers is None or bool({"classes", "indices"} & set(words(keys.name)))
        for scores in (c for c in lists if c.is_list and c is not keys and c in columns):
            is_sibling = scores.place[0] == keys.place[0] and scores.has_fractions
            is_complete = len(classes) == scores.width == cells.list_width(names)
            if scores.numbers is not None and (is_sibling or (is_named and is_complete)):
                numbers = cells.sort_by_keys(scores.numbers, names, classes)
                joined = replace(scores, numbers=numbers, classes=classes, keys=keys.place)
                columns = [joined if c is scores else c for c in columns if c is not keys]
    return columns


def _numbers(column: Column, found: dict[tuple[int, int], pa.Array]) -> Floats:
    if not column.is_list:
        return cells.as_numbers(found[column.place])
    matrix = cells.as_matrix(found[column.place], column.width)
    if column.keys and column.classes:
        return cells.sort_by_keys(matrix, found[column.keys], column.classes)
    return matrix
