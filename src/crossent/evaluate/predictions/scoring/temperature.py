"""Fits the temperature, the divisor of the logits, that gives the predictions their lowest loss."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import crossent
from crossent.evaluate.predictions.scoring.rows import RowBlock
from crossent.evaluate.predictions.scoring.scores import Targets
from crossent.evaluate.tables.cells import Floats

# The search stays between the temperatures 1/22,000 and 22,000.
_LARGEST_LOG = 10.0


class TemperatureFit(NamedTuple):
    """The best temperature on a sample of `rows` rows."""

    value: float
    saved: float
    """By how many nats it lowers the mean loss."""
    rows: int


class _SampledRows(NamedTuple):
    """The rows that were kept from one or more blocks."""

    draws: Floats
    """Each row's random number from 0 to 1."""
    logits: Floats
    targets: Targets
    weights: Floats


class TemperatureSample:
    """A uniform random sample of the rows, kept because a fit needs many passes over them."""

    def __init__(self, classes: int, expected_rows: int | None) -> None:
        # The sample holds about 2**21 logits, or more where that would be too few rows.
        self._size = max(2**21 // classes, min(4096, 2**25 // classes), 16)
        self._random = np.random.default_rng(0)
        # Each row draws a number, and the rows with the lowest draws are kept. Most rows need not
        # even be copied, thanks to a first limit that is generous in case the estimate is wrong.
        self._highest_draw = min(3 * self._size / (expected_rows or 1), 1.0)
        self._parts: list[_SampledRows] = []

    def add(self, rows: RowBlock) -> None:
        draws, scores = self._random.random(len(rows.targets)), rows.scores
        kept = np.flatnonzero(draws < self._highest_draw)
        if not kept.size:
            return
        with np.errstate(divide="ignore"):
            logits = (
                np.log(scores.probabilities[kept]) if scores.logits is None else scores.logits[kept]
            )
        weights = np.ones(len(kept)) if rows.weights is None else rows.weights[kept]
        self._parts.append(_SampledRows(draws[kept], logits, rows.targets[kept], weights))
        if sum(len(part.draws) for part in self._parts) > 1.5 * self._size:
            self._trim()

    def _trim(self) -> None:
        """Merge the parts into one, and keep no more rows than the sample's size."""
        parts, classes = self._parts, np.arange(self._parts[0].logits.shape[1])
        if any(part.targets.ndim == 2 for part in parts):
            # Soft labels may begin in a later block, so the earlier labels are made one-hot.
            for index, part in enumerate(parts):
                if part.targets.ndim == 1:
                    one_hot = (part.targets[:, None] == classes).astype(np.float64)
                    parts[index] = part._replace(targets=one_hot)
        merged = _SampledRows(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))
        if len(merged.draws) > self._size:
            self._highest_draw = float(np.partition(merged.draws, self._size)[self._size])
        kept = merged.draws < self._highest_draw
        self._parts = [_SampledRows(*(array[kept] for array in merged))]

    def fit(self) -> TemperatureFit | None:
        """Return the best temperature, or `None` if there is none, as when every row is right."""
        if not self._parts:
            return None
        self._trim()
        _, logits, targets, weights = self._parts[0]

        def loss(t: float) -> float:
            each = crossent.softmax_cross_entropy(logits, targets, temperature=t, reduction="none")
            return float(np.average(each, weights=weights))

        def derivative(log_temperature: float) -> float:
            # The derivative of the loss by log T is the entropy minus the loss.
            temperature = math.exp(log_temperature)
            entropy = crossent.softmax_entropy(logits, temperature=temperature)
            return float(np.average(entropy, weights=weights)) - loss(temperature)

        if (root := _rising_root(derivative)) is None:
            return None
        return TemperatureFit(
            math.exp(root), max(loss(1.0) - loss(math.exp(root)), 0.0), len(logits)
        )


def _rising_root(function: Callable[[float], float]) -> float | None:
    """Return the root of a function that changes sign at most once, from minus to plus."""
    near, at_near = 0.0, function(0.0)
    if at_near == 0:
        return 0.0
    far = -math.copysign(_LARGEST_LOG / 16, at_near)
    # Step away from 0 until the sign clearly changes. A function that only tends to 0 may reach it
    # by rounding, and that is no root.
    while not (at_far := function(far)) * math.copysign(1, at_near) < -1e-6:
        if abs(far) >= _LARGEST_LOG:
            return None
        far *= 2
    # Narrow the bracket by the Illinois variant of the method of false position.
    for _ in range(60):
        point = far - at_far * (far - near) / (at_far - at_near)
        if abs(point - far) < 1e-7 or (at_point := function(point)) == 0:
            break
        near, at_near = (far, at_far) if at_point * at_far < 0 else (near, at_near / 2)
        far, at_far = point, at_point
    return point
