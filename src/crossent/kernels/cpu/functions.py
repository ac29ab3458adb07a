"""The array API functions that the formulas use, on symbolic vectors."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from crossent.kernels.cpu.vectors import FLOAT64, INT64, DType, Value, ValueLike, intrinsic
from crossent.kernels.cpu.vectors import where as where

finfo, int64 = np.finfo, INT64

_EXPONENT_OFFSET = 64
_LN2 = math.log(2)
_LN2_ERROR = 2.3190468138462996e-17  # ln 2 less its float64 value.
# Polynomials by item size. expm1(r) / r for |r| <= ln(2) / 2: the interpolant at six Chebyshev
# points in float32, and the Taylor series in float64.
_EXPM1_OVER_R = {
    4: [1.0, 0.5, 0.16666505, 0.041666467, 0.008369154, 0.0013933647],
    8: [1 / math.factorial(k) for k in range(1, 14)],
}
_LOG_TERMS = {4: 4, 8: 10}  # Of the series of atanh, for arguments up to 0.172.
# (2 atanh(s) / s - 2) / s**2 as a function of s**2, for s up to 1/3, made in the same two ways.
_ATANH_TO_A_THIRD = {
    4: [0.6666664, 0.4000756, 0.2823662, 0.268515],
    8: [2 / (2 * term + 3) for term in range(16)],
}


def astype(value: Value, dtype: DType, copy: bool = False) -> Value:
    return value.astype(dtype)


def abs(value: Value) -> Value:
    return intrinsic("fabs", value)


def maximum(left: Value, right: ValueLike) -> Value:
    """The larger operand; `right` if either is NaN. One instruction on x86."""
    return where(left > right, left, right)


def minimum(left: Value, right: ValueLike) -> Value:
    return where(left < right, left, right)


def across_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a vector to a scalar, by halves."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, value.lanes)))
    return value


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping its off-diagonal blocks, large to small."""
    square, lanes = list(vectors), len(vectors)
    size = lanes // 2
    while size:
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        high = [lanes + lane if lane & size else lane + size for lane in range(lanes)]
        for row in range(lanes):
            if not row & size:
                upper = square[row]
                lower = square[row + size]
                square[row], square[row + size] = (upper.shuffle(o, lower) for o in (low, high))
        size //= 2
    return square


def _multiply_add(left: ValueLike, right: ValueLike, addend: ValueLike) -> Value:
    # Unlike llvm.fma, this is no slow library call on a processor without the instruction.
    return intrinsic("fmuladd", left, right, addend)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _multiply_add(result, x, coefficient)
    return result


def _bits(value: Value) -> Value:
    return value.view(np.dtype(f"i{value.dtype.itemsize}"))


def _to_integer(x: Value, factor: ValueLike, bias: ValueLike = 0.0) -> tuple[Value, Value]:
    """The integer n nearest to `x * factor`, and `2**(n + bias)` if that is a normal number."""
    info = finfo(x.dtype)
    # Adding this rounds to an integer and leaves it, biased as an exponent, in the low bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1) + bias
    rounded = _multiply_add(x, factor, rounder)
    return rounded - rounder, (_bits(rounded) << info.nmant).view(x.dtype)


def offset_exp(x: Value, peak: Value, scale: Value | None = None) -> Value:
    """`Tile.offset_exp`: `exp(x * scale)` for x <= peak, times a power of two.

    That power brings the peak's result near `2**_EXPONENT_OFFSET`, which keeps every term that can
    matter clear of subnormal numbers. x itself is written as `n ln 2 + r`, and the peak is
    subtracted from the exponent n, where that costs no rounding.
    """
    step = x.constant(_LN2, FLOAT64) if scale is None else _LN2 / scale.astype(FLOAT64)
    # With its low bits cleared, the step times n is exact even without a fused multiply-add.
    coarse = (_bits(step.astype(x.dtype)) & -(1 << 12)).view(x.dtype)
    fine = (step - coarse.astype(FLOAT64) + step * (_LN2_ERROR / _LN2)).astype(x.dtype)
    per_step = (1.0 / step).astype(x.dtype)
    reach = coarse * (_EXPONENT_OFFSET - 2.0 - finfo(x.dtype).minexp)

    # n must stay small, so a large peak is subtracted first. That is exact, as every x that
    # matters is then within a factor of 2 of it.
    origin = where(abs(peak) > 2.0 * reach, peak, 0.0)
    bias = _EXPONENT_OFFSET - _to_integer(peak - origin, per_step)[0]
    # At this lower bound the power's exponent field is 0, and so is the power. This order of the
    # operands lets NaN through.
    x = maximum((bias + (finfo(x.dtype).maxexp - 1)) * -coarse, x - origin)
    n, power = _to_integer(x, per_step, bias)
    r = _multiply_add(n, -fine, _multiply_add(n, -coarse, x))
    if scale is not None:
        r = r * scale
    return _polynomial(r, [1.0, *_EXPM1_OVER_R[x.dtype.itemsize]]) * power


def exp(x: Value) -> Value:
    """The exponential, for x <= 0."""
    return offset_exp(x, x.constant(0.0)) * 2.0**-_EXPONENT_OFFSET


def tanh(x: Value) -> Value:
    # tanh is 1 in float64 from 20 on. The order of operands lets NaN through.
    exponent = maximum(x.constant(-40.0), abs(x) * -2.0)
    n, power = _to_integer(exponent, 1 / _LN2)
    r = _multiply_add(n, -_LN2, exponent)
    expm1 = _multiply_add(r * _polynomial(r, _EXPM1_OVER_R[x.dtype.itemsize]), power, power - 1.0)
    return intrinsic("copysign", expm1 / (expm1 + 2.0), x)


def _exponent(x: Value) -> Value:
    """The integer k for which x / 2**k lies between sqrt(1/2) and sqrt(2)."""
    return (_bits(x) - _bits(x.constant(math.sqrt(0.5)))) >> finfo(x.dtype).nmant


def _log1p_near_zero(f: Value, atanh: Sequence[float] = ()) -> Value:
    """`log1p(f) = 2 atanh(s)`, with `s = f / (2 + f)` and `2s = f - sf`."""
    s = f / (2.0 + f)
    atanh = atanh or [2 / (2 * term + 3) for term in range(_LOG_TERMS[f.dtype.itemsize])]
    return _multiply_add(s, _multiply_add(s * s, _polynomial(s * s, atanh), -f), f)


def log1p_to_one(x: Value) -> Value:
    """`log1p` for x from 0 to 1, or NaN."""
    return _log1p_near_zero(x, _ATANH_TO_A_THIRD[x.dtype.itemsize])


def _as_float(k: Value, like: Value) -> Value:
    return k.astype(np.dtype(np.int32)).astype(like.dtype)


def log1p(x: Value) -> Value:
    """`log(1 + x)`, for x > -1 and far from overflow, or NaN."""
    k = _exponent(1.0 + x)
    shrink = (_bits(x.constant(1.0)) - (k << finfo(x.dtype).nmant)).view(x.dtype)
    rest = _log1p_near_zero(_multiply_add(x, shrink, shrink - 1.0))
    return _multiply_add(_as_float(k, x), _LN2, rest)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """k and `log(x / 2**k)`, for finite x > 0, subnormal numbers included."""
    info = finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    normal = where(subnormal, x * 2.0**_EXPONENT_OFFSET, x)
    k = _exponent(normal)
    mantissa = (_bits(normal) - (k << info.nmant)).view(x.dtype)
    return _as_float(where(subnormal, k - _EXPONENT_OFFSET, k), x), _log1p_near_zero(mantissa - 1.0)


def log(x: Value) -> Value:
    """The logarithm. It is meaningless unless x is finite and above 0."""
    k, rest = _log_parts(x)
    return _multiply_add(k, _LN2, rest)


def split_ratio(p: Value, q: Value) -> tuple[Value, Value]:
    """`Tile.split_ratio`. It brings q near p by a power of two, found from their bits.

    A float's bits are its log2, to within 0.09.
    """
    p, q, shift = p * 2.0**_EXPONENT_OFFSET, q * 2.0**_EXPONENT_OFFSET, finfo(p.dtype).nmant
    k = (_bits(p) - _bits(q) + (1 << (shift - 1))) >> shift
    near = (_bits(q) + (k << shift)).view(q.dtype)
    return _as_float(k, p) * _LN2, (p - near) / (p + near)


def log2(x: Value) -> Value:
    k, rest = _log_parts(x)
    return _multiply_add(rest, 1 / _LN2, k)
