"""Finds what a formula needs by running it on placeholders, so that no list can go stale."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from crossent.formulas.operands import Array, Operand, Total
from crossent.formulas.scopes import BY_CLASS, Element, Row
from crossent.formulas.statistics import PickedLogit, Statistic, pair, summarise


class _Placeholder:
    """Stands for any value and any array function. Whatever is done with it gives itself."""

    dtype = np.dtype(np.float32)
    finfo = np.finfo

    def __getattr__(self, name: str) -> "_Placeholder":
        return self

    def __call__(self, *arguments: Any, **options: Any) -> "_Placeholder":
        return self


_OPERATORS = "add sub mul truediv and or radd rsub rmul rtruediv neg invert lt le gt ge eq ne"
for _name in _OPERATORS.split():
    setattr(_Placeholder, f"__{_name}__", _Placeholder.__call__)

_ANY: Any = _Placeholder()


class _Recorder:
    """Plays a tile, a block, a point and a summary at once, and notes what is read."""

    xp, dtype, wide, classes = _ANY, _Placeholder.dtype, _Placeholder.dtype, _ANY
    merges_with_own_exp = False
    ones = count_term = is_class = if_in_row = log1p_to_one = _ANY

    def __init__(self) -> None:
        self.read: set[Operand] = set()
        self.has_exponential = False

    def offset_exp(self, *arguments: Array) -> Array:
        self.has_exponential = True
        return _ANY

    def __getitem__(self, operand: Operand) -> Array:
        self.read.add(operand)
        return _ANY

    def pick(self, operand: Operand, index: Array = None) -> Array:
        return self[operand]

    max = pick

    def split_ratio(self, *arguments: Array) -> tuple[Array, Array]:
        return _ANY, _ANY

    def sum(self, terms: Callable[[Any], Any]) -> Any:
        return terms(self)

    first = sum


class _RecordingRow(Row):
    """A row that notes a statistic or a total as read, where a real one would have gathered it."""

    def __getitem__(self, operand: Operand) -> Array:
        if operand in self or isinstance(operand, Statistic | Total):
            return self.tile[operand]  # type: ignore[index]
        return super().__getitem__(operand)


def read_by(formula: Callable[[Row], Any], given: frozenset[Operand]) -> set[Operand]:
    """The given operands, the statistics and the totals that a formula uses."""
    recorder: Any = _Recorder()
    formula(_RecordingRow(recorder, given))
    return set(recorder.read)


@cache
def uses_exponentials(result: Operand, given: frozenset[Operand]) -> bool:
    """Whether a per-class result takes an exponential, once its row's statistics are known."""
    recorder: Any = _Recorder()
    Element(_RecordingRow(recorder, given), recorder)[result]
    return bool(recorder.has_exponential)


def needs(operand: Operand, given: frozenset[Operand]) -> set[Operand]:
    """The inputs, statistics and totals that it takes to compute an operand.

    For a statistic, these are what it takes to gather and merge it.
    """

    def compute(row: Row) -> None:
        recorder: Any = row.tile
        if isinstance(operand, PickedLogit):
            recorder.pick(operand.of, operand.index(row))
        elif isinstance(operand, Statistic):
            summarise(row, [operand], recorder)
            operand.merge(*pair(row, recorder, recorder))
        else:
            (Element(row, recorder) if operand.kind in BY_CLASS else row)[operand]

    return read_by(compute, given) - {operand}
