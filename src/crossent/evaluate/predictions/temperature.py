"""The temperature that best calibrates the predictions."""

import math
from collections.abc import Callable

import numpy as np

import crossent
from crossent.evaluate.predictions.scores import Scores
from crossent.evaluate.predictions.sources.base import Floats, Integers

# The search stays between the temperatures 1/22,000 and 22,000.
_LARGEST_LOG = 10.0


class Sample:
    """A uniform random sample of the rows, since a fit needs many passes and a file gets one."""

    def __init__(self, classes: int, logits: bool, expected_rows: int | None) -> None:
        self._are_logits, self._rows = logits, 0
        self._size = max(2**21 // classes, min(4096, 2**25 // classes), 16)
        self._random = np.random.default_rng(0)
        # Each row draws a number, and the rows with the lowest draws are kept. Starting with a
        # bar on the draws, generous because the rows are an estimate, saves copying the rest.
        self._highest_draw = min(3 * self._size / (expected_rows or 1), 1.0)
        self._parts: list[tuple[Floats, Floats, Integers | Floats]] = []

    def add(self, scores: Scores, targets: Integers | Floats) -> None:
        draws = self._random.random(len(targets))
        rows = np.flatnonzero(draws < self._highest_draw)
        if rows.size:
            self._parts.append((draws[rows], scores.values[rows], targets[rows]))
        self._rows += len(rows)
        if self._rows > 1.5 * self._size:
            self._trim()

    def _trim(self) -> None:
        draws = np.concatenate([part[0] for part in self._parts])
        if len(draws) > self._size:
            self._rows = self._size
            self._highest_draw = float(np.partition(draws, self._size)[self._size])
            for index, (draws, logits, targets) in enumerate(self._parts):
                rows = np.flatnonzero(draws < self._highest_draw)
                self._parts[index] = draws[rows], logits[rows], targets[rows]

    def fit(self) -> tuple[float, float, int] | None:
        """The best temperature, the nats a row that it saves, and the rows it was fitted on.

        `None` if the loss falls without end, as when every row is right.
        """
        if not self._parts:
            return None
        self._trim()
        logits = np.concatenate([part[1] for part in self._parts])
        if not self._are_logits:
            logits = -crossent.information(logits)
        targets = np.concatenate([part[2] for part in self._parts])
        if targets.dtype.kind == "f":
            targets = np.column_stack([1 - targets, targets])

        def loss(temperature: float) -> float:
            return float(crossent.softmax_cross_entropy(logits, targets, temperature=temperature))

        def slope(log_temperature: float) -> float:
            # d loss / d log T = entropy - loss: at the best T, the model is as sure as it is right.
            temperature = math.exp(log_temperature)
            entropy = crossent.softmax_entropy(logits, temperature=temperature)
            return float(entropy.mean(dtype=np.float64)) - loss(temperature)

        if (root := _rising_root(slope)) is None:
            return None
        return math.exp(root), max(loss(1.0) - loss(math.exp(root)), 0.0), len(logits)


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
