"""Running sums of losses, and the means and intervals that follow from them."""

import math
from statistics import NormalDist

import numpy as np

from crossent.evaluate.predictions.report import SubsetScore
from crossent.evaluate.standard_errors import ratio_standard_error
from crossent.evaluate.tables.cells import Floats, Integers

_Z_95 = NormalDist().inv_cdf(0.975)


class LossSums:
    """Weighted sums for each of some numbered parts, such as the classes or the groups.

    More parts are added as they occur. An interval is cut off at `lowest`, below which no mean can
    lie.
    """

    def __init__(self, parts: int = 0, lowest: float = 0.0) -> None:
        self._sums = np.zeros((7, parts))  # `part` names the seven sums.
        self._lowest = lowest

    @property
    def weights(self) -> Floats:
        """The total weight of each part."""
        weights: Floats = self._sums[1]
        return weights

    def add(
        self,
        parts: Integers | None,
        losses: Floats,
        correct: np.ndarray,
        weights: Floats | None,
        shares: Floats | None = None,
    ) -> None:
        """Count each row to its entry of `parts`, or to part 0 if that is `None`.

        `correct` is 1 where the top class is the label. With `shares`, a row counts only by that
        fraction.
        """
        count = max(1 if parts is None else int(parts.max()) + 1, len(self.weights))
        if count > len(self.weights):
            self._sums = np.pad(self._sums, [(0, 0), (0, count - len(self.weights))])

        def total(term: np.ndarray | None) -> np.ndarray:
            """Return each part's sum of `term`, where `None` stands for ones and costs no array."""
            if shares is not None:
                term = shares if term is None else term * shares
            if parts is None:
                return np.array([len(losses) if term is None else term.sum()])
            return np.bincount(parts, term, count)

        with np.errstate(over="ignore", invalid="ignore"):
            if weights is None:
                rows, loss = total(None), total(losses)
                self._sums += [rows, rows, loss, total(correct), rows, loss, total(losses**2)]
            else:
                loss = weights * losses
                terms = None, weights, loss, weights * correct, weights**2, weights * loss, loss**2
                self._sums += list(map(total, terms))

    def part(self, index: int, name: str, nats_per_unit: float) -> SubsetScore:
        """Return the means of one part, in a unit that is worth `nats_per_unit`."""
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

    def parts(self, names: list[str], nats_per_unit: float) -> list[SubsetScore]:
        return [
            self.part(i, name, nats_per_unit) for i, name in enumerate(names[: len(self.weights)])
        ]
