"""A few chosen classes of each row, and all the others as one.

The chosen logits are taken out and masked. What is left is its peak and its sum above that peak.
A row is then as good as one of K + 1 classes, whose log-softmax has every digit.
"""

import math

from crossent.formulas.measures import LOGSUMEXP
from crossent.formulas.operands import Array, Holds, Kind, Measure, Operand
from crossent.formulas.rows import unless_out_of_range
from crossent.formulas.scopes import Row
from crossent.formulas.sides import P

IDS = Operand("ids", Kind.PICKS, Holds.INDEX)
"""-1 is padding. Where `TOP_IDS` are wanted, only their number counts."""
TOP_IDS = Operand("top_ids", Kind.PICKS, Holds.INDEX)
"""The classes with the largest logits, largest first. These are not masked."""
PICKED = Operand("picked", Kind.PICKS)
"""The logits there, before their transform; -inf for padding."""


def _log_sum(row: Row) -> Array:
    is_empty = (row[P.peak] == -math.inf) & (row[P.rest] == row[P.rest])
    return unless_out_of_range(row, row.xp.where(is_empty, 0.0, P.log_sum(row)))


# They are used only in `transformed peak + log_sum`, so the second carries the slope of both.
PEAK = Measure("peak_logit", Kind.PER_ROW, value=lambda row: row[P.peak])
LOG_SUM = Measure(
    "log_sum", Kind.PER_ROW, value=_log_sum, slopes=LOGSUMEXP.slopes, steepest=lambda row: 1.0
)
