"""The temperature that best calibrates the predictions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import crossent
from crossent.evaluate.predictions.scoring.rows import RowBlock

# The search stays between the temperatures 1/22,000 and 22,000.
_LARGEST_LOG = 10.0


class TemperatureFit(NamedTuple):
    value: float
    saved: float
    """Nats a row."""
    rows: int


class TemperatureSample:
    """A uniform random sample of the rows, since a fit needs many passes and a file gets one."""

    def __init__(self, classes: int, expected_rows: int | None) -> None:
        self._size = max(2**21 // classes, min(4096, 2**25 // classes), 16)
        self._random = np.random.default_rng(0)
        # Each row draws a number, and the rows with the lowest draws are kept. Starting with a
        # bar on the draws, generous because the rows are an estimate, saves copying the rest.
        self._highest_draw = min(3 * self._size / (expected_rows or 1), 1.0)
        self._parts: list[list[np.ndarray]] = []
        """The draws, logits, targets and weights of each block."""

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
        self._parts.append([draws[kept], logits, rows.targets[kept], weights])
        if sum(len(part[0]) for part in self._parts) > 1.5 * self._size:
            self._trim()

    def _trim(self) -> None:
        parts, classes = self._parts, self._parts[0][1].shape[1]
        if any(part[2].ndim == 2 for part in parts):  # shares may begin in a later block
            for part in (part for part in parts if part[2].ndim == 1):
                part[2] = (part[2][:, None] == np.arange(classes)).astype(np.float64)
        merged = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
        if len(merged[0]) > self._size:
            self._highest_draw = float(np.partition(merged[0], self._size)[self._size])
        self._parts = [[array[merged[0] < self._highest_draw] for array in merged]]

    def fit(self) -> TemperatureFit | None:
        """`None` if the loss falls without end, as when every row is right."""
        if not self._parts:
            return None
        self._trim()
        _, logits, targets, weights = self._parts[0]

        def loss(t: float) -> float:
            each = crossent.softmax_cross_entropy(logits, targets, temperature=t, reduction="none")
            return float(np.average(each, weights=weights))

        def slope(log_temperature: float) -> float:
            # d loss / d log T = entropy - loss: at the best T, the model is as sure as it is right.
            temperature = math.exp(log_temperature)
            entropy = crossent.softmax_entropy(logits, temperature=temperature)
            return float(np.average(entropy, weights=weights)) - loss(temperature)

        if (root := _rising_root(slope)) is None:
            return None
        return TemperatureFit(
            math.exp(root), max(loss(1.0) - loss(math.exp(root)), 0.0), len(logits)
        )


def _rising_root(function: Callable[[float], float]) -> float | None:
    """Where a function that changes sign at most once, from minus to plus, is 0."""
    near, at_near = 0.0, function(0.0)
    if at_near == 0:
        return 0.0
    far = -math.copysign(_LARGEST_LOG / 16, at_near)
    # Rounding can leave a slope of 0 or 1e-16 where it only tends to 0: that is no crossing.
    while not (at_far := function(far)) * math.copysign(1, at_near) < -1e-6:
        if abs(far) >= _LARGEST_LOG:
            return None
        far *= 2
    for _ in range(60):  # the Illinois method
        point = far - at_far * (far - near) / (at_far - at_near)
        if abs(point - far) < 1e-7 or (at_point := function(point)) == 0:
            break
        near, at_near = (far, at_far) if at_point * at_far < 0 else (near, at_near / 2)
        far, at_far = point, at_point
    return point
