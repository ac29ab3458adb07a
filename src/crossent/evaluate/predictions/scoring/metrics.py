"""Adds up blocks of rows into every figure that the report gives for one model."""

import math

import numpy as np

import crossent
from crossent.evaluate.predictions.decide.layout import Layout, names_of
from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.report import (
    Calibration,
    CalibrationBin,
    Score,
    SubsetScore,
    Temperature,
    WorstRow,
    ZeroProbability,
)
from crossent.evaluate.predictions.scoring.loss_sums import LossSums
from crossent.evaluate.predictions.scoring.rows import RowBlock, RowReader
from crossent.evaluate.predictions.scoring.scores import BlockScores, Targets
from crossent.evaluate.predictions.scoring.temperature import TemperatureSample
from crossent.evaluate.tables.cells import Floats, Integers, text_of
from crossent.evaluate.tables.names import as_number

_BINS = 10
_MOST_ZERO_ROWS = 100


class Metrics:
    """The running sums of one model. `add` takes each block, and `report` gives the `Score`.

    `worst` is how many of the rows with the highest loss to keep, and `base` sets the unit.
    """

    def __init__(self, reading: Reading, worst: int, base: float) -> None:
        self._reading, self._names = reading, reading.layout.classes
        self._base, self._nats_per_unit, self._worst_count = base, math.log(base), worst
        self._epsilon = min(column.epsilon for column in reading.layout.columns)
        self._all, self._classes, self._groups = LossSums(1), LossSums(len(self._names)), LossSums()
        width, expected = len(self._names), reading.table.expected_rows
        self._is_yes_or_no = width == 2 or reading.layout.is_multi_label
        self._temperature_sample = TemperatureSample(max(width, 1), expected)
        if reading.layout.is_multi_label:
            self._temperature_sample = TemperatureSample(2, expected and expected * width)
        self._yes_weights = np.zeros(width)
        """For multi-label data, the weight of the rows to which each label applies."""
        self._bins = np.zeros((3, _BINS))
        """Each calibration bin's sums of weights, predicted probabilities and outcomes."""
        self._brier = self._clipped_loss = 0.0
        self._zero_count, self._zero_rows = 0, list[int]()
        self._worst: list[WorstRow] = []

    def add(self, rows: RowBlock) -> Floats:
        """Count a block, and return its rows' losses in nats."""
        scores, targets, weights = rows.scores, rows.targets, rows.weights
        if self._reading.layout.is_true_class:
            return self._add_true_class(rows)
        if self._reading.layout.is_multi_label:
            return self._add_multi_label(rows)
        p, losses = scores.probabilities, scores.losses(targets)
        if targets.ndim == 1:
            correct = scores.predicted == targets
            self._classes.add(targets, losses, correct, weights)
            clipped = self._clip(losses)
            # This is the squared distance from the one-hot label, multiplied out.
            errors = np.einsum("ij,ij->i", p, p, dtype=np.float64) - 2 * scores.at(targets) + 1
        else:
            # A soft label counts as one row for each of its classes, weighted by that share.
            row_indices, classes = np.nonzero(targets)
            shares, each = targets[row_indices, classes], losses[row_indices, classes]
            is_right = scores.predicted[row_indices] == classes
            row_weights = None if weights is None else weights[row_indices]
            self._classes.add(classes, each, is_right, row_weights, shares)
            losses, clipped, correct = (
                np.asarray(np.bincount(row_indices, shares * x), np.float64)
                for x in (each, self._clip(each), is_right)
            )
            errors = np.square(p - targets).sum(axis=1)

        self._add_losses(rows, losses, clipped, correct)
        self._brier += float(_weighted(errors, weights).sum())
        if not self._zero_count:  # No temperature can mend an infinite loss.
            self._temperature_sample.add(rows)
        self._add_calibration(rows, correct)
        return losses

    def _add_true_class(self, rows: RowBlock) -> Floats:
        """Count rows that have only their label's probability, which the scores hold as class 0."""
        losses = rows.scores.losses(np.zeros_like(rows.targets))
        unknown = np.full(len(losses), np.nan)
        self._classes.add(rows.targets, losses, unknown, rows.weights)
        self._add_losses(rows, losses, self._clip(losses), unknown)
        return losses

    def _add_multi_label(self, rows: RowBlock) -> Floats:
        """Count each known cell as a prediction of two classes. A row's loss is its cells' mean."""
        known = np.flatnonzero(~np.isnan(rows.targets))
        row_indices, labels = np.divmod(known, len(self._names))
        sizes, shares = np.bincount(row_indices), rows.targets.ravel()[known]
        scores = BlockScores(*(None if part is None else part[known] for part in rows.scores))  # type: ignore[arg-type]
        weights = _weighted(1 / sizes, rows.weights)[row_indices]
        each = scores.binary_losses(shares)
        correct = np.where(scores.predicted == 1, shares, 1 - shares)
        self._classes.add(labels, each, correct, weights)
        self._yes_weights += np.bincount(labels, weights * shares, len(self._names))
        losses, clipped, row_correct = (
            np.bincount(row_indices, values) / sizes for values in (each, self._clip(each), correct)
        )
        self._add_losses(rows, losses, clipped, row_correct)
        # Both classes have this error, and `report` halves the Brier score of two classes.
        self._brier += 2 * float(weights @ np.square(scores.probabilities[:, 1] - shares))
        cells = RowBlock(
            row_indices, None, scores, np.column_stack([1 - shares, shares]), weights, None
        )
        if not self._zero_count:
            self._temperature_sample.add(cells)
        self._add_calibration(cells, correct)
        return losses

    def _baseline(self) -> float:
        """Return the loss of always predicting the frequency of each class, or of each label."""
        weights = self._classes.weights
        if not self._reading.layout.is_multi_label:
            return float(crossent.entropy(weights, normalize=True, base=self._base))
        counts = np.column_stack([self._yes_weights, (weights - self._yes_weights).clip(0)])
        each = crossent.entropy(counts[weights > 0], normalize=True, base=self._base)
        return float(np.average(each, weights=weights[weights > 0]))

    def _add_losses(
        self, rows: RowBlock, losses: Floats, clipped: Floats, correct: np.ndarray
    ) -> None:
        """Count each row's loss to the overall mean, its group, the infinite rows and the worst."""
        self._all.add(None, losses, correct, rows.weights)
        if rows.groups is not None:
            self._groups.add(rows.groups, losses, correct, rows.weights)
        self._clipped_loss += float(_weighted(clipped, rows.weights).sum())
        if losses.max() == math.inf:
            zeros = rows.indices[losses == math.inf] + 1
            self._zero_count += len(zeros)
            self._zero_rows += zeros[: _MOST_ZERO_ROWS - len(self._zero_rows)].tolist()
        self._add_worst(rows, losses)

    def _clip(self, losses: Floats) -> Floats:
        """Return the losses as scikit-learn has them, with probabilities kept off 0 and 1."""
        return losses.clip(-math.log1p(-self._epsilon), -math.log(self._epsilon))

    def _add_calibration(self, rows: RowBlock, happened: np.ndarray) -> None:
        """Bin the positive class's probability, or the top class's with whether it `happened`."""
        if self._is_yes_or_no:
            probability = rows.scores.probabilities[:, 1]
            happened = rows.targets if rows.targets.ndim == 1 else rows.targets[:, 1]
        else:
            probability = rows.scores.at(rows.scores.predicted)
        # The nudge keeps 0.3 in its own bin after a division by the row's sum.
        bins = np.minimum(probability * _BINS + 1e-9, _BINS - 1).astype(np.intp)
        terms = rows.weights, *(_weighted(x, rows.weights) for x in (probability, happened))
        self._bins += [np.bincount(bins, term, _BINS) for term in terms]

    def _add_worst(self, rows: RowBlock, losses: Floats) -> None:
        if not (wanted := self._worst_count):
            return
        lowest_kept = self._worst[-1].loss if len(self._worst) == wanted else -math.inf
        row_indices = np.flatnonzero(losses / self._nats_per_unit > lowest_kept)
        row_indices = row_indices[np.argsort(-losses[row_indices], kind="stable")[:wanted]]
        labels, predicted_names = row_classes(rows, self._reading.layout, row_indices)
        for index, row_index in enumerate(row_indices.tolist()):
            row, loss = int(rows.indices[row_index]) + 1, float(losses[row_index])
            key = None if rows.ids is None else text_of(rows.ids[row_index].as_py())
            label, guess = (names[index] if names else None for names in (labels, predicted_names))
            self._worst.append(
                WorstRow(row, key, label, guess, math.exp(-loss), loss / self._nats_per_unit)
            )
        self._worst = sorted(self._worst, key=lambda row: -row.loss)[:wanted]

    def report(self, reader: RowReader, with_bins: bool) -> Score:
        """Return the result, once `reader` has given all its rows."""
        reading, layout, names = self._reading, self._reading.layout, self._names
        overall, weight = self._all.subset(0, "", self._nats_per_unit), float(self._all.weights[0])
        if overall.cross_entropy is None:
            raise ValueError(f"{reading.table.name}: every row is ignored or has weight 0")
        classes, temperature, zeros = self._classes.subsets(names, self._nats_per_unit), None, None
        cells = sum(part.rows for part in classes) if layout.is_multi_label else overall.rows
        if self._zero_count:
            clipped = self._clipped_loss / self._nats_per_unit / weight
            zeros = ZeroProbability(self._zero_count, self._zero_rows, clipped, self._epsilon)
        elif fit := self._temperature_sample.fit():
            best = max(overall.cross_entropy - fit.saved / self._nats_per_unit, 0.0)
            temperature = Temperature(fit.value, best, round(fit.rows / cells * overall.rows))
        error = float(abs(self._bins[1] - self._bins[2]).sum()) / weight
        bins = [
            CalibrationBin(round(size / weight * overall.rows), predicted / size, observed / size)
            for size, predicted, observed in self._bins.T.tolist()
            if size
        ]
        binned_class = names[1] if len(names) == 2 else None
        calibration = Calibration("a label" if layout.is_multi_label else binned_class, bins, error)
        brier = max(self._brier, 0) / weight / (2 if self._is_yes_or_no else 1)
        has_all_classes = not layout.is_true_class
        mapping: dict[str, str | list[str]] = {layout.columns[0].name: names}
        if len(layout.columns) > 1:
            mapping = dict(zip(names_of(layout.columns), names, strict=True))
        elif layout.positive is not None and not (reading.predicted or reading.correct):
            mapping = {layout.columns[0].name: names[layout.positive]}
        return Score(
            rows=int(overall.rows),
            cross_entropy=overall.cross_entropy,
            interval=overall.interval,
            baseline=self._baseline() if names else None,
            accuracy=overall.accuracy,
            brier=brier if has_all_classes else None,
            calibration_error=error if has_all_classes else None,
            classes=classes,
            worst=self._worst,
            temperature=temperature,
            zero_probability=zeros,
            calibration=calibration if with_bins and has_all_classes else None,
            groups=sorted_groups(self._groups.subsets(reader.group_names, self._nats_per_unit))
            or None,
            label=",".join(names_of(reading.labels.columns)),
            joined_on=reading.pairing.on,
            logits=reading.kind in ("logit", "log-probability"),
            kind=reading.kind if has_all_classes else "true-class",
            predicted=reading.predicted.name if reading.predicted else None,
            correct=reading.correct.name if reading.correct else None,
            class_column=None,
            multi_label=layout.is_multi_label,
            weight=reading.weight.name if reading.weight else None,
            mapping=mapping,
            left_out=[column.name for column in reading.unused],
            renormalized_rows=reader.scores.renormalized,
            ignored_rows=reader.ignored,
        )


def row_classes(
    rows: RowBlock, layout: Layout, chosen: Integers | slice
) -> tuple[list[str] | None, list[str] | None]:
    """Return the labels and predicted classes of the `chosen` rows, each `None` if unknown."""
    if layout.is_multi_label:
        predicted = rows.scores.predicted.reshape(rows.targets.shape)
        names = np.array(layout.classes)
        truth, predicted_names = (
            [", ".join(names[row]) for row in shares[chosen] > 0.5]
            for shares in (rows.targets, predicted)
        )
        return truth, predicted_names
    labels = _class_names(rows.targets[chosen], layout.classes) if layout.classes else None
    if layout.is_true_class:
        return labels, None
    return labels, _class_names(rows.scores.predicted[chosen], layout.classes)


def _class_names(targets: Targets, names: list[str]) -> list[str]:
    """Return each row's class. A soft label gives its largest, or its value if they are 0 and 1."""
    if targets.ndim == 2 and names == ["0", "1"]:
        return [f"{share:g}" for share in targets[:, 1].tolist()]
    classes = targets if targets.ndim == 1 else targets.argmax(axis=1)
    return [names[index] for index in classes.tolist()]


def sorted_groups(groups: list[SubsetScore]) -> list[SubsetScore]:
    """Return the groups that have rows, sorted: numbers by their value, and then names."""

    def sort_key(part: SubsetScore) -> tuple[bool, float, str]:
        number = as_number(part.name)
        return number is None, number or 0.0, part.name

    return sorted((group for group in groups if group.rows), key=sort_key)


def _weighted(values: np.ndarray, weights: Floats | None) -> np.ndarray:
    return values if weights is None else values * weights
