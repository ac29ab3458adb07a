"""Measures of a row that trainers log. They have no derivatives."""

import math

from crossent.formulas.measures import UNMASKED_COUNT
from crossent.formulas.operands import LOGITS, Array, Kind, Measure
from crossent.formulas.sides import P
from crossent.formulas.statistics import Part, Sum

# log(sum(p**2))


def _rescaled_squares(part: Part) -> Array:
    return part[_SQUARES] * P.rescale_factor(part) * P.rescale_factor(part)


_SQUARES = Sum("squares", term=lambda at: P.exp(at) * P.exp(at), rescale=_rescaled_squares)

LOG_COLLISION = Measure(
    "log_collision",
    Kind.PER_ROW,
    value=lambda row: row.xp.log(row[_SQUARES]) - 2.0 * P.log_sum(row),
)
"""The log of the chance that two draws give the same class."""


# The mean of the transformed logits that are not masked

_LOGIT_SUM = Sum("logit_sum", term=lambda at: at.xp.where(at[LOGITS] == -math.inf, 0.0, at[P.z]))

MEAN_LOGIT = Measure(
    "mean_logit", Kind.PER_ROW, value=lambda row: row[_LOGIT_SUM] / row[UNMASKED_COUNT]
)
