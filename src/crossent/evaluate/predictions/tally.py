"""Everything that the report says of the losses, gathered in one pass."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import crossent
from crossent.evaluate.predictions.layout import Layout
from crossent.evaluate.predictions.report import (
    Calibration,
    CalibrationBin,
    Interval,
    Part,
    Row,
    Temperature,
    ZeroProbability,
)
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.scores import Scores
from crossent.evaluate.predictions.sources.base import Floats, Integers
from crossent.evaluate.predictions.temperature import Sample
from crossent.evaluate.predictions.totals import Totals, interval

_BINS = 10
_MOST_ZERO_ROWS = 100

Locate = Callable[[int], tuple[int, str | None]]
"""Gives the row number and the id of a place in a block."""


class Tally:
    """Takes blocks of scores in nats, and reports in the unit of `base`."""

    def __init__(
        self, layout: Layout, request: Request, base: float, expected_rows: int | None
    ) -> None:
        self._names, self._request = layout.classes, request
        self._base, self._nats = base, math.log(base)
        self._epsilon = min(column.epsilon for column in layout.columns)
        self._classes, self._groups = Totals(len(self._names)), Totals()
        self._sample = Sample(len(self._names), request.logits, expected_rows)
        self._bins = np.zeros((3, _BINS))
        self._loss = self._squares = self._correct = self._clipped = 0.0
        self._zero_count, self._zero_rows = 0, list[int]()
        self.rows = 0
        self.worst: list[Row] = []

    def add(
        self, scores: Scores, targets: Integers | Floats, groups: Integers | None, locate: Locate
    ) -> Floats:
        """Count a block, and return its rows' losses in nats."""
        predicted = scores.predicted
        losses: Floats
        correct: Floats | NDArray[np.bool]
        if targets.dtype.kind == "f":
            shares = targets.astype(np.float64, copy=False)
            losses = self._add_share(scores, 0, 1 - shares) + self._add_share(scores, 1, shares)
            correct = np.where(predicted == 1, shares, 1 - shares)
        else:
            classes = targets.astype(np.intp)
            losses, correct = scores.losses(classes), predicted == classes
            self._add_classes(classes, losses, correct, None)

        self.rows += len(losses)
        self._loss += float(losses.sum())
        self._squares += float(np.einsum("i,i", losses, losses))
        self._correct += float(correct.sum())
        if groups is not None:
            self._groups.add(groups, losses, correct)
        if self._loss == math.inf:
            zeros = np.flatnonzero(losses == math.inf)
            self._zero_count += len(zeros)
            room = _MOST_ZERO_ROWS - len(self._zero_rows)
            self._zero_rows += [locate(place)[0] for place in zeros[:room].tolist()]
        else:
            self._sample.add(scores, targets)
        if self._request.calibration:
            self._add_calibration(scores, predicted, targets if len(self._names) == 2 else correct)
        self._add_worst(losses, targets, predicted, locate)
        return losses

    def _add_share(self, scores: Scores, index: int, shares: Floats) -> Floats:
        """Count the part of each fractional label that is class `index`."""
        classes = np.full(len(shares), index)
        losses = np.where(shares > 0, scores.losses(classes), 0)
        self._add_classes(classes, losses, scores.predicted == index, shares)
        return shares * losses

    def _add_classes(
        self, classes: Integers, losses: Floats, correct: NDArray[np.bool], shares: Floats | None
    ) -> None:
        self._classes.add(classes, losses, correct, shares)
        clipped = losses.clip(-math.log1p(-self._epsilon), -math.log(self._epsilon))
        self._clipped += float((clipped if shares is None else clipped * shares).sum())

    def _add_calibration(self, scores: Scores, predicted: Integers, happened: np.ndarray) -> None:
        watched = np.ones_like(predicted) if len(self._names) == 2 else predicted
        probability = np.exp(-scores.losses(watched))
        # The nudge keeps 0.3 in its own bin after its trip through a logarithm.
        bins = np.minimum(probability * _BINS + 1e-9, _BINS - 1).astype(np.intp)
        for sums, weights in zip(self._bins, (None, probability, happened), strict=True):
            sums += np.bincount(bins, weights, _BINS)

    def _add_worst(
        self, losses: Floats, targets: Integers | Floats, predicted: Integers, locate: Locate
    ) -> None:
        if not (wanted := self._request.worst):
            return
        bar = self.worst[-1].loss if len(self.worst) == wanted else -math.inf
        places = np.flatnonzero(losses / self._nats > bar)
        for place in places[np.argsort(-losses[places], kind="stable")[:wanted]].tolist():
            loss, target = float(losses[place]), float(targets[place])
            label = self._names[int(target)] if target.is_integer() else f"{target:g}"
            guess = self._names[predicted[place]]
            self.worst.append(Row(*locate(place), label, guess, math.exp(-loss), loss / self._nats))
        self.worst = sorted(self.worst, key=lambda row: -row.loss)[:wanted]

    def cross_entropy(self) -> float:
        return self._loss / self._nats / self.rows

    def interval(self) -> Interval:
        return interval(self.rows, self._loss / self._nats, self._squares / self._nats**2)

    def accuracy(self) -> float:
        return self._correct / self.rows

    def baseline(self) -> float:
        return float(crossent.entropy(self._classes.rows, normalize=True, base=self._base))

    def classes(self) -> list[Part]:
        return [self._classes.part(i, name, self._nats) for i, name in enumerate(self._names)]

    def groups(self, names: list[str]) -> list[Part]:
        named = names[: len(self._groups.rows)]
        parts = [self._groups.part(index, name, self._nats) for index, name in enumerate(named)]
        return [part for part in parts if part.rows]

    def temperature(self) -> Temperature | None:
        if self._zero_count or (fit := self._sample.fit()) is None:
            return None
        value, saved, rows = fit
        return Temperature(value, max(self.cross_entropy() - saved / self._nats, 0.0), rows)

    def zero_probability(self) -> ZeroProbability | None:
        if not self._zero_count:
            return None
        clipped = self._clipped / self._nats / self.rows
        return ZeroProbability(self._zero_count, self._zero_rows, clipped, self._epsilon)

    def calibration(self) -> Calibration | None:
        if not self._request.calibration:
            return None
        bins = [
            CalibrationBin(int(rows), predicted / rows, observed / rows)
            for rows, predicted, observed in self._bins.T.tolist()
            if rows
        ]
        error = float(abs(self._bins[1] - self._bins[2]).sum()) / self.rows
        return Calibration(self._names[1] if len(self._names) == 2 else None, bins, error)
