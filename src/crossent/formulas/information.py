"""-log p, element by element."""

import math
from collections.abc import Callable

from crossent.formulas.operands import UNIT, Array, Kind, Measure, Operand, ValueType
from crossent.formulas.scopes import Element
from crossent.formulas.statistics import Sum

PROBABILITIES = Operand("probabilities", Kind.FULL, is_primary=True)

_OUT_OF_RANGE_COUNT = Sum(
    "out_of_range_count", term=lambda at: (at[PROBABILITIES] < 0.0) | (at[PROBABILITIES] > 1.0)
)
NOT_A_PROBABILITY = Measure(
    "not_a_probability",
    Kind.PER_ROW,
    ValueType.FLAG,
    value=lambda row: row[_OUT_OF_RANGE_COUNT] > 0.0,
)


def _nonzero_and_validity(at: Element) -> tuple[Array, Array]:
    """The probability with 1 in place of 0; and a factor of 1, or of NaN if it is out of range."""
    xp, p = at.xp, at[PROBABILITIES]
    validity = xp.where((p >= 0.0) & (p <= 1.0), at.row.tile.ones(), math.nan)
    return xp.where(p == 0.0, 1.0, p), validity


def _information(name: str, log: Callable[[Element, Array], Array], per_nat: float) -> Measure:
    """Declare the measure for one logarithm. `per_nat` is one nat in that logarithm's unit."""

    def value(at: Element) -> Array:
        p, validity = _nonzero_and_validity(at)
        # Subtracting keeps a certain outcome's 0 from being -0.
        found = at.xp.where(at[PROBABILITIES] == 0.0, math.inf, (0.0 - log(at, p)) * validity)
        return at.times(UNIT, found)

    def backward(at: Element) -> Array:
        p, validity = _nonzero_and_validity(at)
        derivative = at.xp.where(at[PROBABILITIES] == 0.0, 0.0, validity * -per_nat / p)
        return at.times(UNIT, derivative) * at[measure.gradient]

    measure = Measure(
        name, Kind.FULL, like=PROBABILITIES, value=value, derivatives={PROBABILITIES: backward}
    )
    return measure


INFORMATION = _information("information", lambda at, p: at.xp.log(p), 1.0)
BITS = _information("bits", lambda at, p: at.xp.log2(p), 1 / math.log(2))
"""For base 2. It is exact for powers of two, which a product with `1 / ln 2` is not."""
