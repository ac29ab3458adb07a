"""Keeps a tile's gradient within float16's range, which is narrow.

A mean over 8,192 tokens makes a probability of 1e-4 a gradient of 1e-8, which float16 rounds to 0,
and a loss scale may push others past 65,504. So the upstream gradients are multiplied by a factor
that brings the largest possible entry near the top of the range. The float32 sums of the matrix
products are divided by it.
"""

import math

from crossent.core.measures import Measures
from crossent.core.tile import Array, Named, Namespace

_TOP = 2.0**15


def float16_factor(xp: Namespace, upstream: Named, given: Named, class_weights: Array) -> Array:
    """From each row's upstream gradients. It stays on the device, so nothing waits.

    `given` holds the transforms, and the statistics if they are known.
    """
    bound: Array = 0.0
    for name, values in upstream.items():
        bound = bound + xp.abs(values) * _steepest(xp, name[2:], given, class_weights)
    stretch = max(
        given.get(side + "scale", 1.0) * given.get(side + "squeeze", 1.0)
        for side in (("", "q_") if "d_divergence" in upstream else ("",))
    )
    largest = xp.max(_finite(xp, bound)) * stretch
    return _TOP / xp.where(largest > 1e-30, largest, _TOP)


def _steepest(xp: Namespace, measure: str, given: Named, class_weights: Array) -> Array:
    """A bound on a measure's slope by one transformed logit."""
    match measure:
        case "spread_surprisal":
            return 2.0 if class_weights is None else 2.0 * xp.max(xp.abs(class_weights))
        case "entropy":
            return 32.0  # The entropy is at most the logarithm of the class count.
        case "logsumexp_squared":
            return 2.0**17  # Twice the largest logit that float16 could hold.
        case "divergence":
            return 2.0 + 2.0 * _finite(xp, Measures(xp, given, given)["divergence"])
    return 1.0


def _finite(xp: Namespace, values: Array) -> Array:
    """A row that has inf or NaN must not spoil the others."""
    return xp.where(values < math.inf, values, 0.0)
