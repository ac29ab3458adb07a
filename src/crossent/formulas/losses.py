"""The loss of one row, as a weighted sum of measures.

Row weights, class weights, smoothing and z-loss are coefficients of measures. The same coefficients
are the derivatives, so the loss and its gradient cannot disagree about an option.
"""

import math
from dataclasses import dataclass

from crossent.formulas.arithmetic import derivative_by_weight, weighted
from crossent.formulas.focal import FOCAL_FACTOR
from crossent.formulas.measures import (
    LOGSUMEXP_SQUARED,
    SOFT_SURPRISAL,
    UNIFORM_SURPRISAL,
)
from crossent.formulas.operands import (
    SMOOTHING,
    WEIGHTS,
    Z_LOSS,
    Array,
    Formula,
    Kind,
    Measure,
    Operand,
    declared_once,
)
from crossent.formulas.rows import LABEL_WEIGHT, weighs_labels
from crossent.formulas.scopes import Row


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UnweightedLoss(Measure):
    """A row's loss before its row weight. `kernels/derivatives.py` looks for it by this type."""


@declared_once
def row_loss(
    surprisal: Measure | None, *, smoothed: bool = False, z_loss: bool = False, focal: bool = False
) -> Measure:
    """Declare the loss of one row with some options on, times the row's weight.

    `surprisal` is the cross-entropy of the target, hard or soft. It is None where label smoothing
    of 1 has left nothing of the target.
    """

    def kept(row: Row, value: Array) -> Array:
        """The share of a value that smoothing leaves to the target."""
        return value * (1.0 - row[SMOOTHING]) if smoothed else value

    coefficients: dict[Operand, Formula] = {}
    derivatives: dict[Operand, Formula] = {}
    if surprisal is not None:
        coefficients[surprisal] = lambda row: kept(
            row, row[LABEL_WEIGHT] if weighs_labels(row) else 1.0
        )
    if surprisal is not None and surprisal is not SOFT_SURPRISAL:
        derivatives[LABEL_WEIGHT] = lambda row: kept(
            row, derivative_by_weight(row.xp, row[LABEL_WEIGHT], row[surprisal])
        )
    if smoothed:
        coefficients[UNIFORM_SURPRISAL] = lambda row: row[SMOOTHING]
    if z_loss and not focal:
        coefficients[LOGSUMEXP_SQUARED] = lambda row: row[Z_LOSS]

    def term(row: Row, measure: Operand) -> Array:
        if measure is surprisal and weighs_labels(row):
            # A class of weight 0 costs nothing, even where it is masked.
            return weighted(row.xp, coefficients[measure](row), row[measure])
        return row[measure] * coefficients[measure](row)

    def value(row: Row) -> Array:
        first, *others = (term(row, measure) for measure in coefficients)
        return sum(others, first)

    name = "_and_".join(measure.name for measure in coefficients)
    derivatives = coefficients | derivatives
    if not focal:
        cost = UnweightedLoss(f"cost_of_{name}", Kind.PER_ROW, value=value, derivatives=derivatives)
        return times_row_weight(f"loss_of_{name}", cost)
    if z_loss:
        name += "_beside_z_loss"
    plain = Measure(f"before_focal_{name}", Kind.PER_ROW, value=value, derivatives=derivatives)
    return times_row_weight(
        f"focal_loss_of_{name}", _with_focal_factor(f"focal_cost_of_{name}", plain, z_loss)
    )


def _with_focal_factor(name: str, plain: Measure, z_loss: bool) -> UnweightedLoss:
    """Multiply a loss by the focal factor, and then add any z-loss.

    The factor leaves the z-loss alone, as that must hold confident rows in check too.
    """

    def value(row: Row) -> Array:
        focal = row[plain] * row[FOCAL_FACTOR]
        return focal + row[LOGSUMEXP_SQUARED] * row[Z_LOSS] if z_loss else focal

    derivatives: dict[Operand, Formula] = {
        plain: lambda row: row[FOCAL_FACTOR],
        # A masked label costs inf, but its factor is a constant 1, and 0 * inf must not arise.
        FOCAL_FACTOR: lambda row: row.xp.where(row[plain] == math.inf, 0.0, row[plain]),
    }
    if z_loss:
        derivatives[LOGSUMEXP_SQUARED] = lambda row: row[Z_LOSS]
    return UnweightedLoss(name, Kind.PER_ROW, value=value, derivatives=derivatives)


def times_row_weight(name: str, measure: Measure) -> Measure:
    """A measure times its row's weight."""
    return Measure(
        name,
        Kind.PER_ROW,
        value=lambda row: row.times(WEIGHTS, row[measure]),
        derivatives={
            measure: lambda row: row.times(WEIGHTS, 1.0),
            WEIGHTS: lambda row: row[measure],
        },
    )
