"""Measures of rows of probabilities or counts: the inputs `p` and `q`.

Each input comes with `<name>_tolerance`, how far its sum may be from 1, or else it holds counts
and is divided by its sum. A row that is no distribution gives NaN. Every branch is fed harmless
values where it is not taken, so that automatic differentiation meets no 0 * inf.
"""

import math
from collections.abc import Callable

from crossent.core.tile import Array, Named, Namespace, Point, Tile

_SERIES_LIMIT = 0.25
_SERIES_TERMS = 13  # The first term left out is below 0.25**26, float64's precision.
_BOOST = 2.0**64


def _sums(tile: Tile, terms: Callable[[Point], Named]) -> Named:
    return tile.fold(
        lambda block: block.sum(terms),
        lambda early, late: {name: early[name] + late[name] for name in early},
    )


class _Distribution:
    def __init__(self, tile: Tile, name: str, measure: str) -> None:
        self.tile, self.name = tile, name
        self.holds_counts = f"{name}_tolerance" not in tile.names
        # Quotients and differences need more digits than their inputs have; logarithms do not.
        self.dtype = tile.wide if self.holds_counts or measure == "divergence" else tile.dtype
        xp = tile.xp
        found = _sums(tile, lambda at: {"total": self._read(at), "negatives": at[name] < 0.0})
        self.total = found["total"]
        if self.holds_counts:
            sums_well = (self.total > 0.0) & (self.total < math.inf)
            minor = _sums(
                tile, lambda at: {"sum": xp.where(self.share(at) > 0.5, 0.0, self.share(at))}
            )
            self.minor = minor["sum"]
        else:
            sums_well = xp.abs(self.total - 1.0) <= tile.given[f"{name}_tolerance"]
        self.valid = sums_well & (found["negatives"] == 0.0)

    def _read(self, at: Point) -> Array:
        return self.tile.xp.astype(at[self.name], self.dtype)

    def share(self, at: Point) -> Array:
        return self._read(at) / self.total if self.holds_counts else self._read(at)

    def log_share(self, at: Point) -> Array:
        """The logarithm of a share, and 0 for a share of 0."""
        xp, share = self.tile.xp, self.share(at)
        plain = xp.log(xp.where(share == 0.0, 1.0, share))
        if not self.holds_counts:
            return plain
        # A share near 1 has lost the digits that its logarithm needs; the other shares have them.
        return xp.where(share > 0.5, xp.log1p(xp.where(self.minor < 0.6, -self.minor, 0.0)), plain)


def measure_distributions(tile: Tile, name: str) -> Array:
    """`entropy`, `cross_entropy` or `divergence` of each row."""
    xp = tile.xp
    p = _Distribution(tile, "p", name)
    q = p if name == "entropy" else _Distribution(tile, "q", name)

    def terms(at: Point) -> Named:
        p_share, q_share = p.share(at), q.share(at)
        if name == "divergence":
            term = {"cost": _deviance(xp, p_share, q_share), "surplus": p_share - q_share}
        else:
            term = {"cost": 0.0 - p_share * q.log_share(at)}
        return term | {"impossible": (p_share > 0.0) & (q_share == 0.0)}

    found = _sums(tile, terms)
    value = found["cost"]
    # p log(p / q) is the deviance plus p - q, and normalised counts have no surplus.
    if name == "divergence" and not p.holds_counts:
        value = value + found["surplus"]
    value = xp.where(found["impossible"] > 0.0, math.inf, value)
    return xp.astype(xp.where(p.valid & q.valid, value, math.nan), tile.dtype)


def _deviance(xp: Namespace, p: Array, q: Array) -> Array:
    """p log(p / q) - p + q, which is never negative, so its sum does not cancel."""
    absent = (p == 0.0) | (q == 0.0)
    a, b = xp.where(absent, 1.0, p), xp.where(absent, 1.0, q)
    # log(a / b) = 2 atanh(v), whose first term cancels against a - b when they are close.
    v = (a - b) / (a + b)
    series: Array = 0.0
    for power in range(2 * _SERIES_TERMS + 1, 1, -2):
        series = (series + 1.0 / power) * (v * v)
    close = (a - b) * v + 2.0 * a * v * series
    overflows = b * _BOOST < a
    log_ratio = xp.log(a / xp.where(overflows, b * _BOOST, b))
    far = a * xp.where(overflows, log_ratio + math.log(_BOOST), log_ratio) - (a - b)
    return xp.where(absent, q - p, xp.where(xp.abs(v) < _SERIES_LIMIT, close, far))
