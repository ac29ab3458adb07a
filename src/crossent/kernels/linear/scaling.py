"""Keeps a tile's gradient within float16's range, which is narrow.

A mean over 8,192 tokens makes a probability of 1e-4 a gradient of 1e-8, which float16 rounds to 0,
and a loss scale may push others past 65,504. So the upstream gradients are multiplied by a factor
that brings the largest possible entry near the top of the range. The float32 sums of the matrix
products are divided by it.
"""

import math

from crossent.core.tile import Array, Named, Namespace

_TOP = 2.0**15
# Bounds on a measure's slope by one logit, where that is not 1. The last two hold while the
# logsumexp is under 2,000 and the divergence under 250 nats.
_STEEPEST = {
    "d_spread_surprisal": 2.0,
    "d_entropy": 32.0,
    "d_logsumexp_squared": 4096.0,
    "d_divergence": 512.0,
}


def float16_factor(xp: Namespace, upstream: Named, numbers: Named, class_weights: Array) -> Array:
    """From the upstream gradients of each row. It stays on the device, so nothing waits."""
    bound: Array = 0.0
    for name, values in upstream.items():
        slope = _STEEPEST.get(name, 1.0)
        if name == "d_spread_surprisal" and class_weights is not None:
            slope = slope * xp.max(xp.abs(class_weights))
        bound = bound + xp.abs(values) * slope
    # A row whose upstream gradient is not finite must not spoil the others.
    largest = xp.max(xp.where(bound < math.inf, bound, 0.0)) * max(
        numbers.get(side + "scale", 1.0) * numbers.get(side + "squeeze", 1.0)
        for side in (("", "q_") if "d_divergence" in upstream else ("",))
    )
    return _TOP / xp.where(largest > 1e-30, largest, _TOP)
