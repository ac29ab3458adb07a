"""The selection of each row's largest values, against a full sort."""

import ml_dtypes
import numpy as np
import pytest
import torch

import crossent
from crossent.frameworks import numpy as on_numpy
from crossent.frameworks.torch import arrays as on_torch
from crossent.kernels.cpu import top_k

TYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def assert_selects(ids, rows, count):
    """Ties may come in any order, so this compares the values, and checks that no id repeats."""
    ranked = np.nan_to_num(rows.astype(np.float64), nan=np.inf, posinf=np.inf, neginf=-np.inf)
    assert ids.dtype == np.int64
    assert ids.min(initial=0) >= 0
    np.testing.assert_array_equal(
        np.take_along_axis(ranked, ids, -1), -np.sort(-ranked)[..., :count]
    )
    assert (np.diff(np.sort(ids)) > 0).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_top_k_of_any_shape_and_order(dtype):
    rng = np.random.default_rng(0)
    for classes in (1, 2, 31, 32, 33, 64, 255, 257, 5000):
        rows = rng.standard_normal((2, 9, classes))
        rows[0, 0], rows[0, 1] = np.sort(rows[0, 0]), -np.sort(rows[0, 1])
        rows[0, 2], rows[0, 3], rows[0, 4], rows[0, 5] = 0, -np.inf, np.inf, np.nan
        rows[1, :4] = rng.choice([-np.inf, np.inf, np.nan, -np.nan, -0.0, 1.0], (4, classes))
        rows[1, 4, :-2] = -np.inf
        rows = rows.astype(dtype)
        for count in {min(k, classes) for k in (1, 3, 8, 15, 16, 17, 100, top_k.MAX_COUNT)}:
            assert_selects(top_k.largest(on_numpy.ARRAYS, rows, count), rows, count)


def test_top_k_keeps_the_digits_of_float64():
    rows = 1 + 1e-15 * np.random.default_rng(1).permutation(100)[None]
    assert_selects(on_numpy.ARRAYS.largest(rows, 5), rows, 5)


@pytest.mark.parametrize("count", [5, top_k.MAX_COUNT + 1])
def test_top_k_of_views_and_of_no_rows(count):
    whole = np.random.default_rng(2).standard_normal((400, 700), np.float32)
    for view in (whole[::3, 5:-7], whole[:, ::2], whole.T, whole[:0], whole[0]):
        assert_selects(on_numpy.ARRAYS.largest(view, count), view, count)
        assert_selects(on_torch.ARRAYS.largest(torch.from_numpy(view), count).numpy(), view, count)


def test_top_k_does_not_depend_on_the_threads():
    rows = np.random.default_rng(3).integers(9, size=(3001, 200)).astype(np.float32)
    found = []
    try:
        for threads in (1, 3):
            crossent.set_num_threads(threads)
            found.append(on_numpy.ARRAYS.largest(rows, 40))
    finally:
        crossent.set_num_threads(None)
    assert_selects(found[0], rows, 40)
    np.testing.assert_array_equal(*found)
