"""Compares the first model with another, row by row.

A hard row is hard for both models, so the differences vary far less than the losses do. That gives
a narrower interval than the two means would.
"""

import math

import numpy as np

from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.report import GroupDifference, Score, ScoreComparison
from crossent.evaluate.predictions.scoring.loss_sums import LossSums
from crossent.evaluate.predictions.scoring.metrics import sorted_groups
from crossent.evaluate.predictions.scoring.rows import RowBlock
from crossent.evaluate.tables.cells import Floats, Integers


def rows_in(source: Reading, other: Reading) -> Integers | None:
    """For each row of the `other` model, its row in the table of `source`; `None` if the same."""
    orders = source.pairing.order, other.pairing.order
    if orders[0] is orders[1]:
        return None
    # Both tables are paired with the labels, which gives the way from one to the other.
    count = max(len(order) for order in orders if order is not None)
    ours, theirs = (np.arange(count) if order is None else order for order in orders)
    our_ranks, their_ranks = (np.argsort(x, kind="stable") for x in (ours, theirs))
    if not np.array_equal(ours[our_ranks], theirs[their_ranks]):
        raise ValueError(_mismatch(source, other))
    rows = np.empty_like(our_ranks)
    rows[their_ranks] = our_ranks
    return rows


def _mismatch(one: Reading, other: Reading) -> str:
    return f"{one.table.name} and {other.table.name} do not score the same rows"


class PairedComparison:
    """Holds the other model's losses, and takes their differences as the first model is scored."""

    def __init__(
        self, name: str, first: Reading, second: Reading, result: Score, losses: Floats
    ) -> None:
        """Take the second model's `result`, and its `losses` for each row of its own table."""
        self._name, self._result = name, result
        self._mismatch = _mismatch(first, second)
        if (rows := rows_in(second, first)) is not None:
            losses = losses[rows]
        self._losses, self._better, self._worse = losses, 0, 0
        self._all, self._groups = LossSums(1, lowest=-math.inf), LossSums(lowest=-math.inf)

    def add(self, rows: RowBlock, ours: Floats) -> Floats:
        """Count a block of the first model's losses, and return the second's."""
        if rows.indices[-1] >= len(self._losses):
            raise ValueError(self._mismatch)
        theirs: Floats = self._losses[rows.indices]
        if np.isnan(theirs).any():  # The second model ignored a row that the first one scores.
            raise ValueError(self._mismatch)
        with np.errstate(invalid="ignore"):  # Two infinite losses rightly differ by NaN.
            differences = ours - theirs
        self._better += int(np.count_nonzero(ours < theirs))
        self._worse += int(np.count_nonzero(ours > theirs))
        self._all.add(None, differences, ours < theirs, rows.weights)
        if rows.groups is not None:
            self._groups.add(rows.groups, differences, ours < theirs, rows.weights)
        return theirs

    def report(self, first: Score, groups: list[str], base: float) -> ScoreComparison:
        """Return the comparison, once the `first` model's result and its `groups` are known."""
        name, other = self._name, self._result
        overall = self._all.subset(0, "", math.log(base))
        if overall.rows != other.rows:
            raise ValueError(self._mismatch)
        # The mean difference equals the difference of the means only if the weights are the same.
        gap = first.cross_entropy - other.cross_entropy - (overall.cross_entropy or 0.0)
        if first.weight and abs(gap) > 1e-9 * (first.cross_entropy + other.cross_entropy):
            raise ValueError(f"{name} gives the rows other weights in {first.weight!r}")
        parts = sorted_groups(self._groups.subsets(groups, math.log(base)))
        return ScoreComparison(
            file=name,
            cross_entropy=other.cross_entropy,
            accuracy=other.accuracy,
            difference=overall.cross_entropy or 0.0,
            interval=overall.interval,
            rows_better=self._better,
            rows_worse=self._worse,
            columns=list(other.mapping),
            joined_on=other.joined_on,
            brier=other.brier,
            calibration_error=other.calibration_error,
            calibration=other.calibration,
            classes=other.classes,
            groups=[
                GroupDifference(p.name, p.rows, p.cross_entropy or 0.0, p.interval) for p in parts
            ]
            or None,
        )
