"""Measures of rows of probabilities or counts.

A row that is no distribution gives NaN. Every branch is fed harmless values where it is not taken,
so that automatic differentiation meets no 0 * inf. Where a logarithm would be infinite, the slope
is 0.
"""

import math

from crossent.formulas.arithmetic import is_double, polynomial
from crossent.formulas.mixture import P_SHARE, Q_SHARE
from crossent.formulas.operands import Array, Holds, Kind, Measure, Operand
from crossent.formulas.scopes import At, Row, once
from crossent.formulas.statistics import Sum

# atanh(v) / v - 1, over v**2, for |v| <= 1/5. The first term left out is below the precision.
_SERIES = [1 / (2 * k + 3) for k in range(11)]


class Distribution:
    """Probabilities if its `tolerance` is given, and otherwise counts, divided by their sum."""

    def __init__(self, name: str) -> None:
        self.values = Operand(name, Kind.FULL, leads=True)
        self.tolerance = Operand(f"{name}_tolerance", Kind.SCALAR)
        """How far a sum may be from 1."""
        self.total = Sum(f"{name}_sum", holds=Holds.WIDE, term=self._read)
        self._negatives = Sum(f"{name}_negatives", term=lambda at: at[self.values] < 0.0)
        self._minor = Sum(
            f"{name}_minor", term=lambda at: at.xp.where(self.share(at) > 0.5, 0.0, self.share(at))
        )

    def holds_counts(self, row: Row) -> bool:
        return self.tolerance not in row

    def is_valid(self, row: Row) -> Array:
        total = row[self.total]
        if self.holds_counts(row):
            sums_well = (total > 0.0) & (total < math.inf)
        else:
            sums_well = row.xp.abs(row.xp.astype(total, row.dtype) - 1.0) <= row[self.tolerance]
        return sums_well & (row[self._negatives] == 0.0)

    def _read(self, at: At) -> Array:
        """Counts may overflow a sum, and their quotients need more digits than they have."""
        values = at[self.values]
        return at.xp.astype(values, at.row.tile.wide) if self.holds_counts(at.row) else values

    @once
    def share(self, at: At) -> Array:
        return self._read(at) / at[self.total] if self.holds_counts(at.row) else self._read(at)

    @once
    def log_share(self, at: At) -> Array:
        """The logarithm of a share, and 0 for a share of 0."""
        xp, share = at.xp, self.share(at)
        plain = xp.log(xp.where(share == 0.0, 1.0, share))
        if not self.holds_counts(at.row):
            return plain
        return xp.where(share > 0.5, self._log_of_major(at.row), plain)

    @once
    def _log_of_major(self, row: Row) -> Array:
        """A share near 1 has lost the digits that its logarithm needs; the others have them."""
        xp, minor = row.xp, row.xp.astype(row[self._minor], row.tile.wide)
        return xp.log1p(xp.where(minor < 0.6, -minor, 0.0))

    def slope(self, at: At, by_share: Array, mean_by_share: Array) -> Array:
        """The slope by a value, from that by its share and the mean of those over the row."""
        if self.holds_counts(at.row):
            by_share = (by_share - mean_by_share) * (1.0 / at[self.total])
        return at.xp.astype(by_share, at.row.dtype) * _validity(at.row)


P_SHARES, Q_SHARES = Distribution("p"), Distribution("q")


def _is_invalid(row: Row) -> Array:
    valid = P_SHARES.is_valid(row)
    return ~(valid & Q_SHARES.is_valid(row) if Q_SHARES.values in row else valid)


NO_DISTRIBUTION = Measure("no_distribution", Kind.PER_ROW, Holds.FLAG, value=_is_invalid)

_IMPOSSIBLE = Sum(
    "impossible", term=lambda at: (P_SHARES.share(at) > 0.0) & (Q_SHARES.share(at) == 0.0)
)


@once
def _validity(row: Row) -> Array:
    """A factor on results and slopes alike: 1 or NaN."""
    return row.xp.where(row[NO_DISTRIBUTION], math.nan, row.tile.ones())


def _result(row: Row, cost: Array) -> Array:
    cost = row.xp.astype(cost, row.dtype)
    if Q_SHARES.values in row:
        cost = cost + row.xp.where(row[_IMPOSSIBLE] > 0.0, math.inf, 0.0 * row.tile.ones())
    return cost * _validity(row)


def _slope_by_q(at: At) -> Array:
    p, q = P_SHARES.share(at), Q_SHARES.share(at)
    return Q_SHARES.slope(at, at.xp.where(q == 0.0, 0.0, -p / at.xp.where(q == 0.0, 1.0, q)), -1.0)


def _cost(name: str, believed: Distribution) -> Sum:
    return Sum(
        name, holds=Holds.WIDE, term=lambda at: 0.0 - P_SHARES.share(at) * believed.log_share(at)
    )


_OWN_COST, _CROSS_COST = _cost("own_cost", P_SHARES), _cost("cross_cost", Q_SHARES)


def _mean_of(cost: Sum, at: At, offset: float = 0.0) -> Array:
    """Only counts need it, and it would be saved for nothing otherwise."""
    return at[cost] + offset if P_SHARES.holds_counts(at.row) else None


def _entropy_slope(at: At) -> Array:
    by_share = at.xp.where(P_SHARES.share(at) == 0.0, 0.0, -1.0 - P_SHARES.log_share(at))
    return P_SHARES.slope(at, by_share, _mean_of(_OWN_COST, at, -1.0))


ENTROPY_OF_SHARES = Measure(
    "entropy_of_shares",
    Kind.PER_ROW,
    value=lambda row: _result(row, row[_OWN_COST]),
    slopes={P_SHARES.values: _entropy_slope},
)

CROSS_ENTROPY_OF_SHARES = Measure(
    "cross_entropy_of_shares",
    Kind.PER_ROW,
    value=lambda row: _result(row, row[_CROSS_COST]),
    slopes={
        P_SHARES.values: lambda at: P_SHARES.slope(
            at, 0.0 - Q_SHARES.log_share(at), _mean_of(_CROSS_COST, at)
        ),
        Q_SHARES.values: _slope_by_q,
    },
)


class _Ratio:
    """Two shares at one class, p and q, and functions of them that keep their digits."""

    def __init__(self, at: At, p: Array, q: Array, surplus: Array | None = None) -> None:
        """`surplus` is p - q, where it is known better than from a q that was rounded."""
        xp = self._xp = at.xp
        self._p, self._surplus = p, p - q if surplus is None else surplus
        self.is_absent = (p == 0.0) | (q == 0.0)
        # log(p / q) = far + 2 atanh(v), and the series is atanh(v) / v - 1.
        self._far, v = at.row.tile.split_ratio(p, q, self.is_absent)
        if surplus is not None:
            v = xp.where(self._far == 0.0, surplus / xp.where(self.is_absent, 1.0, p + q), v)
        self._v = v
        self._series = v * v * polynomial(v * v, _SERIES if is_double(xp, v) else _SERIES[:4])

    def log(self) -> Array:
        """log(p / q), unless one of them is absent."""
        return self._far + (self._v + self._v) * (1.0 + self._series)

    def deviance(self) -> Array:
        """p log(p / q) - p + q, which is never negative, so its sum does not cancel."""
        xp, p, surplus = self._xp, self._p, self._surplus
        # Where they are close, atanh's first term would cancel against p - q.
        close = self._v * (surplus + (p + p) * self._series)
        present = xp.where(self._far == 0.0, close, p * self.log() - surplus)
        return xp.where(self.is_absent, 0.0 - surplus, present)


@once
def _p_to_q(at: At) -> _Ratio:
    return _Ratio(at, P_SHARES.share(at), Q_SHARES.share(at))


_DEVIANCE = Sum("deviance", holds=Holds.WIDE, term=lambda at: _p_to_q(at).deviance())
_SURPLUS = Sum(
    "surplus",
    holds=Holds.WIDE,
    # The difference of close shares is exact, but the sum of the differences cancels.
    term=lambda at: at.xp.astype(P_SHARES.share(at) - Q_SHARES.share(at), at.row.tile.wide),
)


def _divergence(row: Row) -> Array:
    """p log(p / q) is the deviance plus p - q, and normalised counts have no surplus."""
    counts = P_SHARES.holds_counts(row)
    return _result(row, row[_DEVIANCE] if counts else row[_DEVIANCE] + row[_SURPLUS])


def _divergence_slope(at: At) -> Array:
    by_share = at.xp.where(_p_to_q(at).is_absent, 0.0, _p_to_q(at).log() + 1.0)
    return P_SHARES.slope(at, by_share, _mean_of(_DEVIANCE, at, 1.0))


DIVERGENCE_OF_SHARES = Measure(
    "divergence_of_shares",
    Kind.PER_ROW,
    value=_divergence,
    slopes={P_SHARES.values: _divergence_slope, Q_SHARES.values: _slope_by_q},
)


class _MixedSide:
    """One side of the Jensen-Shannon divergence: its KL divergence from the mixture m.

    The two sides' surpluses over m cancel, so only their deviances are left.
    """

    def __init__(self, own: Distribution, other: Distribution, *weights: Operand) -> None:
        self._own, self._other, (self._weight, self._other_weight) = own, other, weights
        self._deviance = Sum(
            f"{own.values.name}_deviance_from_mixture",
            holds=Holds.WIDE,
            term=lambda at: self._to_mixture(at).deviance(),
        )

    @once
    def _to_mixture(self, at: At) -> _Ratio:
        own, other = self._own.share(at), self._other.share(at)
        mixture = own * at[self._weight] + other * at[self._other_weight]
        return _Ratio(at, own, mixture, (own - other) * at[self._other_weight])

    def part(self, row: Row) -> Array:
        return row[self._deviance] * row[self._weight]

    def slope(self, at: At) -> Array:
        ratio = self._to_mixture(at)
        by_share = at.xp.where(ratio.is_absent, 0.0, ratio.log())
        return self._own.slope(at, by_share, _mean_of(self._deviance, at)) * at[self._weight]


_P_SIDE = _MixedSide(P_SHARES, Q_SHARES, P_SHARE, Q_SHARE)
_Q_SIDE = _MixedSide(Q_SHARES, P_SHARES, Q_SHARE, P_SHARE)

JENSEN_SHANNON_OF_SHARES = Measure(
    "jensen_shannon_of_shares",
    Kind.PER_ROW,
    value=lambda row: (
        row.xp.astype(_P_SIDE.part(row) + _Q_SIDE.part(row), row.dtype) * _validity(row)
    ),
    slopes={P_SHARES.values: _P_SIDE.slope, Q_SHARES.values: _Q_SIDE.slope},
)
