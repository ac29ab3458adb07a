"""What the formulas ask of a back end.

They see a kernel's inputs as a `Tile`: some rows, with all their classes. A tile cuts its classes
into `Block`s, and a block visits them as `Point`s.

The portable back end's tile is the whole array, and its operations run at once. The CPU and GPU
back ends hand the same formulas symbolic values, and compile what those record.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from crossent.formulas.operands import Array, Operand, Values

Namespace: TypeAlias = Any
"""The array API functions that go with an `Array`."""
Summary: TypeAlias = dict[Operand, Array]
"""The statistics of some classes of each row."""


class Point(Protocol):
    """One class of each row, or several side by side."""

    def __getitem__(self, operand: Operand, /) -> Array:
        """A full or per-class input here, in the tile's type."""

    def is_class(self, index: Array) -> Array:
        """Whether this is the class `index` of each row. The index may be out of range."""

    def if_in_row(self, term: Array) -> Array:
        """Make a term of a sum 0 past the end of the row.

        A back end may read masked classes there. Only a term that is not 0 for them needs this.
        """


class Block(Protocol):
    """A run of classes of a tile's rows."""

    def max(self, operand: Operand) -> Array:
        """Each row's largest value of a full input. NaN may be passed over."""

    def first(self, test: Callable[[Point], Array]) -> Array:
        """The index of each row's first class that passes `test`; unspecified where none does."""

    def sum(self, terms: Callable[[Point], Sequence[Array]]) -> Sequence[Array]:
        """Each row's sum of each term, in the tile's `wide` type. Booleans are counted."""


class Tile(Protocol):
    """Some rows. Values with one entry a row broadcast against those at a `Point`."""

    xp: Namespace
    dtype: Any
    """The type of results: float32 or float64."""
    wide: Any
    """The type of sums: float64 where that is cheap."""
    merges_with_own_exp: bool
    """Whether merging must use `offset_exp`, as `xp.exp` in the type of sums is too inexact."""

    @property
    def given(self) -> Values:
        """The scalar and per-row inputs."""

    @property
    def classes(self) -> Array:
        """The number of classes in a row."""

    def ones(self) -> Array:
        """1 for each row."""

    def fold(
        self, summarise: Callable[[Block], Summary], merge: Callable[[Summary, Summary], Summary]
    ) -> Summary:
        """Summarise each block and merge the summaries."""

    def pick(self, operand: Operand, index: Array) -> Array:
        """Each row's value of a full or per-class input; its `masked` for an index out of range."""

    def offset_exp(self, values: Array, peak: Array, scale: Array | None) -> Array:
        """`exp((values - peak) * scale + offset)`, for any offset that is the same along a row.

        `peak` is finite, and no value exceeds it. The back end chooses the offset. It lets the
        result stay clear of subnormal numbers, and spares rounding `values - peak`, which would
        cost up to 64 ulp in float32. Dividing by its value at the peak removes it.
        """

    def split_ratio(self, p: Array, q: Array, unused: Array) -> tuple[Array, Array]:
        """Return `far` and v, with `log(p / q) = far + 2 atanh(v)` and `|v| <= 1/5`.

        p and q lie between 0 and 2. `far` is exactly 0 where they are within a quarter of each
        other, so their logarithm keeps its digits. Where `unused` is true, p or q may be 0, and the
        results do not matter.
        """

    def log1p_to_one(self, values: Array) -> Array:
        """`log1p` of values from 0 to 1, where a back end may need no range reduction."""

    def count_term(self, chosen: Array, ones: Array) -> Array:
        """A term whose sum counts the classes that are `chosen`. Most back ends return `chosen`.

        A back end that a framework differentiates uses `ones` instead, which has the derivative
        that a boolean lacks. `ones` is `offset_exp`, and such a back end must take an offset of
        0, so that it is 1 at the peak.
        """


class ArithmeticOnlyTile(ABC):
    """A tile, such as XLA's, whose sums are much quicker if they neither compare nor select."""

    @abstractmethod
    def rest_terms(self, values: Array, peak: Array) -> tuple[Array, Array]:
        """The two terms of `Side.rest` by arithmetic alone, for logits without a scale.

        The first is `offset_exp`, but 0 where a value is `peak`; the second counts those values.
        """
