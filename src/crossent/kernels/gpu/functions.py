"""The array API functions that the formulas use, on the symbolic values of a Triton kernel.

A GPU's own exponential is about 2 ulp off and flushes subnormal results to zero, and its tanh
has 11 bits. Kernels are compiled without contraction, so only `_fma` fuses two operations.
"""

import math
from collections.abc import Sequence

import numpy as np

from crossent.kernels.gpu.source import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Expression,
    ValueLike,
    call,
    promote,
)

finfo, int64 = np.finfo, INT64

_LOG2_E = math.log2(math.e)
# Interpolants at Chebyshev points: (2**r - 1) / r for |r| <= 1/2, and (tanh(x) - x) / x**3 as a
# function of x**2 for |x| <= _SMALL_TANH. Each is within a tenth of an ulp.
_EXP2 = [0.6931472, 0.2402265, 0.05550357, 0.009618083, 0.0013390863, 0.00015453163]
_TANH = [-0.3333333, 0.13333113, -0.05390943, 0.021309389, -0.0066102277]
_SMALL_TANH = 0.55
# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**23
_EXPONENT_BIAS = 127
_EXACT_EXPONENT_OFFSET, _QUICK_EXPONENT_OFFSET = 64, 24


def astype(value: ValueLike, dtype: str, copy: bool = False) -> ValueLike:
    return value.astype(dtype) if isinstance(value, Expression) else value


def where(condition: Expression, chosen: ValueLike, other: ValueLike) -> Expression:
    if not isinstance(chosen, Expression) and not isinstance(other, Expression):
        chosen = condition.source.constant(chosen, FLOAT32)
    values = promote(chosen, other)
    test = condition.astype(BOOL)
    return test.source.value("tl.where({}, {}, {})", values[0].dtype, test, *values)


def abs(value: Expression) -> Expression:
    return call("tl.abs({})", value)


def maximum(left: Expression, right: ValueLike) -> Expression:
    """The larger operand. NaN is passed over."""
    return call("tl.maximum({}, {})", left, right)


def minimum(left: Expression, right: ValueLike) -> Expression:
    return call("tl.minimum({}, {})", left, right)


def exp(x: Expression) -> Expression:
    """The exponential. In float32 its relative error is about 1e-7 times `2 + |x|`."""
    return call("tl.exp({})", x)


def log(x: Expression) -> Expression:
    return call("tl.log({})", x)


def log2(x: Expression) -> Expression:
    return call("tl.log2({})", x)


def log1p(x: Expression) -> Expression:
    """`log(1 + x)` for x > -1, or NaN.

    The second term puts back what rounding took from the sum.
    """
    total = 1.0 + x
    logarithm: Expression = log(total) + (x - (total - 1.0)) / total
    return logarithm


def tanh(x: Expression) -> Expression:
    square = x * x
    small = _fma(x * square, _polynomial(square, _TANH), x)
    growth = call("tl.exp2({})", abs(x) * (2.0 * _LOG2_E))
    # This is always the quick division, so a row's peak is the same alone and among its classes.
    large = _fma(call("{} / {}", 1.0, growth + 1.0), -2.0, 1.0)
    return where(abs(x) < _SMALL_TANH, small, where(x < 0.0, -large, large))


def quick_exp(x: Expression, peak: Expression, scale: Expression | None) -> ValueLike:
    """`Tile.offset_exp` in three instructions, within 1e-6 for the terms that matter to a sum."""
    if x is peak:
        return 2.0**_QUICK_EXPONENT_OFFSET
    rate = _LOG2_E if scale is None else scale * _LOG2_E
    return call("tl.exp2({})", _fma(x - peak, rate, _QUICK_EXPONENT_OFFSET))


def exact_exp(x: Expression, peak: Expression, scale: Expression | None) -> ValueLike:
    """`Tile.offset_exp` within about 1 ulp, from operations that IEEE 754 defines.

    The exponent in base 2 is `n + r`. The rounded `x - peak` only chooses the integer n; r comes
    from `x` and `peak` themselves, by multiply-adds whose products are exact.
    """
    if x is peak:
        return 2.0**_EXACT_EXPONENT_OFFSET
    wide_rate = x.source.constant(_LOG2_E, FLOAT64) * (1.0 if scale is None else scale)
    rate = wide_rate.astype(FLOAT32)
    rate_error = (wide_rate - rate).astype(FLOAT32)

    # A large peak is within a factor of 2 of every x that matters, so their difference is exact.
    origin = where(abs(peak) * rate > 512.0, peak, 0.0)
    peak_whole = _fma(peak - origin, rate, _ROUNDER) - _ROUNDER
    peak_fraction = _fma(peak - origin, rate, -peak_whole)

    gap = x - peak
    rounder = _ROUNDER + _EXPONENT_BIAS + _EXACT_EXPONENT_OFFSET
    rounded = _fma(gap, rate, rounder)
    fraction = _fma(x - origin, rate, (rounder - peak_whole) - rounded) - peak_fraction
    power = (rounded.view(INT32) << 23).view(FLOAT32)
    value = _polynomial(_fma(gap, rate_error, fraction), [1.0, *_EXP2]) * power
    return where(rounded <= _ROUNDER, 0.0, value)


def _fma(left: ValueLike, right: ValueLike, addend: ValueLike) -> Expression:
    return call("tl.fma({}, {}, {})", left, right, addend)


def _polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    result = _fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = _fma(result, x, coefficient)
    return result
