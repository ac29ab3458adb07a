"""Running sums of losses, and the means and intervals that follow from them."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.report import Interval, Part
from crossent.evaluate.predictions.sources.base import Floats, Integers

_Z_95 = NormalDist().inv_cdf(0.975)


def interval(count: float, total: float, squares: float, lowest: float = 0.0) -> Interval:
    """The 95% interval of a mean, from the number of values, their sum and their sum of squares."""
    if count < 2 or not math.isfinite(squares):
        return None
    mean = total / count
    margin = _Z_95 * math.sqrt(max(squares - total * mean, 0) / (count - 1) / count)
    return max(mean - margin, lowest), mean + margin


class Totals:
    """Rows, loss, squared loss and right answers for each of some numbered parts."""

    def __init__(self, parts: int = 0) -> None:
        self._sums = np.zeros((4, parts))

    @property
    def rows(self) -> Floats:
        rows: Floats = self._sums[0]
        return rows

    def add(
        self,
        parts: Integers,
        losses: Floats,
        correct: Floats | NDArray[np.bool],
        shares: Floats | None = None,
    ) -> None:
        """Count each row to its part, wholly or by its share."""
        parts = parts.astype(np.intp, copy=False)
        if (missing := int(parts.max()) + 1 - len(self.rows)) > 0:
            self._sums = np.pad(self._sums, [(0, 0), (0, missing)])
        with np.errstate(over="ignore"):
            terms = [losses, losses * losses, correct]
        if shares is not None:
            terms = [term * shares for term in terms]
        for sums, weights in zip(self._sums, [shares, *terms], strict=True):
            found = np.bincount(parts, weights)
            sums[: len(found)] += found

    def part(self, index: int, name: str, nats: float) -> Part:
        """The means of one part, in a unit that is worth `nats`."""
        rows, loss, squares, correct = self._sums[:, index].tolist()
        if not rows:
            return Part(name, 0, None, None, None)
        spread = interval(rows, loss / nats, squares / nats**2)
        count = int(rows) if rows.is_integer() else rows
        return Part(name, count, loss / nats / rows, spread, correct / rows)
