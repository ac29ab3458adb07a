"""Two models on the same rows."""

import math

import numpy as np

from crossent.evaluate.predictions.categories import Encoder
from crossent.evaluate.predictions.joining import Join
from crossent.evaluate.predictions.names import fold
from crossent.evaluate.predictions.report import Comparison, Score
from crossent.evaluate.predictions.sources.base import Column, Floats, Integers, Source
from crossent.evaluate.predictions.totals import interval


def compare(ours: Floats, theirs: Floats, other: Score, name: str, base: float) -> Comparison:
    """Pair two models' losses, given in nats. The rows' own difficulty cancels out."""
    with np.errstate(invalid="ignore"):  # inf - inf has no answer, and gives NaN
        differences = (ours - theirs) / math.log(base)
        total, squares = float(differences.sum()), float(np.einsum("i,i", differences, differences))
    return Comparison(
        file=name,
        cross_entropy=other.cross_entropy,
        accuracy=other.accuracy,
        difference=total / other.rows,
        interval=interval(other.rows, total, squares, lowest=-math.inf),
        rows_better=int(np.count_nonzero(ours < theirs)),
        rows_worse=int(np.count_nonzero(ours > theirs)),
        columns=list(other.mapping),
        joined_on=other.joined_on,
    )


def check_same_labels(other: Source, labels: Source, label: Column, join: Join) -> None:
    """If the other model's file has labels too, they must agree, or the rows are not paired."""
    column = other.find(label.name)
    if column is None or column.is_list or column.has_fractions != label.has_fractions:
        return
    codes: dict[str, int] = {}

    def read(source: Source, column: Column) -> Integers:
        encode = Encoder(lambda text, _: codes.setdefault(fold(text), len(codes)))
        blocks = source.read(texts=[column])
        return np.concatenate([encode(block.texts[column], block.start) for block in blocks])

    theirs, ours = read(other, column), read(labels, label)
    order = np.arange(len(ours)) if join.order is None else join.order
    if len(theirs) == len(ours) and (differing := np.flatnonzero(theirs != ours[order])).size:
        row = int(differing[0])
        raise ValueError(
            f"{other.at(row)}: the label is {other.cell(column, row)!r}, but {labels.name} has "
            f"{labels.cell(label, int(order[row]))!r}; if the rows are in another order, "
            "name their id with --on"
        )
