"""Checks a block's scores, turns them into probabilities of every class, and takes their losses."""

from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

import crossent
from crossent.evaluate.predictions.decide.kinds import RANGE_TOLERANCE, rows_sum_to
from crossent.evaluate.predictions.decide.layout import LARGEST_ROUNDING, Layout, names_of
from crossent.evaluate.predictions.decide.multi_label import MULTI_LABEL
from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.request import ScoreKind
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import Floats, Integers
from crossent.evaluate.tables.column import first_rows
from crossent.evaluate.tables.names import quoted_list
from crossent.evaluate.tables.table import TableBlock

# Three significant digits, or bfloat16, can move a sum this far.
_SMALLEST_TOLERANCE = 5e-3
# Float32 alone moves a sum this far, so such a row is not reported as renormalised.
_NOISE = 1e-6

Targets = NDArray[Any]
"""Each row's class, or `[rows, classes]` with each class's share."""


class BlockScores(NamedTuple):
    """Probabilities as `[rows, classes]`, and each row's largest class.

    Multi-label scores have a row for each cell, with the classes no and yes.
    """

    probabilities: Floats
    predicted: Integers
    logits: Floats | None
    """They are kept if the file gave them, because a tiny probability would round to 0."""

    def at(self, classes: Integers) -> Floats:
        """Return each row's probability of its entry of `classes`."""
        values, rows = self.probabilities, np.arange(len(classes))
        if values.flags.f_contiguous:  # A flat index is three times as fast.
            return values.T.take(classes * len(rows) + rows).astype(np.float64, copy=False)
        return values[rows, classes].astype(np.float64, copy=False)

    def losses(self, targets: Targets) -> Floats:
        """Return each row's loss in nats, or each class's in each row if `targets` are soft."""
        if self.logits is None:
            losses = crossent.information(
                self.probabilities if targets.ndim == 2 else self.at(targets)
            )
        elif targets.ndim == 2:
            losses = -crossent.log_softmax(self.logits)
        else:
            losses = crossent.softmax_cross_entropy(self.logits, targets, reduction="none")
        return np.asarray(losses, np.float64)

    def binary_losses(self, shares: Floats) -> Floats:
        """Return each row's loss in nats for two classes, given the second's `shares`."""
        if self.logits is None:
            both = np.column_stack([1 - shares, shares])
            return np.asarray(crossent.cross_entropy(both, self.probabilities))
        log_odds = self.logits[:, 1] - self.logits[:, 0]
        return np.asarray(crossent.sigmoid_cross_entropy(log_odds, shares, reduction="none"))


class ScoreReader:
    """Reads a block's scores, or raises an error that names the first row that cannot be scored."""

    def __init__(self, reading: Reading) -> None:
        self._table, self._layout, self._kind = reading.table, reading.layout, reading.kind
        self._may_be_multi_label = reading.labels.are_distributions
        self._total = 100 if reading.kind == "percent" else 1
        self._tolerance = sum_tolerance(first_rows(self._layout.columns) / self._total)
        self.renormalized = 0

    def __call__(
        self, block: TableBlock, kept: slice | Integers, classes: Integers | None
    ) -> BlockScores:
        """Return the scores of the rows `kept`.

        For a single column of top-1 confidences, `classes` says which class each row's score is
        for.
        """
        columns = [block.numbers[column] for column in self._layout.columns]
        # Each class is contiguous in memory, which is how NumPy reduces few classes fastest.
        given = (columns[0] if columns[0].ndim == 2 else np.stack(columns).T)[kept]
        values = given if self._total == 1 else given / self._total
        with np.errstate(all="ignore"):
            if self._layout.is_true_class:  # The label is class 0, and all the rest are class 1.
                values = self._two_classes(values[:, 0].astype(np.float64)).T
            elif self._layout.is_multi_label:  # Each cell becomes a row of no and yes.
                values = self._two_classes(values.astype(np.float64).ravel())[::-1].T.copy("F")
            elif (positive := self._layout.positive) is not None:
                pair = self._two_classes(values[:, 0].astype(np.float64))
                is_first = (positive if classes is None else classes[kept]) == 0
                values = np.where(is_first, pair, pair[::-1]).T
            is_log = self._kind in ("logit", "log-probability")
            scores, valid = self._logits(values) if is_log else self._probabilities(values)
        if not valid.all():
            row = int(valid.reshape(len(given), -1).all(axis=1).argmin())
            self._raise_for_row(given[row], block.start + int(np.arange(block.size)[kept][row]))
        return scores

    def _two_classes(self, own: Floats) -> Floats:
        """Return `[2, rows]`: one class's scores, and then those that follow for the other."""
        if self._kind == "logit":  # This has the softmax of (z, 0), and also allows z = inf.
            return np.stack([np.minimum(own, 0), np.minimum(-own, 0)])
        if self._kind == "log-probability":
            own = np.where(own > RANGE_TOLERANCE, np.nan, np.minimum(own, 0))
            return np.stack([own, np.log(-np.expm1(own))])
        return np.stack([own, 1 - own])

    def _logits(self, values: Floats) -> tuple[BlockScores, np.ndarray]:
        """Return the scores for these logits, and which rows are valid."""
        top = _top_classes(values)
        peaks = values[np.arange(len(values)), top]
        return BlockScores(crossent.softmax(values), top, values), np.isfinite(peaks)

    def _probabilities(self, values: Floats) -> tuple[BlockScores, np.ndarray]:
        """Return these probabilities as scores, rescaled to sum to 1, and which rows are valid."""
        valid = np.True_
        if not values.min() >= 0:
            valid, values = values.min(axis=1) >= -RANGE_TOLERANCE, np.maximum(values, 0)
        sums = values.sum(axis=1, dtype=np.float64)
        errors = abs(sums - 1)
        self.renormalized += int(np.count_nonzero(errors > _NOISE))
        values = values / sums[:, None]
        return BlockScores(values, _top_classes(values), None), valid & (errors <= self._tolerance)

    def _raise_for_row(self, values: Floats, row: int) -> NoReturn:
        """Raise the error that explains why the table's `row`, with its `values`, is invalid."""
        where, columns = self._table.locate(row), self._layout.columns
        bad = np.isnan(values) | (values == np.inf)
        if bad.any():
            column = columns[0] if columns[0].is_list else columns[int(bad.argmax())]
            cell = self._table.cell(column, row)
            wanted = f"a list of {len(values)} numbers" if column.is_list else "a finite number"
            problem = f"holds {cell[:80]!r}, which is not {wanted}" if cell else "is empty"
            raise ValueError(f"{where}: {column.name!r} {problem}")
        if self._kind == "logit" or (self._kind == "log-probability" and values.max() == -np.inf):
            raise ValueError(f"{where}: every logit is -inf")
        question = _not_probabilities(where, self._layout, values, self._kind)
        if self._may_be_multi_label and abs(values - 0.5).max() <= 0.5:
            question = QuestionError(question.problem, MULTI_LABEL, *question.choices)
        raise question


def _not_probabilities(where: str, layout: Layout, row: Floats, kind: ScoreKind) -> QuestionError:
    """Say what is wrong with a row, and offer only those kinds that the first rows bear out."""
    names = quoted_list(names_of(layout.columns))
    if kind == "log-probability":
        return QuestionError(
            f"{where}: {row.max():g} in {names} is above 0, so it is no log-probability"
        )
    noun, total = ("percentage", 100) if kind == "percent" else ("probability", 1)
    out_of_range = row[abs(row / total - 0.5) > 0.5 + RANGE_TOLERANCE]
    if out_of_range.size:
        problem = f"{where}: {out_of_range[0]:g} in {names} is not a {noun}"
    else:
        problem = f"{where}: {names} sum to {row.sum():.6g}, which rounding does not explain"

    head = first_rows(layout.columns)
    head = head[~np.isnan(head).any(axis=1)]
    # Counts of votes, say, have the same sum in every row, and it is neither 1 nor 100.
    first_sum = head[:1].sum()
    is_other_total = first_sum > 1.5 and abs(first_sum - 100) > 2
    if is_other_total and len(head) > 2 and rows_sum_to(head, first_sum, 1e-6):
        advice = f"The first rows all sum to {first_sum:g}: divide them by that"
        return QuestionError(f"{problem}. {advice}")

    # A few values out of range, or many just beyond it, are damage and no other kind of score.
    is_row_outside = ((head < -RANGE_TOLERANCE) | (head > 1.1)).any(axis=1)
    if kind == "percent" or not len(head) or is_row_outside.mean() <= 0.1:
        may_be_wrong_columns = len(layout.columns) > 1 and not out_of_range.size
        name_columns = choice("to name one model's columns, with every class's", prob=...)
        return QuestionError(problem, name_columns if may_be_wrong_columns else None)

    percent = choice("for percentages", kind="percent")
    logits = choice("for logits or log-probabilities", logits=True)
    if len(row) > 1 and not layout.is_multi_label:
        return QuestionError(problem, percent if rows_sum_to(head, 100) else logits)
    if abs(head - 50).max() > 50:
        return QuestionError(problem, logits)
    # Scores from 0 to 10 could be either, while larger ones are unlikely log-odds.
    return QuestionError(problem, None if head.max() > 10 else logits, percent)


def _top_classes(values: Floats) -> Integers:
    """Return the `argmax` of each row, where a NaN counts as largest."""
    width = values.shape[1]
    if not values.flags.f_contiguous or width > 255:
        return np.asarray(values.argmax(axis=1))
    # NumPy's `argmax` goes row by row, and going class by class is six times as fast. Counting
    # from the end lets `max` find the first of several equal classes.
    is_largest = (values.max(axis=1) == values.T) | np.isnan(values.T)
    from_end = np.arange(width, 0, -1, dtype=np.uint8)[:, None]
    return np.asarray(width - (is_largest * from_end).max(axis=0), np.intp)


def sum_tolerance(head: Floats) -> float:
    """Return how far from 1 a sum may be, given the decimals to which `head` is rounded."""
    values = head[abs(head) <= 1]
    for decimals in range(2, 7):
        if np.allclose(values, values.round(decimals), rtol=1e-7, atol=0):
            rounding = head.shape[1] * 0.5 * 10.0**-decimals
            return float(np.clip(rounding, _SMALLEST_TOLERANCE, LARGEST_ROUNDING)) + _NOISE
    return _SMALLEST_TOLERANCE
