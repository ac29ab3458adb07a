"""The result types of `score`. Every amount of information is in the unit that was asked for."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float] | None
"""A 95% interval by the normal approximation. It is `None` for one row or an infinite mean."""


@dataclass(frozen=True)
class SubsetScore:
    """The figures of one class, or of one group of rows.

    Attributes:
        name: The class or group.
        rows: Its number of rows. A soft label counts to each class by its share.
        cross_entropy: Its mean loss, or `None` if it has no rows.
        interval: The 95% interval of that mean, or `None`.
        accuracy: The share of its rows whose top class is the label, or `None` if that is unknown.
    """

    name: str
    rows: float
    cross_entropy: float | None
    interval: Interval
    accuracy: float | None


@dataclass(frozen=True)
class WorstRow:
    """One of the rows with the highest loss.

    Attributes:
        row: Its number, counted from 1 without the header and empty rows.
        id: Its id, if the table has one.
        label: Its true class, if that is known.
        predicted: Its top class, if that is known.
        probability: The probability that it gave to its label.
        loss: Its loss.
    """

    row: int
    id: str | None
    label: str | None
    predicted: str | None
    probability: float
    loss: float


@dataclass(frozen=True)
class Temperature:
    """The divisor of the logits that gives the lowest loss on these same rows.

    Attributes:
        value: The temperature. Above 1 the model is overconfident, and below 1 underconfident.
        cross_entropy: The mean loss at that temperature. It is an estimate if a sample was used.
        fitted_rows: How many rows it was fitted on. A long table is sampled.
        in_sample: Always true, as a reminder that this loss is optimistic for new rows.
    """

    value: float
    cross_entropy: float
    fitted_rows: int
    in_sample: bool = True


@dataclass(frozen=True)
class ZeroProbability:
    """The rows that gave their true class a probability of 0, and so cost infinity.

    Attributes:
        count: How many there are.
        rows: The numbers of the first 100.
        clipped_cross_entropy: The finite mean that scikit-learn's `log_loss` would report.
        clipped_at: The probability that scikit-learn puts in the place of 0.
    """

    count: int
    rows: list[int]
    clipped_cross_entropy: float
    clipped_at: float


@dataclass(frozen=True)
class CalibrationBin:
    """The rows with about the same predicted probability.

    Attributes:
        rows: How many there are.
        predicted: Their mean predicted probability.
        observed: The share of them in which the prediction came true.
    """

    rows: int
    predicted: float
    observed: float


@dataclass(frozen=True)
class Calibration:
    """How well predicted probabilities match observed frequencies, in ten equal bins.

    Attributes:
        of: Whose probability is binned: the second of two classes, "a label" for multi-label data,
            or `None` for each row's top class.
        bins: The bins that have rows, from the lowest probability to the highest.
        expected_error: The mean gap between predicted and observed, weighted by the bins' rows.
    """

    of: str | None
    bins: list[CalibrationBin]
    expected_error: float


@dataclass(frozen=True)
class GroupDifference:
    """How two models differ in one group of rows.

    Attributes:
        name: The group.
        rows: Its number of rows.
        difference: The first model's mean loss minus the other's.
        interval: The 95% interval of that difference, or `None`.
    """

    name: str
    rows: float
    difference: float
    interval: Interval


@dataclass(frozen=True)
class ScoreComparison:
    """Another model's figures on the same rows, and its difference from the first model.

    Attributes:
        file: Its file, or its columns if it is in the first model's table.
        cross_entropy, accuracy, brier, calibration_error, calibration, classes, joined_on: Its own,
            as in `Score`.
        difference: The first model's mean loss minus its own. Below 0, the first is better.
        interval: The 95% interval of that difference, from the differences row by row.
        rows_better: The number of rows in which the first model has the lower loss.
        rows_worse: The number of rows in which the first model has the higher loss.
        columns: The columns that hold its scores.
        groups: With `by`, the difference in each group.
    """

    file: str
    cross_entropy: float
    accuracy: float | None
    difference: float
    interval: Interval
    rows_better: int
    rows_worse: int
    columns: list[str]
    joined_on: str | None
    brier: float | None
    calibration_error: float | None
    calibration: Calibration | None
    classes: list[SubsetScore]
    groups: list[GroupDifference] | None


@dataclass(frozen=True)
class Score:
    """How well predictions fit their labels, and how the input was read.

    With `kind="true-class"` only the loss is known, so the accuracy, Brier score, calibration and
    temperature are `None`.

    Attributes:
        rows: The number of rows that were scored.
        cross_entropy: The mean loss, which is also called the log loss.
        interval: The 95% interval of that mean. It is `None` for one row or an infinite mean.
        baseline: The loss of always predicting the classes' frequencies. A useful model is lower.
        accuracy: The share of rows whose top class is the label.
        brier: The mean squared error, summed over the classes and halved if there are two.
        calibration_error: The mean gap between predicted probability and observed frequency.
        classes: The figures of each class.
        worst: The rows with the highest loss, the highest first.
        temperature: The best temperature, or `None` if the loss has no lowest point.
        zero_probability: The rows that gave their label probability 0, or `None` if none did.
        calibration: The bins behind `calibration_error`, if they were asked for.
        groups: With `by`, the figures of each group.
        label: The column of labels, or several with commas between them.
        joined_on: The id on which a second file was joined, or `None` if there was no join.
        logits: Whether the scores were read as logits or log-probabilities.
        kind: What the scores were read as, in the words of the option `kind`.
        predicted, correct, class_column, weight: The columns that those options named.
        multi_label: Whether the figures are means over all cells of multi-label data.
        mapping: Each column's class, or a list column's classes in order.
        left_out: The columns that played no part.
        renormalized_rows: How many rows summed to a little more or less than 1, and were rescaled.
        ignored_rows: How many rows were left out by `ignore` or by a weight of 0.
        notes: Remarks that the command prints to standard error.
        against: The first of `comparisons`, or `None`.
        comparisons: A comparison with each other model, in the order given.
        losses: With `losses=True`, each row's loss. An ignored row has NaN.
    """

    rows: int
    cross_entropy: float
    interval: Interval
    baseline: float | None
    accuracy: float | None
    brier: float | None
    calibration_error: float | None
    classes: list[SubsetScore]
    worst: list[WorstRow]
    temperature: Temperature | None
    zero_probability: ZeroProbability | None
    calibration: Calibration | None
    groups: list[SubsetScore] | None
    label: str
    joined_on: str | None
    logits: bool
    kind: str
    predicted: str | None
    correct: str | None
    class_column: str | None
    multi_label: bool
    weight: str | None
    mapping: dict[str, str | list[str]]
    left_out: list[str]
    renormalized_rows: int
    ignored_rows: int
    notes: list[str] = field(default_factory=list)
    against: ScoreComparison | None = None
    comparisons: list[ScoreComparison] = field(default_factory=list)
    losses: NDArray[np.float64] | None = field(default=None, repr=False, compare=False)
