"""Assertions with the documented tolerances."""

import ml_dtypes
import numpy as np


def tolerance(dtype):
    dtype = np.dtype(dtype)
    return {8: 1e-12, 4: 1e-5}.get(dtype.itemsize) or 4 * float(ml_dtypes.finfo(dtype).eps)


def _compare(actual, expected, allowed):
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    wide = actual.astype(np.float64)
    np.testing.assert_array_equal(wide[~finite], expected[~finite])
    # A 16-bit type cannot hold anything between 0 and its smallest step.
    floor = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal) if actual.itemsize == 2 else 0
    error, allowed = abs(wide[finite] - expected[finite]), allowed[finite] + floor
    assert np.all(error <= allowed), f"off by {error.max():.3g}:\n{actual}\nexpected\n{expected}"


def assert_relative(actual, expected, rtol=None, atol=0.0):
    """Each value is close in relative terms, so 0 must be exactly 0."""
    expected = np.asarray(expected, np.float64)
    _compare(actual, expected, np.asarray(abs(expected) * (rtol or tolerance(actual.dtype)) + atol))


def assert_rowwise(actual, expected, rtol=None, axis=-1):
    """Each value is close, judged against the largest along `axis` (None: of all)."""
    expected = np.asarray(expected, np.float64)
    largest = abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(axis, keepdims=True)
    allowed = np.broadcast_to(largest * (rtol or tolerance(actual.dtype)), expected.shape)
    _compare(actual, expected, allowed)


def ulps(actual, exact):
    """The largest error, in units in the last place of float32."""
    spacing = np.spacing(abs(exact).astype(np.float32)).astype(np.float64)
    return float((abs(actual - exact) / spacing).max())
