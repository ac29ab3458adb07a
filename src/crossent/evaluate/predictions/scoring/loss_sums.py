"""Running sums of losses, and the means and intervals that follow from them."""

import math
from statistics import NormalDist

import numpy as np

from crossent.evaluate.predictions.report import SubsetScore
from crossent.evaluate.standard_errors import ratio_standard_error
from crossent.evaluate.tables.cells import Floats, Integers

_Z_95 = NormalDist().inv_cdf(0.975)


class LossSums:
    """Weighted sums for each of some numbered parts, of values that are at least `lowest`."""

    def __init__(self, parts: int = 0, lowest: float = 0.0) -> None:
        self._sums, self._lowest = np.zeros((7, parts)), lowest

    @property
    def weights(self) -> Floats:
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
        """Count each row to its part, or to the only one, wholly or by its share."""
        count = max(1 if parts is None else int(parts.max()) + 1, len(self.weights))
        if count > len(self.weights):
            self._sums = np.pad(self._sums, [(0, 0), (0, count - len(self.weights))])

        def total(term: np.ndarray | None) -> np.ndarray:
            term = term if shares is None else shares if term is None else term * shares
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

    def part(self, index: int, name: str, nats: float) -> SubsetScore:
        """The means of one part, in a unit that is worth `nats`."""
        rows, weight, loss, correct, squared_weight, cross, square = self._sums[:, index].tolist()
        if not rows:
            return SubsetScore(name, 0, None, None, None)
        mean, interval = loss / weight, None
        if math.isfinite(square):
            squared_residuals = max(square - 2 * mean * cross + mean * mean * squared_weight, 0)
            if (error := ratio_standard_error(squared_residuals, rows, weight)) is not None:
                margin = _Z_95 * error
                interval = max(mean - margin, self._lowest) / nats, (mean + margin) / nats
        count = int(rows) if rows.is_integer() else rows
        return SubsetScore(
            name, count, mean / nats, interval, None if math.isnan(correct) else correct / weight
        )

    def parts(self, names: list[str], nats: float) -> list[SubsetScore]:
        return [self.part(i, name, nats) for i, name in enumerate(names[: len(self.weights)])]
