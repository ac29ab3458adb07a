"""What every source of rows offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.names import fold, listing

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]

# A data frame writes the id 7 as 7.0 once its column has held a missing value.
ZERO_DECIMALS = r"\.0$"
NOT_ONE_HOT = "(not one-hot)"


def head_rows(width: int) -> int:
    """How many of the first rows are looked at to learn what the columns hold."""
    return min(max(100_000 // width, 4), 1000)


def block_rows(width: int) -> int:
    """How many rows make a block that stays in the processor's cache between passes."""
    return max(2**18 // width, 16)


@dataclass(frozen=True, eq=False)
class Column:
    """A column, with its first rows."""

    name: str
    texts: list[str]
    """The cells without surrounding blanks. A list column has none."""
    numbers: Floats | None
    """`[rows]`, or `[rows, classes]` for a list column; `None` if most cells are not numbers."""
    epsilon: float = float(np.finfo(np.float64).eps)
    """The precision in which the numbers are stored."""

    @property
    def is_list(self) -> bool:
        return self.numbers is not None and self.numbers.ndim == 2

    @property
    def width(self) -> int:
        """How many values a cell holds."""
        return 1 if self.numbers is None else int(self.numbers[0].size)

    @cached_property
    def has_fractions(self) -> bool:
        return self.numbers is not None and bool((np.modf(self.numbers)[0] ** 2 > 0).any())


class Cells(Protocol):
    """Text cells, decoded only when asked for."""

    def __getitem__(self, row: int, /) -> object: ...


class Texts(NamedTuple):
    """A block of a text column. Equal cells have equal keys, throughout one source."""

    keys: NDArray[np.uint64]
    cells: Cells

    def text(self, row: int) -> str:
        return str(self.cells[row]).strip()


class Block(NamedTuple):
    """Consecutive rows of some columns. A cell that is not a number is NaN."""

    start: int
    size: int
    numbers: dict[Column, Floats]
    texts: dict[Column, Texts]


class Source(ABC):
    """A table, or arrays that share their first axis."""

    name: str
    columns: list[Column]
    expected_rows: int | None
    """For a progress bar: it may be an estimate."""
    head_is_all: bool
    """Whether the first rows, which the columns hold, are all the rows."""
    has_header = True
    notes: Sequence[str] = ()

    @abstractmethod
    def read(self, numbers: Sequence[Column] = (), texts: Sequence[Column] = ()) -> Iterator[Block]:
        """Stream some columns as numbers and some as text."""

    @abstractmethod
    def distinct(self, column: Column, most: int) -> set[str]:
        """The different cells of a whole column, up to `most` of them."""

    @abstractmethod
    def fingerprints(self, column: Column) -> NDArray[np.uint64]:
        """The first 8 bytes of each cell's MD5, by which ids compare across formats.

        Blanks around the cell and `ZERO_DECIMALS` are dropped first.
        """

    @abstractmethod
    def cell(self, column: Column, row: int) -> str:
        """One cell as it is written, for a message."""

    def merge_one_hot(self, columns: list[Column]) -> Column:
        """A new column that names the one of `columns` that is 1, or holds `NOT_ONE_HOT`."""
        raise ValueError(f"{self.name}: save one-hot labels as one array, not one a class")

    def find(self, name: str) -> Column | None:
        """The column of that name, or the only one that differs from it in letter case."""
        found = [column for column in self.columns if column.name == name]
        found = found or [column for column in self.columns if fold(column.name) == fold(name)]
        return found[0] if len(found) == 1 else None

    def column(self, name: str) -> Column:
        """As `find`, but a missing column is an error."""
        if (column := self.find(name)) is None:
            names = listing(column.name for column in self.columns)
            raise ValueError(f"{self.name} has no column {name!r}; it has {names}")
        return column

    def at(self, row: int) -> str:
        """Where a row is, to start a message. People count from 1."""
        return f"{self.name}, row {row + 1}"
