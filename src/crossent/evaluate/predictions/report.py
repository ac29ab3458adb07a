"""What `score` returns. Every amount of information is in the unit that was asked for."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float] | None
"""95%, by the normal approximation; `None` for a single row or an infinite mean."""


@dataclass(frozen=True)
class SubsetScore:
    """The rows of one class, or of one group. A fractional label counts partly to each class."""

    name: str
    rows: float
    cross_entropy: float | None
    interval: Interval
    accuracy: float | None


@dataclass(frozen=True)
class WorstRow:
    """One row, counted from 1 without the header and empty rows."""

    row: int
    id: str | None
    label: str | None
    predicted: str | None
    probability: float
    """What the label was given."""
    loss: float


@dataclass(frozen=True)
class Temperature:
    """The temperature that gives the lowest loss on these same rows."""

    value: float
    cross_entropy: float
    fitted_rows: int
    """Fewer than all if a sample was used; `cross_entropy` is then an estimate."""
    in_sample: bool = True


@dataclass(frozen=True)
class ZeroProbability:
    """Rows that gave their true class probability 0, and so cost infinity."""

    count: int
    rows: list[int]
    """The first 100."""
    clipped_cross_entropy: float
    """What scikit-learn's `log_loss` reports: it raises such a probability to `clipped_at`."""
    clipped_at: float


@dataclass(frozen=True)
class CalibrationBin:
    """Rows with about the same predicted probability, and how often it came true."""

    rows: int
    predicted: float
    observed: float


@dataclass(frozen=True)
class Calibration:
    """Of the second class if there are two, and otherwise of each row's top class."""

    of: str | None
    bins: list[CalibrationBin]
    expected_error: float


@dataclass(frozen=True)
class GroupDifference:
    """The first model's loss minus the second's, in one group."""

    name: str
    rows: float
    difference: float
    interval: Interval


@dataclass(frozen=True)
class ScoreComparison:
    """Another model on the same rows. A negative `difference` favours the first model."""

    file: str
    """Or its columns, if it is in the same file."""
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
    """How well predictions fit their labels, and how the files were read.

    The probability of each row's own label gives the loss alone, and leaves other figures `None`.
    """

    rows: int
    cross_entropy: float
    interval: Interval
    baseline: float | None
    """The loss of always predicting the classes' frequencies."""
    accuracy: float | None
    brier: float | None
    """The squared error summed over the classes, and halved if there are two."""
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
    """The column that names, in each row, the class whose score is given."""
    correct: str | None
    """Or the column that says whether that class is the label."""
    class_column: str | None
    multi_label: bool
    """Whether the figures are means over all cells, with a part for each label."""
    weight: str | None
    mapping: dict[str, str | list[str]]
    """Each column's class, or a list column's classes in order."""
    left_out: list[str]
    renormalized_rows: int
    ignored_rows: int
    notes: list[str] = field(default_factory=list)
    against: ScoreComparison | None = None
    """The first of the `comparisons`."""
    comparisons: list[ScoreComparison] = field(default_factory=list)
    losses: NDArray[np.float64] | None = field(default=None, repr=False, compare=False)
    """Each row's loss, if it was asked for. An ignored row has NaN."""
