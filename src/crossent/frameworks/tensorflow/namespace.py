"""The array API functions that crossent uses, on TensorFlow, for sizes that may be unknown."""

import functools
from typing import Any

import ml_dtypes
import tensorflow as tf

from crossent.formulas.operands import Array
from crossent.frameworks.tensorflow import modes

bool, uint8, int64, float32, float64 = tf.bool, tf.uint8, tf.int64, tf.float32, tf.float64
abs, exp, log, log1p = tf.abs, tf.exp, tf.math.log, tf.math.log1p
expand_dims, ones_like, zeros_like, roll = tf.expand_dims, tf.ones_like, tf.zeros_like, tf.roll
max, maximum, equal, not_equal = tf.reduce_max, tf.maximum, tf.equal, tf.not_equal
all, argsort, concat, int32, min = tf.reduce_all, tf.argsort, tf.concat, tf.int32, tf.reduce_min
ceil, floor, minimum = tf.math.ceil, tf.floor, tf.minimum
broadcast_to, permute_dims, reshape = tf.broadcast_to, tf.transpose, tf.reshape

_LONGEST_SUM = 16_384
"""On a CPU, XLA takes up to 15 times as long over float64 sums that are somewhat longer."""


def astype(array: Array, dtype: Any, copy: object = False) -> Array:
    return tf.cast(array, dtype)


def finfo(dtype: Any) -> Any:
    return ml_dtypes.finfo(dtype.as_numpy_dtype)  # type: ignore[no-untyped-call]


def full_like(array: Array, value: float) -> Array:
    return tf.zeros_like(array) + value


def log2(array: Array) -> Array:
    return log(array) / log(tf.constant(2, array.dtype))


def sum(array: Array, axis: Any = None, keepdims: object = False) -> Array:
    """Sum in float64, as TensorFlow's float32 sum of 50,000 terms is off by over 10 ulp."""
    parts = [array]
    length = array.shape[-1] if axis == -1 else None
    if length and _LONGEST_SUM < length <= 4 * _LONGEST_SUM and modes.is_under_xla():
        parts = [array[..., k : k + _LONGEST_SUM] for k in range(0, length, _LONGEST_SUM)]
    first, *others = (tf.reduce_sum(tf.cast(part, float64), axis, keepdims) for part in parts)
    return tf.cast(functools.reduce(tf.add, others, first), array.dtype)


def tanh(array: Array) -> Array:
    """A tanh that gives equal results for equal values, which the formulas need of a row's peak.

    In float64 TensorFlow rounds an array's last few elements differently, so those are padding.
    """
    if array.dtype != float64:
        return tf.tanh(array)
    padded = tf.pad(tf.reshape(array, [-1]), [[0, 16]])
    return tf.reshape(tf.tanh(padded)[:-16], tf.shape(array))


def where(condition: Array, chosen: Array, other: Array) -> Array:
    """A Python number takes the type of the tensor beside it."""
    dtype = (chosen if tf.is_tensor(chosen) else other).dtype
    return tf.where(condition, *[tf.convert_to_tensor(value, dtype) for value in (chosen, other)])


def argmax(array: Array, axis: int, keepdims: object) -> Array:
    first = tf.argmax(array, axis)
    return tf.expand_dims(first, axis) if keepdims else first
