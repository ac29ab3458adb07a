"""-log p, element by element."""

import math
from collections.abc import Callable

from crossent.formulas.operands import UNIT, Array, Holds, Kind, Measure, Operand
from crossent.formulas.scopes import At
from crossent.formulas.statistics import Sum

CHANCES = Operand("chances", Kind.FULL, leads=True)

_STRAYS = Sum("strays", term=lambda at: (at[CHANCES] < 0.0) | (at[CHANCES] > 1.0))
NO_PROBABILITY = Measure(
    "no_probability", Kind.PER_ROW, Holds.FLAG, value=lambda row: row[_STRAYS] > 0.0
)


def _possible(at: At) -> tuple[Array, Array]:
    """The probability with 1 for 0, and a factor that is NaN where it is no probability."""
    xp, p = at.xp, at[CHANCES]
    validity = xp.where((p >= 0.0) & (p <= 1.0), at.row.tile.ones(), math.nan)
    return xp.where(p == 0.0, 1.0, p), validity


def _information(name: str, log: Callable[[At, Array], Array], per_nat: float) -> Measure:
    def value(at: At) -> Array:
        p, validity = _possible(at)
        # Subtracting keeps a certain outcome's 0 from being -0.
        found = at.xp.where(at[CHANCES] == 0.0, math.inf, (0.0 - log(at, p)) * validity)
        return at.times(UNIT, found)

    def pulled_back(at: At) -> Array:
        p, validity = _possible(at)
        slope = at.xp.where(at[CHANCES] == 0.0, 0.0, validity * -per_nat / p)
        return at.times(UNIT, slope) * at[measure.gradient]

    measure = Measure(name, Kind.FULL, like=CHANCES, value=value, slopes={CHANCES: pulled_back})
    return measure


INFORMATION = _information("information", lambda at, p: at.xp.log(p), 1.0)
BITS = _information("bits", lambda at, p: at.xp.log2(p), 1 / math.log(2))
"""Exact for powers of two, as a product with 1 / ln 2 is not."""
