"""Running sums of losses, and the means and intervals that follow from them."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from crossent.evaluate.predictions.report import SubsetScore
from crossent.evaluate.standard_errors import ratio_standard_error
from crossent.evaluate.tables.cells import Floats, Integers

_Z_95 = NormalDist().inv_cdf(0.975)


class _Terms(NamedTuple):
    """What is added up over a subset's rows. All but `rows` have the rows' weights as a factor."""

    rows: Any
    weight: Any
    loss: Any
    correct: Any
    squared_weight: Any
    weight_times_loss: Any
    squared_loss: Any


class LossSums:
    """Weighted sums for each of some numbered subsets, such as the classes or the groups.

    More subsets are added as they occur. An interval is cut off at `lowest`, below which no mean
    can lie.
    """

    def __init__(self, subsets: int = 0, lowest: float = 0.0) -> None:
        self._sums = np.zeros((len(_Terms._fields), subsets))
        self._lowest = lowest

    @property
    def weights(self) -> Floats:
        """The total weight of each subset."""
        weights: Floats = _Terms(*self._sums).weight
        return weights

    def add(
        self,
        subsets: Integers | None,
        losses: Floats,
        correct: np.ndarray,
        weights: Floats | None,
        shares: Floats | None = None,
    ) -> None:
        """Count each row to its entry of `subsets`, or to subset 0 if that is `None`.

        `correct` is 1 where the top class is the label. With `shares`, a row counts only by that
        fraction.
        """
        count = max(1 if subsets is None else int(subsets.max()) + 1, len(self.weights))
        if count > len(self.weights):
            self._sums = np.pad(self._sums, [(0, 0), (0, count - len(self.weights))])

        def total(term: np.ndarray | None) -> np.ndarray:
            """Return each subset's sum of `term`. `None` stands for ones, and costs no array."""
            if shares is not None:
                term = shares if term is None else term * shares
            if subsets is None:
                return np.array([len(losses) if term is None else term.sum()])
            return np.bincount(subsets, term, count)

        with np.errstate(over="ignore", invalid="ignore"):
            rows = total(None)
            if weights is None:
                weighted_losses, weighted_correct = losses, correct
                loss = weight_times_loss = total(losses)
                weight = squared_weight = rows
            else:
                weighted_losses, weighted_correct = weights * losses, weights * correct
                loss, weight_times_loss = total(weighted_losses), total(weights * weighted_losses)
                weight, squared_weight = total(weights), total(weights**2)
            self._sums += _Terms(
                rows,
                weight,
                loss,
                total(weighted_correct),
                squared_weight,
                weight_times_loss,
                squared_loss=total(weighted_losses**2),
            )

    def subset(self, index: int, name: str, nats_per_unit: float) -> SubsetScore:
        """Return the means of one subset, in a unit that is worth `nats_per_unit`."""
        sums = self._sums[:, index].tolist()
        rows, weight, loss, correct, squared_weight, weight_times_loss, squared_loss = sums
        if not rows:
            return SubsetScore(name, 0, None, None, None)
        mean, interval = loss / weight, None
        if math.isfinite(squared_loss):
            # This is the sum of (weight * (loss - mean)) ** 2, multiplied out.
            expanded = squared_loss - 2 * mean * weight_times_loss + mean * mean * squared_weight
            squared_residuals = max(expanded, 0)
            if (error := ratio_standard_error(squared_residuals, rows, weight)) is not None:
                margin = _Z_95 * error
                low, high = max(mean - margin, self._lowest), mean + margin
                interval = low / nats_per_unit, high / nats_per_unit
        count = int(rows) if rows.is_integer() else rows
        accuracy = None if math.isnan(correct) else correct / weight
        return SubsetScore(name, count, mean / nats_per_unit, interval, accuracy)

    def subsets(self, names: list[str], nats_per_unit: float) -> list[SubsetScore]:
        return [
            self.subset(i, name, nats_per_unit) for i, name in enumerate(names[: len(self.weights)])
        ]
