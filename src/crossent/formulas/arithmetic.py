"""Small pieces that keep digits, and keep 0 * inf out of values and of their derivatives."""

import math
from collections.abc import Callable, Sequence

from crossent.formulas.operands import Array
from crossent.formulas.tile import Namespace

SERIES_LIMIT = 0.125
"""Within this of 0, `exp(-x) - 1 + x` would cancel, and is taken from its series."""
_UPSCALE = 2.0**64
_SERIES = [(-1) ** k / math.factorial(k) for k in range(2, 12)]


def is_finite(xp: Namespace, value: Array) -> Array:
    """`isfinite` without an infinite constant, which would trip TensorFlow's check of numerics."""
    return xp.abs(value) <= float(xp.finfo(value.dtype).max)


def derivative_by_weight(xp: Namespace, weight: Array, value: Array) -> Array:
    """The derivative of `weighted` with respect to the weight.

    That is `value`, but 0 where it is not finite and its weight is 0.
    """
    return xp.where((weight != 0.0) | is_finite(xp, value), value, 0.0)


def weighted(xp: Namespace, weight: Array, value: Array) -> Array:
    """`weight * value`, where a weight of 0 gives 0 even for an infinite value."""
    return weight * derivative_by_weight(xp, weight, value)


def times_probability(xp: Namespace, probability: Array, value: Array) -> Array:
    """`probability * value`, where a probability of 0 gives 0 even for an infinite value.

    It is cheaper than `weighted`. A probability that has underflowed stays 0 nearby, so no
    derivative with respect to it is needed there.
    """
    return probability * xp.where(probability == 0.0, 0.0, value)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    result: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def is_double(xp: Namespace, value: Array) -> bool:
    return bool(xp.finfo(value.dtype).bits == 64)


def exp_remainder(xp: Namespace, x: Array) -> Array:
    """exp(-x) - 1 + x, for x within `SERIES_LIMIT` of 0."""
    return x * x * polynomial(x, _SERIES if is_double(xp, x) else _SERIES[:5])


def split_ratio(xp: Namespace, p: Array, q: Array, unused: Array) -> tuple[Array, Array]:
    """`Tile.split_ratio`, for a back end whose logarithm is cheap.

    Where `p / q` would overflow, q is first multiplied by a power of two.
    """
    p, q = xp.where(unused, 1.0, p), xp.where(unused, 1.0, q)
    v = (p - q) / (p + q)
    overflows = q * _UPSCALE < p
    far = xp.log(p / xp.where(overflows, q * _UPSCALE, q))
    far = xp.where(overflows, far + math.log(_UPSCALE), far)
    is_close = xp.abs(v) <= 0.2
    return xp.where(is_close, 0.0, far), xp.where(is_close, v, 0.0)


def pairwise(values: Sequence[Array], combine: Callable[[Array, Array], Array]) -> Array:
    """`functools.reduce` as a balanced tree, which rounds less and pipelines better."""
    while len(values) > 1:
        values = [*values[2:], combine(values[0], values[1])]
    return values[0]
