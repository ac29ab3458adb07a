"""What the formulas ask of a back end.

A kernel is a `Task` run on named inputs. The formulas see the inputs as a `Tile`: some rows, with
all their classes. The portable back end's tile is the whole array and its operations run at once.
The CPU and GPU back ends hand the same formulas symbolic values, and compile what they record.

Inputs, by name; a name that is absent switches its feature off:

- `FULL_INPUTS` have the class axis last, and `class_weights` has that axis alone.
- Any other has one value a row, or is one Python float for all rows:
  `labels`; `counted` (a row where it is false gives zeros); `scale`, `squeeze`, `q_scale` and
  `q_squeeze` (see `core.transform`); `d_<measure>`, the upstream gradient of a measure; `unit`,
  a factor on `log_softmax`; and statistics that an earlier run gathered, under their own names.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

Array: TypeAlias = Any
"""An array of any framework, or a symbolic value inside a kernel."""
Namespace: TypeAlias = Any
"""The array API functions that go with an `Array`."""
Named: TypeAlias = dict[str, Array]

FULL_INPUTS = ("logits", "q_logits", "targets", "p", "q")
LEADING_INPUTS = ("logits", "q_logits", "p", "q")
"""The inputs whose types decide the type of the results."""
FILL_TYPES = {
    "copy": "logits",
    "softmax": "logits",
    "log_softmax": "logits",
    "logits_gradient": "logits",
    "q_logits_gradient": "q_logits",
    "targets_gradient": "targets",
}
"""Each full-size result, and the input whose type it has."""


class Task(NamedTuple):
    """The results of a kernel."""

    measures: tuple[str, ...] = ()
    """One value a row: measures, or the statistics behind them."""
    fill: str | None = None
    """One value a class: a key of `FILL_TYPES`."""
    part: bool = False
    """Whether the rows have further classes elsewhere. If not, a label out of range gives NaN."""


class Point(Protocol):
    """One class of each row, or several side by side."""

    def __getitem__(self, name: str, /) -> Array:
        """A full input or `class_weights` here, in the tile's type, or the class's `index`."""


class Block(Protocol):
    """A run of classes of a tile's rows."""

    def max(self, name: str) -> Array:
        """Each row's largest value of a full input. NaN may be passed over."""

    def first(self, test: Callable[[Point], Array]) -> Array:
        """The index of each row's first class that passes `test`; unspecified where none does."""

    def sum(self, terms: Callable[[Point], Named]) -> Named:
        """Each row's sum of each term, in the tile's `wide` type. Booleans are counted."""


class Tile(Protocol):
    """Some rows. Values with one entry a row broadcast against those at a `Point`."""

    xp: Namespace
    dtype: Any
    """The type of results: float32 or float64."""
    wide: Any
    """The type of sums: float64 where that is cheap."""
    names: list[str]
    """All the inputs."""
    given: Named
    """The inputs with one value a row, or one in all. A label out of range is -1 here."""

    def fold(
        self, summarise: Callable[[Block], Named], merge: Callable[[Named, Named], Named]
    ) -> Named:
        """Summarise each block and merge the summaries, earlier classes first."""

    def pick(self, name: str, index: Array) -> Array:
        """Each row's value of a full input at `index`, or -inf where that is -1."""

    def exp(self, values: Array, top: Array, scale: Array | None) -> Array:
        """`exp((values - top) * scale)` times any positive factor that is the same along a row.

        `top` is finite, and no value exceeds it. The factor lets a back end stay clear of
        subnormal numbers, and of rounding the difference, which costs up to 64 ulp in float32.
        """

    def tally(self, chosen: Array, ones: Array) -> Array:
        """A term whose sum counts `chosen`.

        `ones` is `exp`, so with a factor of 1 it is 1 where `chosen` holds. But it has a slope,
        which a back end that is differentiated must keep. Others return `chosen`.
        """
