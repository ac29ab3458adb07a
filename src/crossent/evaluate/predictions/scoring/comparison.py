"""A second model on the same rows. In the row-by-row difference, their difficulty cancels out."""

import math

import numpy as np

from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.report import GroupDifference, Score, ScoreComparison
from crossent.evaluate.predictions.scoring.loss_sums import LossSums
from crossent.evaluate.predictions.scoring.metrics import in_order
from crossent.evaluate.predictions.scoring.rows import RowBlock
from crossent.evaluate.tables.cells import Floats


class PairedComparison:
    """Holds the second model's losses, 8 bytes a row, while the first is scored."""

    def __init__(
        self, name: str, first: Reading, second: Reading, result: Score, losses: Floats
    ) -> None:
        """`result` is the second model's, and `losses` has one for each row of its file."""
        self._name, self._result = name, result
        self._mismatch = f"{first.table.name} and {second.table.name} do not score the same rows"
        orders = first.pairing.order, second.pairing.order
        if orders[0] is not orders[1]:
            count = max(len(order) for order in orders if order is not None)
            ours, theirs = (np.arange(count) if order is None else order for order in orders)
            our_ranks, their_ranks = (np.argsort(x, kind="stable") for x in (ours, theirs))
            if not np.array_equal(ours[our_ranks], theirs[their_ranks]):
                raise ValueError(self._mismatch)
            losses[our_ranks] = losses[their_ranks]
        self._losses, self._better, self._worse = losses, 0, 0
        self._all, self._groups = LossSums(1, -math.inf), LossSums(0, -math.inf)

    def add(self, rows: RowBlock, ours: Floats) -> Floats:
        """Count a block of the first model's losses, and return the second's."""
        if (
            rows.places[-1] >= len(self._losses)
            or np.isnan(theirs := self._losses[rows.places]).any()
        ):
            raise ValueError(self._mismatch)
        with np.errstate(invalid="ignore"):  # inf - inf has no answer, and gives NaN
            differences = ours - theirs
        self._better += int(np.count_nonzero(ours < theirs))
        self._worse += int(np.count_nonzero(ours > theirs))
        self._all.add(None, differences, ours < theirs, rows.weights)
        if rows.groups is not None:
            self._groups.add(rows.groups, differences, ours < theirs, rows.weights)
        return theirs

    def report(self, first: Score, groups: list[str], base: float) -> ScoreComparison:
        name, other = self._name, self._result
        whole = self._all.part(0, "", math.log(base))
        if whole.rows != other.rows:
            raise ValueError(self._mismatch)
        gap = first.cross_entropy - other.cross_entropy - (whole.cross_entropy or 0.0)
        if first.weight and abs(gap) > 1e-9 * (first.cross_entropy + other.cross_entropy):
            raise ValueError(f"{name} gives the rows other weights in {first.weight!r}")
        parts = in_order(self._groups.parts(groups, math.log(base)))
        return ScoreComparison(
            file=name,
            cross_entropy=other.cross_entropy,
            accuracy=other.accuracy,
            difference=whole.cross_entropy or 0.0,
            interval=whole.interval,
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
