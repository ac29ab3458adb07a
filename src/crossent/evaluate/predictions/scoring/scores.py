"""A block's predictions: checked, and turned into each row's loss."""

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
from crossent.evaluate.tables.names import quoted_list
from crossent.evaluate.tables.table import TableBlock, first_rows

# Three significant digits, or bfloat16, can move a sum this far.
_SMALLEST_TOLERANCE = 5e-3
# A sum that is closer to 1 than this is not counted as rounded: float32 alone does that.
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
    """If they were given, since they keep the digits of a tiny probability."""

    def at(self, classes: Integers) -> Floats:
        """Each row's probability of its entry of `classes`."""
        values, rows = self.probabilities, np.arange(len(classes))
        if values.flags.f_contiguous:  # a flat index is three times as fast
            return values.T.take(classes * len(rows) + rows).astype(np.float64, copy=False)
        return values[rows, classes].astype(np.float64, copy=False)

    def losses(self, targets: Targets) -> Floats:
        """In nats: each row's for classes, and each class's in each row for shares."""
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
        """In nats, of two classes, where `shares` are those of the second."""
        if self.logits is None:
            both = np.column_stack([1 - shares, shares])
            return np.asarray(crossent.cross_entropy(both, self.probabilities))
        log_odds = self.logits[:, 1] - self.logits[:, 0]
        return np.asarray(crossent.sigmoid_cross_entropy(log_odds, shares, reduction="none"))


class ScoreReader:
    """Gives a block's scores, or an error that names the first row that cannot be scored."""

    def __init__(self, reading: Reading) -> None:
        self._table, self._layout, self._kind = reading.table, reading.layout, reading.kind
        self._may_be_multi_label = reading.labels.are_distributions
        self._whole = 100 if reading.kind == "percent" else 1
        self._tolerance = sum_tolerance(first_rows(self._layout.columns) / self._whole)
        self.renormalized = 0

    def __call__(
        self, block: TableBlock, kept: slice | Integers, classes: Integers | None
    ) -> BlockScores:
        """The scores of the rows `kept`. `classes` says whose score a single column holds."""
        columns = [block.numbers[column] for column in self._layout.columns]
        # Class by class in memory, which is how NumPy reduces few classes fastest.
        given = (columns[0] if columns[0].ndim == 2 else np.stack(columns).T)[kept]
        values = given if self._whole == 1 else given / self._whole
        with np.errstate(all="ignore"):
            if self._layout.is_true_class:  # The label's own score, and that of all the rest.
                values = self._two_classes(values[:, 0].astype(np.float64)).T
            elif self._layout.is_multi_label:
                values = self._two_classes(values.astype(np.float64).ravel())[::-1].T.copy("F")
            elif (positive := self._layout.positive) is not None:
                pair = self._two_classes(values[:, 0].astype(np.float64))
                is_first = (positive if classes is None else classes[kept]) == 0
                values = np.where(is_first, pair, pair[::-1]).T
            is_log = self._kind in ("logit", "log-probability")
            scores, valid = self._logits(values) if is_log else self._probabilities(values)
        if not valid.all():
            row = int(valid.reshape(len(given), -1).all(axis=1).argmin())
            self._refuse(given[row], block.start + int(np.arange(block.size)[kept][row]))
        return scores

    def _two_classes(self, own: Floats) -> Floats:
        """One class's scores, and the other's."""
        if self._kind == "logit":  # the same softmax as (z, 0), and it allows z = inf
            return np.stack([np.minimum(own, 0), np.minimum(-own, 0)])
        if self._kind == "log-probability":
            own = np.where(own > RANGE_TOLERANCE, np.nan, np.minimum(own, 0))
            return np.stack([own, np.log(-np.expm1(own))])
        return np.stack([own, 1 - own])

    def _logits(self, values: Floats) -> tuple[BlockScores, np.ndarray]:
        top = _top_classes(values)
        peaks = values[np.arange(len(values)), top]
        return BlockScores(crossent.softmax(values), top, values), np.isfinite(peaks)

    def _probabilities(self, values: Floats) -> tuple[BlockScores, np.ndarray]:
        valid = np.True_
        if not values.min() >= 0:
            valid, values = values.min(axis=1) >= -RANGE_TOLERANCE, np.maximum(values, 0)
        sums = values.sum(axis=1, dtype=np.float64)
        errors = abs(sums - 1)
        self.renormalized += int(np.count_nonzero(errors > _NOISE))
        values = values / sums[:, None]
        return BlockScores(values, _top_classes(values), None), valid & (errors <= self._tolerance)

    def _refuse(self, values: Floats, row: int) -> NoReturn:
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
    """Say what is wrong with a row, and offer only a kind that the first rows bear out."""
    names, head = quoted_list(names_of(layout.columns)), first_rows(layout.columns)
    head = head[~np.isnan(head).any(axis=1)]
    whole = 100 if kind == "percent" else 1
    if kind == "log-probability":
        return QuestionError(
            f"{where}: {row.max():g} in {names} is above 0, so it is no log-probability"
        )
    if (outside := row[abs(row / whole - 0.5) > 0.5 + RANGE_TOLERANCE]).size:
        problem = f"{where}: {outside[0]:g} in {names} is not a {kind.replace('cent', 'centage')}"
    else:
        problem = f"{where}: {names} sum to {row.sum():.6g}, which rounding does not explain"
    is_single = len(row) == 1 or layout.is_multi_label
    # A few values out of range, or many just beyond it, are damage and no other kind of score.
    is_usual = len(head) and np.mean(((head < -RANGE_TOLERANCE) | (head > 1.1)).any(axis=1)) > 0.1
    total = head[:1].sum()
    if total > 1.5 and abs(total - 100) > 2 and len(head) > 2 and rows_sum_to(head, total, 1e-6):
        return QuestionError(f"{problem}. The first rows all sum to {total:g}: divide them by that")
    if kind == "percent" or not is_usual:
        fix = choice("to name one model's columns, with every class's", prob=...)
        return QuestionError(problem, fix if layout.columns[1:] and not outside.size else None)
    could_be_percent = abs(head - 50).max() <= 50 if is_single else rows_sum_to(head, 100)
    percent = [choice("for percentages", kind="percent")] if could_be_percent else []
    if percent and (not is_single or head.max() > 10):
        return QuestionError(problem, *percent)
    return QuestionError(problem, choice("for logits or log-probabilities", logits=True), *percent)


def _top_classes(values: Floats) -> Integers:
    """`argmax` of each row, where a NaN counts as largest."""
    width = values.shape[1]
    if not values.flags.f_contiguous or width > 255:
        return np.asarray(values.argmax(axis=1))
    # NumPy's goes row by row. This goes class by class, six times as fast.
    is_largest = (values.max(axis=1) == values.T) | np.isnan(values.T)
    from_end = np.arange(width, 0, -1, dtype=np.uint8)[:, None]
    return np.asarray(width - (is_largest * from_end).max(axis=0), np.intp)


def sum_tolerance(head: Floats) -> float:
    """How far from 1 a sum may be, given the decimals to which the first rows are rounded."""
    values = head[abs(head) <= 1]
    for decimals in range(2, 7):
        if np.allclose(values, values.round(decimals), rtol=1e-7, atol=0):
            rounding = head.shape[1] * 0.5 * 10.0**-decimals
            return float(np.clip(rounding, _SMALLEST_TOLERANCE, LARGEST_ROUNDING)) + _NOISE
    return _SMALLEST_TOLERANCE
