"""Small pieces that keep digits, and keep 0 * inf out of values and of their derivatives."""

import math
from collections.abc import Callable, Sequence

from crossent.formulas.operands import Array
from crossent.formulas.tile import Namespace

SERIES_LIMIT = 0.125
_BOOST = 2.0**64
_SERIES = [(-1) ** k / math.factorial(k) for k in range(2, 12)]


def is_finite(xp: Namespace, value: Array) -> Array:
    """With no infinite constant, at which TensorFlow's check of numerics would stop."""
    return xp.abs(value) <= float(xp.finfo(value.dtype).max)


def slope_by_weight(xp: Namespace, weight: Array, value: Array) -> Array:
    """`value`, or 0 where it is not finite and its weight is 0."""
    return xp.where((weight != 0.0) | is_finite(xp, value), value, 0.0)


def weighted(xp: Namespace, weight: Array, value: Array) -> Array:
    """`weight * value`, where a weight of 0 gives 0 even for an infinite value."""
    return weight * slope_by_weight(xp, weight, value)


def expected(xp: Namespace, chance: Array, value: Array) -> Array:
    """As `weighted`, for a weight that stays 0 nearby, as an exponential that underflowed does."""
    return chance * xp.where(chance == 0.0, 0.0, value)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """The constant term comes first."""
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
    """`Tile.split_ratio`, for a back end whose logarithm is cheap."""
    p, q = xp.where(unused, 1.0, p), xp.where(unused, 1.0, q)
    v, overflows = (p - q) / (p + q), q * _BOOST < p
    far = xp.log(p / xp.where(overflows, q * _BOOST, q))
    far, is_close = xp.where(overflows, far + math.log(_BOOST), far), xp.abs(v) <= 0.2
    return xp.where(is_close, 0.0, far), xp.where(is_close, v, 0.0)


def pairwise(values: Sequence[Array], combine: Callable[[Array, Array], Array]) -> Array:
    """`functools.reduce`, as a balanced tree."""
    while len(values) > 1:
        values = [*values[2:], combine(values[0], values[1])]
    return values[0]
