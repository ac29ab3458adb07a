"""A block's predictions: checked, and turned into each row's loss."""

from typing import NamedTuple, NoReturn

import numpy as np

import crossent
from crossent.evaluate.predictions.layout import LARGEST_ROUNDING, Layout, first_rows
from crossent.evaluate.predictions.names import listing
from crossent.evaluate.predictions.sources.base import Block, Floats, Integers, Source

# Three significant digits, or bfloat16, can move a sum this far.
_SMALLEST_TOLERANCE = 5e-3
# A sum that is closer to 1 than this is not counted as rounded: float32 alone does that.
_NOISE = 1e-6


class Scores(NamedTuple):
    """Logits or probabilities as `[rows, classes]`, and each row's largest class."""

    values: Floats
    predicted: Integers
    sums: Floats | None
    """By which probabilities are still to be divided; `None` for logits."""

    def losses(self, classes: Integers) -> Floats:
        """Each row's loss in nats, had its label been its entry of `classes`."""
        if self.sums is None:
            losses = crossent.softmax_cross_entropy(self.values, classes, reduction="none")
        else:
            losses = crossent.information(self.values[np.arange(len(classes)), classes] / self.sums)
        return np.asarray(losses, np.float64)


class ScoreReader:
    """Gives a block's scores, or an error that names the first row that cannot be scored."""

    def __init__(self, source: Source, layout: Layout, logits: bool) -> None:
        self._source, self._layout, self._logits = source, layout, logits
        self._tolerance = _sum_tolerance(first_rows(layout.columns))
        self.renormalized = 0

    def __call__(self, block: Block, kept: Integers | None) -> Scores:
        """The scores of the rows `kept`, or of all."""
        columns = [block.numbers[column] for column in self._layout.columns]
        # Class by class in memory, which is how NumPy reduces few classes fastest.
        values = columns[0] if columns[0].ndim == 2 else np.stack(columns).T
        if kept is not None:
            values = values[kept]
        scores, valid = self._as_logits(values) if self._logits else self._as_probabilities(values)
        if not valid.all():
            row = int(valid.argmin())
            self._refuse(values[row], block.start + (row if kept is None else int(kept[row])))
        return scores

    def _as_logits(self, values: Floats) -> tuple[Scores, np.ndarray]:
        if self._layout.positive is not None:
            # The same softmax as (0, z), and it allows z = inf.
            values = self._two_classes(np.minimum(values, 0), np.minimum(-values, 0))
        stats = _row_stats(values)
        return Scores(values, stats.argmax, None), np.isfinite(stats.logsumexp)

    def _as_probabilities(self, values: Floats) -> tuple[Scores, np.ndarray]:
        if self._layout.positive is not None:
            values = self._two_classes(values, 1 - values.astype(np.float64))
        with np.errstate(invalid="ignore", over="ignore"):
            sums = values.sum(axis=1, dtype=np.float64)
        errors = abs(sums - 1)
        self.renormalized += int(np.count_nonzero(errors > _NOISE))
        valid = errors <= self._tolerance
        if not values.min() >= 0:
            valid &= values.min(axis=1) >= 0
        return Scores(values, _row_stats(values).argmax, sums), valid

    def _two_classes(self, positive: Floats, negative: Floats) -> Floats:
        pair = (negative, positive) if self._layout.positive else (positive, negative)
        return np.stack(pair)[:, :, 0].T

    def _refuse(self, values: Floats, row: int) -> NoReturn:
        where, columns = self._source.at(row), self._layout.columns
        bad = np.isnan(values) | (values == np.inf)
        if bad.any():
            column = columns[0] if columns[0].is_list else columns[int(bad.argmax())]
            cell = self._source.cell(column, row)
            wanted = f"a list of {len(values)} numbers" if column.is_list else "a finite number"
            problem = f"holds {cell[:80]!r}, which is not {wanted}" if cell else "is empty"
            raise ValueError(f"{where}: {column.name!r} {problem}")
        if self._logits:
            raise ValueError(f"{where}: every logit is -inf")

        names, total = listing(column.name for column in columns), float(values.sum())
        outside = values[(values < 0) | (values > 1)]
        if values.min() >= 0 and abs(total - 100) <= 100 * LARGEST_ROUNDING and len(values) > 1:
            raise ValueError(f"{where}: {names} sum to {total:g}; divide percentages by 100")
        if outside.size:
            raise ValueError(
                f"{where}: {outside[0]:g} in {names} is not a probability; "
                "for logits or log-probabilities, pass --logits"
            )
        raise ValueError(
            f"{where}: the probabilities in {names} sum to {total:.6g}, which rounding does not "
            "explain; name every class's column with --prob, or pass --logits if they are logits"
        )


def _row_stats(values: Floats) -> crossent.TokenStats:
    """Its `argmax` is several times faster than NumPy's over few classes."""
    return crossent.token_stats(values, np.zeros(len(values), np.int64))


def _sum_tolerance(head: Floats) -> float:
    """How far from 1 a sum may be, given the decimals to which the first rows are rounded."""
    values = head[abs(head) <= 1]
    for decimals in range(2, 7):
        if np.allclose(values, values.round(decimals), rtol=1e-7, atol=0):
            rounding = head.shape[1] * 0.5 * 10.0**-decimals
            return float(np.clip(rounding, _SMALLEST_TOLERANCE, LARGEST_ROUNDING)) + _NOISE
    return _SMALLEST_TOLERANCE
