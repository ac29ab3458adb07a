"""The softmax of a row of logits: the pieces from which every measure of logits is built.

Most measures use one row, `P`. A divergence compares two, `P` and `Q`: these are the *sides*.

First, `logit_scale`, `softcap` and `temperature` turn each logit x into z. The three options reduce
to two numbers, `scale = softcap / temperature` and `inverse_cap = logit_scale / softcap`:

    z = scale * tanh(inverse_cap * x)    with a soft cap
    z = scale * x                        without one, where scale = logit_scale / temperature

Then one sweep gathers two statistics of the row, from which the softmax follows:

    peak = max(x)
    gap  = z - max(z)            for each class; never positive, and 0 at the peak
    rest = sum(exp(gap)) - 1     the sum without the peak's own 1

    log_sum = log1p(rest)        p = exp(gap) / (1 + rest)        log p = gap - log_sum

The usual stable softmax keeps `1 + rest`. In float32 that rounds a `rest` of 1e-9 away, and with it
the whole loss of a confident prediction. The scale is applied only after the peak is subtracted, so
that a large shift of all the logits costs no digits either.

Methods here do not compute numbers at once: a back end calls them on its own arrays, or on symbolic
values that it then compiles. So they choose between values with `xp.where`. A Python `if` asks only
about the kernel: which options it has, as in `self.row_scale in row`, or what its back end prefers.
"""

import math
from typing import NamedTuple

from crossent.formulas.arithmetic import is_finite
from crossent.formulas.operands import LOGITS, Q_LOGITS, Array, Kind, Measure, Operand
from crossent.formulas.rows import unless_out_of_range
from crossent.formulas.scopes import Element, Row, cached, consumers
from crossent.formulas.statistics import Part, Peak, Sum
from crossent.formulas.tile import ArithmeticOnlyTile, Namespace

# Every exponential is 0 at this gap, yet its product with a gradient does not overflow.
_LOWEST_GAP = -1e4


def soft_capped(xp: Namespace, logits: Array, inverse_cap: Array | None) -> Array:
    """Return `tanh(inverse_cap * logits)`, or the logits if there is no cap.

    Infinities pass through, so that a masked class stays masked.
    """
    if inverse_cap is None:
        return logits
    return xp.where(xp.abs(logits) >= math.inf, logits, xp.tanh(logits * inverse_cap))


class _PeakComparison(NamedTuple):
    """How the peaks of two parts of a row differ."""

    late_is_higher: Array
    gap: Array
    """The lower peak less the higher, after the transform."""
    exp_gap: Array


class Side:
    """The operands and formulas of one row of logits. `prefix` starts the operands' names."""

    def __init__(self, prefix: str, logits: Operand) -> None:
        self.logits = logits
        self.scale = Operand(f"{prefix}scale", Kind.SCALAR)
        self.row_scale = Operand(f"{prefix}row_scale", Kind.PER_ROW)
        """Takes the place of `scale` where the temperature is an array, which may be learned.

        `arguments/temperature.py` divides by the temperature in the framework's own operations. So
        a kernel gives the gradient of this operand, and autograd takes it on to the temperature.
        """
        self.inverse_cap = Operand(f"{prefix}inverse_cap", Kind.SCALAR)
        self.z = Measure(
            f"{prefix}z",
            Kind.FULL,
            like=logits,
            value=lambda at: self.times_scale(at.row, self._capped(at)),
            derivatives={logits: self._logit_gradient, self.row_scale: self._scale_gradient},
        )
        """The transformed logits. Measures give their derivatives with respect to these, and the
        chain rule then applies the transform's own."""
        self._centred_sum = Sum(f"{prefix}centred_sum", term=self._centred_term)
        self.peak = Peak(f"{prefix}peak", of=logits, masked=-math.inf)
        """The largest logit, before the transform. The transform keeps the logits' order."""
        self.rest = Sum(
            f"{prefix}rest",
            term=self._rest_terms,
            finish=self._rest_from_sums,
            rescale=self._rescaled_rest,
        )
        """`sum(exp(gap)) - 1`. The peak's own 1 is never added, so a tiny rest keeps its digits."""

    # The transform from x to z, and its gradients

    def soft_cap(self, row: Row, logits: Array) -> Array:
        """The first step of the transform."""
        return soft_capped(row.xp, logits, row.get(self.inverse_cap))

    def times_scale(self, row: Row, values: Array) -> Array:
        """The second step of the transform."""
        if self.row_scale not in row:
            return row.times(self.scale, values)
        # The inner `where` keeps a masked logit's -inf out of the product. Otherwise autodiff would
        # compute 0 * inf for the scale's gradient, even though the outer one drops that product.
        xp = row.xp
        finite = is_finite(row.xp, values)
        scale = xp.astype(row[self.row_scale], values.dtype)
        return xp.where(finite, xp.where(finite, values, 0.0) * scale, values)

    def _scale(self, row: Row) -> Array | None:
        """Whichever scale was given, or None for a scale of 1."""
        return row.get(self.row_scale if self.row_scale in row else self.scale)

    @cached
    def _capped(self, at: Element) -> Array:
        return self.soft_cap(at.row, at[self.logits])

    def _logit_gradient(self, at: Element) -> Array:
        """The gradient with respect to x, from that with respect to z."""
        xp, upstream = at.xp, at[self.z.gradient]
        if self.inverse_cap not in at.row:
            return self.times_scale(at.row, upstream)
        # The derivative of tanh(u) is 1 - tanh(u)**2, which cancels where the cap is reached.
        # It also equals 4e / (1 + e)**2 with e = exp(-2|u|), which does not.
        size = xp.abs(xp.where(at[self.logits] == -math.inf, 0.0, at[self.logits]))
        e = xp.exp(size * (at[self.inverse_cap] * -2.0))
        quotient = e / ((1.0 + e) * (1.0 + e))
        return upstream * quotient * (at[self.inverse_cap] * self._scale(at.row) * 4.0)

    def _scale_gradient(self, row: Row) -> Array:
        """The gradient with respect to a row's scale: `sum(upstream * c)`, for capped logits c.

        A large shift of all c would cancel in that sum, so it is taken as
        `sum(upstream * (c - max(c))) + max(c) * sum(upstream)`. The last sum is known exactly: it
        is 0 for most measures, and the others declare it as their `shift_derivative`.
        """
        gradient = row[self._centred_sum]
        for measure in consumers(row.given)[self.z]:
            if measure.shift_derivative is not None:
                from_peak = self._capped_peak(row) * measure.shift_derivative(row)
                gradient = gradient + from_peak * row[measure.gradient]
        return gradient

    def _centred_term(self, at: Element) -> Array:
        """`upstream * (c - max(c))`, or 0 for a masked class."""
        xp = at.xp
        centred = self._capped(at) - self._capped_peak(at.row)
        finite = is_finite(xp, centred)
        return xp.where(finite, at[self.z.gradient] * xp.where(finite, centred, 0.0), 0.0)

    # Gaps and their exponentials

    @cached
    def _capped_peak(self, row: Row) -> Array:
        """The peak after the soft cap, clipped to finite values.

        In a block of masked classes the peak is -inf, and their gaps would be inf - inf = NaN.
        """
        xp = row.xp
        peak = row[self.peak]
        largest = float(row.xp.finfo(row.dtype).max)
        peak = xp.where(peak < largest, peak, largest)
        return self.soft_cap(row, xp.where(peak > -largest, peak, -largest))

    @cached
    def gap(self, at: Element) -> Array:
        """`z - max(z)`."""
        return self.times_scale(at.row, self._capped(at) - self._capped_peak(at.row))

    def finite_gap(self, at: Element) -> Array:
        """The gap, clipped where its exponential is 0, so that their product is 0 and not NaN."""
        return at.xp.where(self.gap(at) > _LOWEST_GAP, self.gap(at), _LOWEST_GAP)

    @cached
    def is_peak(self, at: Element) -> Array:
        """Whether this class has the largest logit. Several may tie for it."""
        return at[self.logits] == at[self.peak]

    def _offset_exp_of(self, row: Row, capped: Array) -> Array:
        return row.tile.offset_exp(capped, self._capped_peak(row), self._scale(row))

    @cached
    def offset_exp(self, at: Element) -> Array:
        """`exp(gap + offset)`, for an offset that the back end chooses for each row.

        With that freedom its exponential is quicker and more exact; see `Tile.offset_exp`. The CPU
        kernels, for example, make the peak's result about 2**64, and the portable back end makes it
        1. The offset cancels in a probability, and is divided out of a sum once a row.
        """
        return self._offset_exp_of(at.row, self._capped(at))

    @cached
    def peak_exp(self, row: Row) -> Array:
        """`exp(offset)`, which is `offset_exp` at the peak."""
        return self._offset_exp_of(row, self._capped_peak(row))

    def without_offset(self, row: Row, total: Array) -> Array:
        """Divide the offset out of a sum of `offset_exp` terms."""
        return total * row.xp.astype(1.0 / self.peak_exp(row), row.tile.wide)

    @cached
    def exp(self, at: Element) -> Array:
        """`exp(gap)` itself, for a term in which the offset would overflow or would not cancel."""
        return self.offset_exp(at) * (1.0 / self.peak_exp(at.row))

    # The statistic `rest`

    def _rest_terms(self, at: Element) -> tuple[Array, Array]:
        """Terms of two sums: the exponentials below the peak, and a count of the classes at it."""
        tile = at.row.tile
        if isinstance(tile, ArithmeticOnlyTile) and self._scale(at.row) is None:
            return tile.rest_terms(at[self.logits], self._capped_peak(at.row))
        is_peak, offset_exp = self.is_peak(at), self.offset_exp(at)
        return at.xp.where(is_peak, 0.0, offset_exp), tile.count_term(is_peak, offset_exp)

    def _rest_from_sums(self, row: Row, below_peak: Array, peak_count: Array) -> Array:
        """Each class at the peak has an exponential of exactly 1, and one of them is left out."""
        return self.without_offset(row, below_peak) + (peak_count - 1.0)

    # Merging two parts of a row, as in the online softmax
    #
    # Each part has measured its gaps from its own peak. In the merged row, the gaps of the part
    # with the lower peak all fall by `peak_gap`, so its exponentials shrink by `rescale_factor`.
    # `Sum.merge` then adds the two shares: `rest = rest_high + (1 + rest_low) * exp(peak_gap)`.

    def peak_gap(self, part: Part) -> Array:
        """The gap that a part's peak has in the merged row: 0 if it is the higher one."""
        return self._if_higher(part, 0.0, self._compare_peaks(part.later).gap)

    def rescale_factor(self, part: Part) -> Array:
        """`exp(peak_gap)`."""
        return self._if_higher(part, 1.0, self._compare_peaks(part.later).exp_gap)

    def _rescaled_rest(self, part: Part) -> Array:
        """A part's share of the merged `rest`. The lower peak's own 1 now counts, too."""
        factor = self._compare_peaks(part.later).exp_gap
        return self._if_higher(part, part[self.rest], (1.0 + part[self.rest]) * factor)

    def _if_higher(self, part: Part, if_higher: Array, if_lower: Array) -> Array:
        """Choose by whether `part` has the higher peak. In a tie, the earlier part has."""
        late_is_higher = self._compare_peaks(part.later).late_is_higher
        if part.is_late:
            return part.xp.where(late_is_higher, if_higher, if_lower)
        return part.xp.where(late_is_higher, if_lower, if_higher)

    @cached
    def _compare_peaks(self, late: Part) -> _PeakComparison:
        """Which of two parts has the higher peak, and by how much.

        It is always given the later part, so that both share one cached result.
        """
        xp, row, dtype = late.xp, late.row, late[self.rest].dtype
        late_peak, early_peak = late[self.peak], late.other[self.peak]
        late_is_higher = late_peak > early_peak
        high = xp.where(late_is_higher, late_peak, early_peak)
        low = xp.where(late_is_higher, early_peak, late_peak)
        high = xp.astype(self.soft_cap(row, high), dtype)
        low = xp.astype(self.soft_cap(row, low), dtype)
        # Two masked parts have peaks of -inf, whose difference would be NaN.
        gap = xp.where(low == high, 0.0, self.times_scale(row, low - high))
        if not row.tile.merges_with_own_exp:
            return _PeakComparison(late_is_higher, gap, xp.exp(gap))
        offset_exp, scale = row.tile.offset_exp, self._scale(row)
        exp_gap = xp.where(
            low == high, 1.0, offset_exp(low, high, scale) / offset_exp(high, high, scale)
        )
        return _PeakComparison(late_is_higher, gap, exp_gap)

    # Probabilities

    @cached
    def checked_rest(self, row: Row) -> Array:
        """`rest`, or NaN for a row that has no answer, which then spreads to all its results.

        Such a row holds NaN or +inf, holds nothing but -inf, or has a label out of range.
        """
        rest = row.xp.where(is_finite(row.xp, row[self.peak]), row[self.rest], math.nan)
        return unless_out_of_range(row, rest)

    @cached
    def log_sum(self, row: Row) -> Array:
        """`log(sum(exp(gap)))`."""
        return row.xp.log1p(self.checked_rest(row))

    @cached
    def peak_probability(self, row: Row) -> Array:
        """The probability of a class at the peak."""
        return 1.0 / (1.0 + self.checked_rest(row))

    @cached
    def _normalizer(self, row: Row) -> Array:
        """The factor that turns an `offset_exp` into a probability."""
        return 1.0 / (self.peak_exp(row) * (1.0 + self.checked_rest(row)))

    @cached
    def probability(self, at: Element) -> Array:
        """The softmax at this class."""
        return self.offset_exp(at) * self._normalizer(at.row)

    def probability_of(self, row: Row, logit: Array) -> Array:
        """The softmax at one logit of each row, such as its label's."""
        return self._offset_exp_of(row, self.soft_cap(row, logit)) * self._normalizer(row)

    def log_probability(self, at: Element) -> Array:
        """The log-softmax at this class."""
        return self.gap(at) - self.log_sum(at.row)

    # The derivative of a cross-entropy

    def p_minus_target(self, at: Element, mass: Array, target: Array) -> Array:
        """`mass * p - target`, where `mass` is the sum of the row's targets.

        This is the derivative of `-sum(target * log p)` with respect to z.
        """
        return self.p_minus_target_of(at.row, at[self.logits], self.probability(at), mass, target)

    def p_minus_target_of(
        self, row: Row, logit: Array, p: Array, mass: Array, target: Array
    ) -> Array:
        """As `p_minus_target`, for a logit whose probability is `p`.

        If p is near 1, `p - 1` cancels. So where p is over a half, which is at the peak of a row
        with `rest < 1`, it uses `1 - p = rest * p`, which has all its digits.
        """
        xp = row.xp
        rest = self.checked_rest(row)
        # This is `(logit == peak) & (rest < 1)`. Nothing equals NaN, so each class needs one test.
        is_over_half = logit == xp.where(rest < 1.0, row[self.peak], math.nan)
        near_one = (mass - target) - mass * (rest * self.peak_probability(row))
        return xp.where(is_over_half, near_one, mass * p - target)


P = Side("", LOGITS)
"""The logits of most calls, and the first argument of a divergence."""
Q = Side("q_", Q_LOGITS)
"""The second argument of a divergence."""
