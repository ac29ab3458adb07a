"""Measures of rows of probabilities or counts.

A row that is no distribution gives NaN. Every branch is fed harmless values where it is not taken,
so that automatic differentiation meets no 0 * inf. Where a logarithm would be infinite, the
derivative is 0.
"""

import math

from crossent.formulas.arithmetic import is_double, polynomial
from crossent.formulas.mixture import BETA, ONE_MINUS_BETA
from crossent.formulas.operands import Array, Kind, Measure, Operand, ValueType
from crossent.formulas.scopes import Element, Row, cached
from crossent.formulas.statistics import Sum

# atanh(v) / v - 1, over v**2, for |v| <= 1/5. The first term left out is below the precision.
_SERIES = [1 / (2 * k + 3) for k in range(11)]


class Distribution:
    """The operands and formulas of one argument, p or q.

    It holds probabilities if its `tolerance` is given. Otherwise it holds counts, which are divided
    by their sum.
    """

    def __init__(self, name: str) -> None:
        self.values = Operand(name, Kind.FULL, is_primary=True)
        self.tolerance = Operand(f"{name}_tolerance", Kind.SCALAR)
        """How far a sum may be from 1."""
        self.total = Sum(f"{name}_sum", value_type=ValueType.WIDE, term=self._read)
        self._negatives = Sum(f"{name}_negatives", term=lambda at: at[self.values] < 0.0)
        self._sum_below_half = Sum(
            f"{name}_minor",
            term=lambda at: at.xp.where(self.probability(at) > 0.5, 0.0, self.probability(at)),
        )

    def is_counts(self, row: Row) -> bool:
        return self.tolerance not in row

    def is_valid(self, row: Row) -> Array:
        total = row[self.total]
        if self.is_counts(row):
            sums_well = (total > 0.0) & (total < math.inf)
        else:
            sums_well = row.xp.abs(row.xp.astype(total, row.dtype) - 1.0) <= row[self.tolerance]
        return sums_well & (row[self._negatives] == 0.0)

    def _read(self, at: Element) -> Array:
        """The value at a class.

        Counts are widened, as their sum may overflow and their quotients need more digits.
        """
        values = at[self.values]
        return at.xp.astype(values, at.row.tile.wide) if self.is_counts(at.row) else values

    @cached
    def probability(self, at: Element) -> Array:
        return self._read(at) / at[self.total] if self.is_counts(at.row) else self._read(at)

    @cached
    def log_probability(self, at: Element) -> Array:
        """The logarithm of the probability, but 0 where that is 0."""
        xp = at.xp
        probability = self.probability(at)
        plain = xp.log(xp.where(probability == 0.0, 1.0, probability))
        if not self.is_counts(at.row):
            return plain
        return xp.where(probability > 0.5, self._log_of_largest(at.row), plain)

    @cached
    def _log_of_largest(self, row: Row) -> Array:
        """A probability near 1 lacks the digits that its logarithm needs; the others have them."""
        xp = row.xp
        others = row.xp.astype(row[self._sum_below_half], row.tile.wide)
        return xp.log1p(xp.where(others < 0.6, -others, 0.0))

    def derivative(self, at: Element, wrt_probability: Array, mean_derivative: Array) -> Array:
        """The derivative with respect to an input value, from that with respect to its probability.

        For counts, which are normalised, it also needs the mean of the latter over the row.
        """
        if self.is_counts(at.row):
            wrt_probability = (wrt_probability - mean_derivative) * (1.0 / at[self.total])
        return at.xp.astype(wrt_probability, at.row.dtype) * _validity(at.row)


P_DISTRIBUTION, Q_DISTRIBUTION = Distribution("p"), Distribution("q")


def _is_invalid(row: Row) -> Array:
    valid = P_DISTRIBUTION.is_valid(row)
    return ~(valid & Q_DISTRIBUTION.is_valid(row) if Q_DISTRIBUTION.values in row else valid)


NOT_A_DISTRIBUTION = Measure("not_a_distribution", Kind.PER_ROW, ValueType.FLAG, value=_is_invalid)

_ZERO_IN_Q_ALONE = Sum(
    "impossible",
    term=lambda at: (
        (P_DISTRIBUTION.probability(at) > 0.0) & (Q_DISTRIBUTION.probability(at) == 0.0)
    ),
)


@cached
def _validity(row: Row) -> Array:
    """A factor on results and derivatives alike: 1 or NaN."""
    return row.xp.where(row[NOT_A_DISTRIBUTION], math.nan, row.tile.ones())


def _result(row: Row, cost: Array) -> Array:
    """A measure's final value: inf if q rules out a class that p allows, and NaN for a bad row."""
    cost = row.xp.astype(cost, row.dtype)
    if Q_DISTRIBUTION.values in row:
        cost = cost + row.xp.where(row[_ZERO_IN_Q_ALONE] > 0.0, math.inf, 0.0 * row.tile.ones())
    return cost * _validity(row)


def _q_derivative(at: Element) -> Array:
    p, q = P_DISTRIBUTION.probability(at), Q_DISTRIBUTION.probability(at)
    return Q_DISTRIBUTION.derivative(
        at, at.xp.where(q == 0.0, 0.0, -p / at.xp.where(q == 0.0, 1.0, q)), -1.0
    )


def _cost(name: str, coded: Distribution) -> Sum:
    """Declare `-sum(p log c)`, the cost of coding p's outcomes with the distribution c."""
    return Sum(
        name,
        value_type=ValueType.WIDE,
        term=lambda at: 0.0 - P_DISTRIBUTION.probability(at) * coded.log_probability(at),
    )


_OWN_COST, _CROSS_COST = _cost("own_cost", P_DISTRIBUTION), _cost("cross_cost", Q_DISTRIBUTION)


def _mean_of(cost: Sum, at: Element, offset: float = 0.0) -> Array:
    """The mean derivative for `Distribution.derivative`.

    It is None for probabilities, so that the forward pass does not save it for nothing.
    """
    return at[cost] + offset if P_DISTRIBUTION.is_counts(at.row) else None


def _entropy_derivative(at: Element) -> Array:
    wrt_probability = at.xp.where(
        P_DISTRIBUTION.probability(at) == 0.0, 0.0, -1.0 - P_DISTRIBUTION.log_probability(at)
    )
    return P_DISTRIBUTION.derivative(at, wrt_probability, _mean_of(_OWN_COST, at, -1.0))


ENTROPY_OF_PROBABILITIES = Measure(
    "entropy_of_probabilities",
    Kind.PER_ROW,
    value=lambda row: _result(row, row[_OWN_COST]),
    derivatives={P_DISTRIBUTION.values: _entropy_derivative},
)

CROSS_ENTROPY_OF_PROBABILITIES = Measure(
    "cross_entropy_of_probabilities",
    Kind.PER_ROW,
    value=lambda row: _result(row, row[_CROSS_COST]),
    derivatives={
        P_DISTRIBUTION.values: lambda at: P_DISTRIBUTION.derivative(
            at, 0.0 - Q_DISTRIBUTION.log_probability(at), _mean_of(_CROSS_COST, at)
        ),
        Q_DISTRIBUTION.values: _q_derivative,
    },
)


class _Ratio:
    """Two probabilities at one class, p and q, and functions of `p / q` that keep their digits."""

    def __init__(self, at: Element, p: Array, q: Array, surplus: Array | None = None) -> None:
        """`surplus` is p - q, where it is known better than from a q that was rounded."""
        xp = self._xp = at.xp
        self._p = p
        self._surplus = p - q if surplus is None else surplus
        self.is_absent = (p == 0.0) | (q == 0.0)
        # log(p / q) = far + 2 atanh(v), and the series is atanh(v) / v - 1.
        self._far, v = at.row.tile.split_ratio(p, q, self.is_absent)
        if surplus is not None:
            v = xp.where(self._far == 0.0, surplus / xp.where(self.is_absent, 1.0, p + q), v)
        self._v = v
        self._series = v * v * polynomial(v * v, _SERIES if is_double(xp, v) else _SERIES[:4])

    def log(self) -> Array:
        """`log(p / q)`. It means nothing where `is_absent` says that one of them is 0."""
        return self._far + (self._v + self._v) * (1.0 + self._series)

    def deviance(self) -> Array:
        """p log(p / q) - p + q, which is never negative, so its sum does not cancel."""
        xp, p, surplus = self._xp, self._p, self._surplus
        # Where they are close, atanh's first term would cancel against p - q.
        close = self._v * (surplus + (p + p) * self._series)
        present = xp.where(self._far == 0.0, close, p * self.log() - surplus)
        return xp.where(self.is_absent, 0.0 - surplus, present)


@cached
def _p_to_q(at: Element) -> _Ratio:
    return _Ratio(at, P_DISTRIBUTION.probability(at), Q_DISTRIBUTION.probability(at))


_DEVIANCE = Sum("deviance", value_type=ValueType.WIDE, term=lambda at: _p_to_q(at).deviance())
_SURPLUS = Sum(
    "surplus",
    value_type=ValueType.WIDE,
    # The difference of close probabilities is exact, but the sum of the differences cancels.
    term=lambda at: at.xp.astype(
        P_DISTRIBUTION.probability(at) - Q_DISTRIBUTION.probability(at), at.row.tile.wide
    ),
)


def _divergence(row: Row) -> Array:
    """p log(p / q) is the deviance plus p - q, and normalised counts have no surplus."""
    counts = P_DISTRIBUTION.is_counts(row)
    return _result(row, row[_DEVIANCE] if counts else row[_DEVIANCE] + row[_SURPLUS])


def _divergence_derivative(at: Element) -> Array:
    wrt_probability = at.xp.where(_p_to_q(at).is_absent, 0.0, _p_to_q(at).log() + 1.0)
    return P_DISTRIBUTION.derivative(at, wrt_probability, _mean_of(_DEVIANCE, at, 1.0))


DIVERGENCE_OF_PROBABILITIES = Measure(
    "divergence_of_probabilities",
    Kind.PER_ROW,
    value=_divergence,
    derivatives={
        P_DISTRIBUTION.values: _divergence_derivative,
        Q_DISTRIBUTION.values: _q_derivative,
    },
)


class _MixedSide:
    """One side of the Jensen-Shannon divergence: its KL divergence from the mixture m.

    The two sides' surpluses over m cancel, so only their deviances are left.
    """

    def __init__(self, own: Distribution, other: Distribution, *weights: Operand) -> None:
        self._own, self._other, (self._weight, self._other_weight) = own, other, weights
        self._deviance = Sum(
            f"{own.values.name}_deviance_from_mixture",
            value_type=ValueType.WIDE,
            term=lambda at: self._to_mixture(at).deviance(),
        )

    @cached
    def _to_mixture(self, at: Element) -> _Ratio:
        own, other = self._own.probability(at), self._other.probability(at)
        mixture = own * at[self._weight] + other * at[self._other_weight]
        return _Ratio(at, own, mixture, (own - other) * at[self._other_weight])

    def part(self, row: Row) -> Array:
        return row[self._deviance] * row[self._weight]

    def derivative(self, at: Element) -> Array:
        ratio = self._to_mixture(at)
        wrt_probability = at.xp.where(ratio.is_absent, 0.0, ratio.log())
        return (
            self._own.derivative(at, wrt_probability, _mean_of(self._deviance, at))
            * at[self._weight]
        )


_P_SIDE = _MixedSide(P_DISTRIBUTION, Q_DISTRIBUTION, BETA, ONE_MINUS_BETA)
_Q_SIDE = _MixedSide(Q_DISTRIBUTION, P_DISTRIBUTION, ONE_MINUS_BETA, BETA)

JENSEN_SHANNON_OF_PROBABILITIES = Measure(
    "jensen_shannon_of_probabilities",
    Kind.PER_ROW,
    value=lambda row: (
        row.xp.astype(_P_SIDE.part(row) + _Q_SIDE.part(row), row.dtype) * _validity(row)
    ),
    derivatives={
        P_DISTRIBUTION.values: _P_SIDE.derivative,
        Q_DISTRIBUTION.values: _Q_SIDE.derivative,
    },
)
