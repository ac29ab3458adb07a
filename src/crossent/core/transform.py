"""The logit transform, and logits as seen from their row's peak.

`logit_scale`, `softcap` and `temperature` reduce to two numbers, `scale` and `squeeze`:

    z = scale * tanh(squeeze * x)    with a soft cap
    z = scale * x                    without one

The scale is applied after the peak is subtracted, so a large common offset costs no digits.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from crossent.core.tile import Array, Namespace, Tile


class Transform(NamedTuple):
    scale: Array | None
    squeeze: Array | None

    @classmethod
    def of(cls, given: Mapping[str, Array], prefix: str = "") -> Self:
        return cls(given.get(prefix + "scale"), given.get(prefix + "squeeze"))

    def squash(self, xp: Namespace, logits: Array) -> Array:
        """The part before the scale. Infinities pass, so a masked class stays masked."""
        if self.squeeze is None:
            return logits
        return xp.where(xp.abs(logits) == math.inf, logits, xp.tanh(logits * self.squeeze))

    def stretch(self, values: Array) -> Array:
        return values if self.scale is None else values * self.scale

    def chain(self, xp: Namespace, logits: Array, gradient: Array) -> Array:
        """Turn a gradient by z into one by x."""
        if self.squeeze is None:
            return self.stretch(gradient)
        # 1 - tanh(u)**2 cancels where the cap bites; 4e / (1 + e)**2 with e = exp(-2|u|) does not.
        size = xp.abs(xp.where(logits == -math.inf, 0.0, logits))
        decay = xp.exp(size * (self.squeeze * -2.0))
        slope = decay / ((1.0 + decay) * (1.0 + decay))
        return gradient * slope * (self.squeeze * self.scale * 4.0)


class Centre:
    """Measures transformed logits from `peak`, the largest logit of each row."""

    def __init__(self, tile: Tile, prefix: str, peak: Array) -> None:
        self.tile = tile
        self.transform = Transform.of(tile.given, prefix)
        xp = tile.xp
        # A finite stand-in keeps inf - inf out of a block that is wholly masked.
        self.largest = float(xp.finfo(tile.dtype).max)
        finite = self.finite(xp.where(peak < self.largest, peak, self.largest))
        self.top = self.transform.squash(xp, finite)
        self.lift = tile.exp(self.top, self.top, self.transform.scale)

    def finite(self, values: Array) -> Array:
        """`values` with -inf raised to the lowest finite number, which 0 can multiply."""
        return self.tile.xp.where(values > -self.largest, values, -self.largest)

    def gap(self, logits: Array) -> Array:
        """z - max(z)."""
        return self.transform.stretch(self.transform.squash(self.tile.xp, logits) - self.top)

    def exp(self, logits: Array) -> Array:
        """`lift * exp(gap)`."""
        squashed = self.transform.squash(self.tile.xp, logits)
        return self.tile.exp(squashed, self.top, self.transform.scale)


def times(xp: Namespace, weight: Array, value: Array) -> Array:
    """`weight * value`, where a weight of 0 gives 0 even for an infinite value."""
    return weight * xp.where(weight == 0.0, xp.where(xp.abs(value) < math.inf, value, 0.0), value)
