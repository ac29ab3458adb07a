"""A row of logits, transformed, and seen from its peak. A divergence has two: `P` and `Q`.

`logit_scale`, `softcap` and `temperature` reduce to two numbers, `scale` and `squeeze`:

    z = scale * tanh(squeeze * x)    with a soft cap
    z = scale * x                    without one

The scale is applied after the peak is subtracted, so a large common offset costs no digits.
"""

import math

from crossent.formulas.arithmetic import is_finite
from crossent.formulas.operands import (
    LOGITS,
    Q_LOGITS,
    Array,
    Kind,
    Measure,
    Operand,
)
from crossent.formulas.rows import unless_out_of_range
from crossent.formulas.scopes import At, Row, once, users
from crossent.formulas.statistics import Part, Peak, Sum
from crossent.formulas.tile import Namespace, Selectless

_UNDERFLOWN = -1e4  # Every exponential is 0 here, yet this times a gradient does not overflow.


def squashed(xp: Namespace, logits: Array, squeeze: Array | None) -> Array:
    """The part before the scale. Infinities pass, so a masked class stays masked."""
    if squeeze is None:
        return logits
    return xp.where(xp.abs(logits) >= math.inf, logits, xp.tanh(logits * squeeze))


class Side:
    def __init__(self, prefix: str, logits: Operand) -> None:
        self.logits = logits
        self.scale = Operand(f"{prefix}scale", Kind.SCALAR)
        self.row_scale = Operand(f"{prefix}row_scale", Kind.PER_ROW)
        """In place of `scale`, where the temperature is an array."""
        self.squeeze = Operand(f"{prefix}squeeze", Kind.SCALAR)
        self.z = Measure(
            f"{prefix}z",
            Kind.FULL,
            like=logits,
            value=lambda at: self.stretch(at.row, self._squashed(at)),
            slopes={logits: self._through_transform, self.row_scale: self._by_scale},
        )
        self._pull = Sum(f"{prefix}pull_on_scale", term=self._pull_on_scale)
        self.peak = Peak(f"{prefix}peak", of=logits, masked=-math.inf)
        """The largest logit, before the transform."""
        self.rest = Sum(
            f"{prefix}rest", term=self._rest_terms, finish=self._rest_of_sums, move=self._moved_rest
        )
        """sum(exp(gap)) - 1. The peak's own 1 is never added, so a tiny rest keeps its digits."""

    # The transform

    def squash(self, row: Row, logits: Array) -> Array:
        return squashed(row.xp, logits, row.get(self.squeeze))

    def _scale(self, row: Row) -> Array | None:
        return row.get(self.row_scale if self.row_scale in row else self.scale)

    def stretch(self, row: Row, values: Array) -> Array:
        if self.row_scale not in row:
            return row.times(self.scale, values)
        # An infinity must not reach the derivative by the scale.
        xp, finite = row.xp, is_finite(row.xp, values)
        scale = xp.astype(row[self.row_scale], values.dtype)
        return xp.where(finite, xp.where(finite, values, 0.0) * scale, values)

    @once
    def _squashed(self, at: At) -> Array:
        return self.squash(at.row, at[self.logits])

    def _through_transform(self, at: At) -> Array:
        xp, gradient = at.xp, at[self.z.gradient]
        if self.squeeze not in at.row:
            return self.stretch(at.row, gradient)
        # 1 - tanh(u)**2 cancels where the cap bites; 4e / (1 + e)**2 with e = exp(-2|u|) does not.
        size = xp.abs(xp.where(at[self.logits] == -math.inf, 0.0, at[self.logits]))
        decay = xp.exp(size * (at[self.squeeze] * -2.0))
        slope = decay / ((1.0 + decay) * (1.0 + decay))
        return gradient * slope * (at[self.squeeze] * self._scale(at.row) * 4.0)

    def _pull_on_scale(self, at: At) -> Array:
        gap = self._squashed(at) - self._top(at.row)
        is_open = is_finite(at.xp, gap)
        return at.xp.where(is_open, at[self.z.gradient] * at.xp.where(is_open, gap, 0.0), 0.0)

    def _by_scale(self, row: Row) -> Array:
        """Measured from the peak, so that a common offset of the logits costs no digits."""
        found = row[self._pull]
        for measure in users(row.given)[self.z]:
            if measure.drift is not None:
                found = found + self._top(row) * measure.drift(row) * row[measure.gradient]
        return found

    # Distances from the peak

    @once
    def _top(self, row: Row) -> Array:
        """A finite stand-in for the peak keeps inf - inf out of a block that is wholly masked."""
        xp, peak, largest = row.xp, row[self.peak], float(row.xp.finfo(row.dtype).max)
        peak = xp.where(peak < largest, peak, largest)
        return self.squash(row, xp.where(peak > -largest, peak, -largest))

    def _exp(self, row: Row, squashed: Array) -> Array:
        return row.tile.exp(squashed, self._top(row), self._scale(row))

    @once
    def lift(self, row: Row) -> Array:
        return self._exp(row, self._top(row))

    @once
    def lifted(self, at: At) -> Array:
        """`lift * exp(gap)`."""
        return self._exp(at.row, self._squashed(at))

    @once
    def exp(self, at: At) -> Array:
        """`exp(gap)`, for a term in which the lift would not fit or not cancel."""
        return self.lifted(at) * (1.0 / self.lift(at.row))

    @once
    def gap(self, at: At) -> Array:
        """z - max(z)."""
        return self.stretch(at.row, self._squashed(at) - self._top(at.row))

    def finite_gap(self, at: At) -> Array:
        """The gap wherever its exponential is not 0."""
        return at.xp.where(self.gap(at) > _UNDERFLOWN, self.gap(at), _UNDERFLOWN)

    @once
    def at_peak(self, at: At) -> Array:
        return at[self.logits] == at[self.peak]

    def unlifted(self, row: Row, total: Array) -> Array:
        """A sum of lifted terms, without the lift."""
        return total * row.xp.astype(1.0 / self.lift(row), row.tile.wide)

    def _rest_terms(self, at: At) -> tuple[Array, Array]:
        tile = at.row.tile
        if isinstance(tile, Selectless) and self._scale(at.row) is None:
            return tile.rest_terms(at[self.logits], self._top(at.row))
        at_peak, lifted = self.at_peak(at), self.lifted(at)
        return at.xp.where(at_peak, 0.0, lifted), tile.count_term(at_peak, lifted)

    def _rest_of_sums(self, row: Row, others: Array, ties: Array) -> Array:
        return self.unlifted(row, others) + (ties - 1.0)

    # Merging

    @once
    def _distance(self, late: Part) -> tuple[Array, Array, Array]:
        """Whether the late part has the peak; how far the other trails; and `exp` of that."""
        xp, row, early = late.xp, late.row, late.other
        high, low = late[self.peak], early[self.peak]
        leads = high > low
        high, low = (
            xp.astype(self.squash(row, peak), late[self.rest].dtype)
            for peak in (xp.where(leads, high, low), xp.where(leads, low, high))
        )
        # Equal infinite peaks are level, not NaN apart.
        drop = xp.where(low == high, 0.0, self.stretch(row, low - high))
        if not row.tile.merges_with_own_exp:
            return leads, drop, xp.exp(drop)
        exp, scale = row.tile.exp, self._scale(row)
        return (
            leads,
            drop,
            xp.where(low == high, 1.0, exp(low, high, scale) / exp(high, high, scale)),
        )

    def _if_leading(self, part: Part, leading: Array, trailing: Array) -> Array:
        late_leads = self._distance(part if part.late else part.other)[0]
        return part.xp.where(
            late_leads, *((leading, trailing) if part.late else (trailing, leading))
        )

    def drop(self, part: Part) -> Array:
        """The gap of a part's peak, in the merged row."""
        return self._if_leading(part, 0.0, self._distance(part if part.late else part.other)[1])

    def shrink(self, part: Part) -> Array:
        """`exp(drop)`."""
        return self._if_leading(part, 1.0, self._distance(part if part.late else part.other)[2])

    def _moved_rest(self, part: Part) -> Array:
        shrink = self._distance(part if part.late else part.other)[2]
        return self._if_leading(part, part[self.rest], (1.0 + part[self.rest]) * shrink)

    # Probabilities

    @once
    def checked_rest(self, row: Row) -> Array:
        """NaN for a row with NaN or +inf, with nothing but -inf, or with a label out of range."""
        rest = row.xp.where(is_finite(row.xp, row[self.peak]), row[self.rest], math.nan)
        return unless_out_of_range(row, rest)

    @once
    def log_sum(self, row: Row) -> Array:
        """log(sum(exp(gap)))."""
        return row.xp.log1p(self.checked_rest(row))

    @once
    def peak_probability(self, row: Row) -> Array:
        return 1.0 / (1.0 + self.checked_rest(row))

    @once
    def _probability_of_lifted(self, row: Row) -> Array:
        return 1.0 / (self.lift(row) * (1.0 + self.checked_rest(row)))

    @once
    def probability(self, at: At) -> Array:
        return self.lifted(at) * self._probability_of_lifted(at.row)

    def probability_of(self, row: Row, logit: Array) -> Array:
        return self._exp(row, self.squash(row, logit)) * self._probability_of_lifted(row)

    def log_probability(self, at: At) -> Array:
        return self.gap(at) - self.log_sum(at.row)

    def excess(self, at: At, mass: Array, target: Array) -> Array:
        return self.excess_of(at.row, at[self.logits], self.probability(at), mass, target)

    def excess_of(self, row: Row, logit: Array, p: Array, mass: Array, target: Array) -> Array:
        """`mass * p - target`. Where p is near 1, it is formed from the other classes' sum."""
        xp, rest = row.xp, self.checked_rest(row)
        leads = logit == xp.where(rest < 1.0, row[self.peak], math.nan)
        near_one = (mass - target) - mass * (rest * self.peak_probability(row))
        return xp.where(leads, near_one, mass * p - target)


P, Q = Side("", LOGITS), Side("q_", Q_LOGITS)
