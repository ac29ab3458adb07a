"""Finds what a formula needs by running it on placeholders, so that no list can go stale."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from crossent.formulas.operands import Array, Operand, Total
from crossent.formulas.scopes import BY_CLASS, At, Row
from crossent.formulas.statistics import Picked, Statistic, pair, summarise


class _Placeholder:
    """Any value, and any function of the array API."""

    dtype = np.dtype(np.float32)
    finfo = np.finfo

    def __getattr__(self, name: str) -> "_Placeholder":
        return self

    def __call__(self, *arguments: Any, **options: Any) -> "_Placeholder":
        return self


for (
    _name
) in "add sub mul truediv and or radd rsub rmul rtruediv neg invert lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(_Placeholder, f"__{_name}__", _Placeholder.__call__)

_ANY: Any = _Placeholder()


class _Recorder:
    """A tile, a block, a point and a summary that notes what is read from it."""

    xp, dtype, wide, classes = _ANY, _Placeholder.dtype, _Placeholder.dtype, _ANY
    merges_with_own_exp = False
    ones = count_term = is_class = if_in_row = log1p_to_one = _ANY

    def __init__(self) -> None:
        self.read: set[Operand] = set()
        self.has_exponential = False

    def exp(self, *arguments: Array) -> Array:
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
def takes_exponentials(result: Operand, given: frozenset[Operand]) -> bool:
    """Whether a per-class result does, once its row's statistics are known."""
    recorder: Any = _Recorder()
    At(_RecordingRow(recorder, given), recorder)[result]
    return bool(recorder.has_exponential)


def needs(operand: Operand, given: frozenset[Operand]) -> set[Operand]:
    """What it takes to compute an operand, or to gather and merge a statistic."""

    def compute(row: Row) -> None:
        recorder: Any = row.tile
        if isinstance(operand, Picked):
            recorder.pick(operand.of, operand.index(row))
        elif isinstance(operand, Statistic):
            summarise(row, [operand], recorder)
            operand.merge(*pair(row, recorder, recorder))
        else:
            (At(row, recorder) if operand.kind in BY_CLASS else row)[operand]

    return read_by(compute, given) - {operand}
