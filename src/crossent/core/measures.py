"""Measures of a row of logits, and their gradients, from its statistics.

Every loss is a weighted sum of measures, so one gradient formula serves them all: the sum of
each measure's slope times its upstream gradient.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from crossent.core.statistics import class_weighted
from crossent.core.tile import Array, Named, Namespace, Point, Tile
from crossent.core.transform import Centre, Transform, times

_EXTRA_STATISTICS = {
    "logsumexp": (),
    "logsumexp_squared": (),
    "surprisal": ("target",),
    "entropy": ("moment",),
    "argmax": ("peak_index",),
    "soft_surprisal": ("soft_mass", "soft_gap"),
    "spread_surprisal": ("spread_mass", "spread_gap", "unmasked"),
    "target_weight": ("soft_mass", "soft_gap"),
    "divergence": ("q_peak", "q_rest", "cross"),
}
_VALUE_ONLY = ("target", "peak_index")


def statistics_for(names: Iterable[str]) -> tuple[str, ...]:
    """The statistics behind some measures. A statistic stands for itself."""
    needed = ["peak", "rest"]
    for name in names:
        needed += _EXTRA_STATISTICS.get(name, (name,))
    return tuple(dict.fromkeys(needed))


def statistics_for_gradient(names: Iterable[str]) -> tuple[str, ...]:
    """The statistics to keep from a forward pass, to spare the backward pass gathering them."""
    return tuple(name for name in statistics_for(names) if name not in _VALUE_ONLY)


class Measures:
    """One value a row. Each public method is a measure."""

    def __init__(self, xp: Namespace, given: Mapping[str, Array], statistics: Named) -> None:
        self.xp = xp
        self.transform = Transform.of(given)
        self.statistics = statistics
        self.rest = self.rest_of("")

    def __getitem__(self, name: str) -> Array:
        return self.statistics[name] if name in self.statistics else getattr(self, name)()

    def rest_of(self, side: str) -> Array:
        """NaN for a row without a distribution: one with NaN or +inf, or with nothing but -inf."""
        finite = self.xp.abs(self.statistics[side + "peak"]) < math.inf
        return self.xp.where(finite, self.statistics[side + "rest"], math.nan)

    def log_sum(self) -> Array:
        """log(sum(exp(gap)))."""
        return self.xp.log1p(self.rest)

    def mean(self, statistic: str) -> Array:
        """A sum weighted by exp(gap), as an expectation."""
        return self.statistics[statistic] / (1.0 + self.rest)

    def logsumexp(self) -> Array:
        xp, peak, rest = self.xp, self.statistics["peak"], self.statistics["rest"]
        top = self.transform.stretch(self.transform.squash(xp, peak))
        return xp.where((xp.abs(peak) == math.inf) & (rest == rest), top, top + self.log_sum())

    def logsumexp_squared(self) -> Array:
        value = self.logsumexp() + 0.0 * self.rest
        return value * value

    def surprisal(self) -> Array:
        """-log p at the label."""
        top, target = (
            self.transform.squash(self.xp, self.statistics[name]) for name in ("peak", "target")
        )
        return self.log_sum() + self.transform.stretch(top - target)

    def entropy(self) -> Array:
        return self.log_sum() - self.mean("moment")

    def argmax(self) -> Array:
        has_nan = self.statistics["rest"] != self.statistics["rest"]
        return self.xp.where(has_nan, 0, self.statistics["peak_index"])

    def soft_surprisal(self) -> Array:
        """-sum(w * t * log p)."""
        return self.statistics["soft_mass"] * self.log_sum() - self.statistics["soft_gap"]

    def spread_surprisal(self) -> Array:
        """The mean of -w * log p over the unmasked classes: what label smoothing mixes in."""
        total = self.statistics["spread_mass"] * self.log_sum() - self.statistics["spread_gap"]
        return total / self.statistics["unmasked"]

    def target_weight(self) -> Array:
        """sum(w * t)."""
        return self.statistics["soft_mass"]

    def divergence(self) -> Array:
        """KL(p, q)."""
        xp, rest, q_rest = self.xp, self.rest, self.rest_of("q_")
        # One logarithm of the two sums' ratio errs far less than the difference of two.
        rises = q_rest >= rest
        ratio = xp.where(rises, (q_rest - rest) / (1.0 + rest), (rest - q_rest) / (1.0 + q_rest))
        log_ratio = xp.log1p(ratio)
        divergence = self.mean("cross") + xp.where(rises, log_ratio, -log_ratio)
        return xp.where(divergence < 0.0, 0.0, divergence)


class _Class(NamedTuple):
    """One class of a row, as the slopes see it."""

    at: Point
    gap: Array
    p: Array


class Fills:
    """One value a class. The methods named in `core.tile.FILL_TYPES` are the results."""

    def __init__(self, tile: Tile, measures: Measures) -> None:
        self.tile, self.xp, self.measures = tile, tile.xp, measures
        self.statistics = measures.statistics
        self.upstream = {name[2:]: tile.given[name] for name in tile.given if name[:2] == "d_"}
        sides = ("", "q_") if "q_logits" in tile.names else ("",)
        self.centres = {side: Centre(tile, side, self.statistics[side + "peak"]) for side in sides}

    def softmax(self, at: Point) -> Array:
        # The lift would not cancel exactly, and a certain class must get exactly 1.
        xp, at_peak = self.xp, at["logits"] == self.statistics["peak"]
        one = xp.astype(
            self.tile.tally(at_peak, self.centres[""].exp(at["logits"])), self.tile.dtype
        )
        return xp.where(at_peak, one * (1.0 / (1.0 + self.measures.rest)), self._probability(at))

    def log_softmax(self, at: Point) -> Array:
        log_p = self.centres[""].gap(at["logits"]) - self.measures.log_sum()
        return log_p * self.tile.given["unit"] if "unit" in self.tile.names else log_p

    def logits_gradient(self, at: Point) -> Array:
        here = _Class(at, self.centres[""].gap(at["logits"]), self._probability(at))
        first, *others = (
            getattr(self, f"_{name}_slope")(here) * upstream
            for name, upstream in self.upstream.items()
            if name != "target_weight"
        )
        return self.centres[""].transform.chain(self.xp, at["logits"], sum(others, first))

    def q_logits_gradient(self, at: Point) -> Array:
        gradient = (self._probability(at, "q_") - self._probability(at)) * self.upstream[
            "divergence"
        ]
        return self.centres["q_"].transform.chain(self.xp, at["q_logits"], gradient)

    def targets_gradient(self, at: Point) -> Array:
        cost = self.xp.where(at["logits"] == -math.inf, 0.0, -self.log_softmax(at))
        gradient = cost * self.upstream.get("soft_surprisal", 0.0)
        return class_weighted(self.tile, at, gradient + self.upstream.get("target_weight", 0.0))

    def _probability(self, at: Point, side: str = "") -> Array:
        centre = self.centres[side]
        share = 1.0 / (centre.lift * (1.0 + self.measures.rest_of(side)))
        return centre.exp(at[side + "logits"]) * share

    def _excess(self, here: _Class, mass: Array, target: Array) -> Array:
        """`mass * p - target`. Where p is near 1, it is formed from the other classes' sum."""
        xp, rest = self.xp, self.measures.rest
        leads = here.at["logits"] == xp.where(rest < 1.0, self.statistics["peak"], math.nan)
        return xp.where(leads, (mass - target) - mass * rest / (1.0 + rest), mass * here.p - target)

    def _logsumexp_slope(self, here: _Class) -> Array:
        return here.p

    def _logsumexp_squared_slope(self, here: _Class) -> Array:
        return here.p * (2.0 * self.measures.logsumexp())

    def _surprisal_slope(self, here: _Class) -> Array:
        at_label = here.at["index"] == self.tile.given["labels"]
        return self.xp.where(at_label, self._excess(here, 1.0, 1.0), here.p)

    def _entropy_slope(self, here: _Class) -> Array:
        return here.p * (self.measures.mean("moment") - self.centres[""].finite(here.gap))

    def _soft_surprisal_slope(self, here: _Class) -> Array:
        target = class_weighted(self.tile, here.at, here.at["targets"])
        return self._excess(here, self.statistics["soft_mass"], target)

    def _spread_surprisal_slope(self, here: _Class) -> Array:
        unmasked = self.xp.astype(here.at["logits"] != -math.inf, self.tile.dtype)
        target = class_weighted(self.tile, here.at, unmasked)
        excess = self.statistics["spread_mass"] * here.p - target
        return excess * (1.0 / self.statistics["unmasked"])

    def _divergence_slope(self, here: _Class) -> Array:
        ratio = here.gap - self.centres["q_"].gap(here.at["q_logits"])
        mean_ratio = self.measures.mean("cross") + 0.0 * self.measures.rest_of("q_")
        return times(self.xp, here.p, ratio - mean_ratio)
