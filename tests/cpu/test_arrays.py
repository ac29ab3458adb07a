"""Strides, byte order, `out=`, memory maps and sizes past 32 bits, on NumPy arrays."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import crossent
from allocations import peak_bytes
from compare import assert_relative, assert_rowwise, ulps
from crossent.frameworks.numpy import ARRAYS, CPU, NUMPY
from crossent.kernels.cpu import calls, launch


def unaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)
    shifted = memory[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


VIEWS = {
    "fortran": np.asfortranarray,
    "every_other_class": lambda x: x[..., ::2],
    "reversed_classes": lambda x: x[..., ::-1],
    "reversed_rows": lambda x: x[::-1, ::-1, ::-1],
    "last_step_dropped": lambda x: x[:, :, :-1],
    "cut_on_every_axis": lambda x: x[:, 1:, 1:, 1:],
    "channels_first": lambda x: np.moveaxis(np.moveaxis(x, -1, 1).copy(), 1, -1),
    "broadcast_rows": lambda x: np.broadcast_to(x[0, 0], x.shape),
    "broadcast_classes": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "big_endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "one_row": lambda x: x[0, 0, 0, ::2],
}


@pytest.mark.parametrize("width", [6, 40, 600, 4200])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, width, monkeypatch):
    monkeypatch.setattr(calls, "_PIECE_ELEMENTS", 1000)
    rng = np.random.default_rng(0)
    logits = VIEWS[view](rng.standard_normal((2, 3, 19, width), np.float32))
    labels = rng.integers(logits.shape[-1], size=logits.shape[:-1][::-1]).T
    before = logits.copy()
    loss, gradient = crossent.softmax_cross_entropy_and_grad(logits, labels, reduction="none")
    log_p = scipy.special.log_softmax(before.astype(np.float64), -1)
    one_hot = np.arange(logits.shape[-1]) == labels[..., None]
    assert_relative(np.asarray(loss), -(log_p * one_hot).sum(-1))
    assert_rowwise(gradient, np.exp(log_p) - one_hot)
    np.testing.assert_array_equal(logits, before)


@pytest.mark.parametrize("width", [6, 40, 256, 600, 2048, 4200])
def test_out_touches_nothing_around_it(width):
    memory = np.random.default_rng(1).standard_normal((21, width + 2), np.float32)
    expected = memory.copy()
    expected[1:-1, 1:-1] = crossent.softmax(memory[1:-1, 1:-1].copy())
    inside = memory[1:-1, 1:-1]
    assert crossent.softmax(inside, out=inside) is inside
    np.testing.assert_array_equal(memory, expected)


def test_out_may_overlap_the_logits_or_have_another_order():
    memory = np.random.default_rng(2).standard_normal((40, 300), np.float32)
    expected = crossent.log_softmax(memory[:-1])
    np.testing.assert_array_equal(
        crossent.log_softmax(memory[:-1], out=np.empty((300, 39), np.float32).T), expected
    )
    np.testing.assert_array_equal(crossent.log_softmax(memory[:-1], out=memory[1:]), expected)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("width", [2049, 50_257])
def test_wide_rows_whether_or_not_their_exponentials_are_kept(keeps, width, monkeypatch):
    monkeypatch.setattr(launch, "_keeps_exponentials", lambda *_: keeps)
    monkeypatch.setattr("crossent.kernels.cache._kernels", {})
    monkeypatch.setattr(NUMPY, "plans", {})
    logits = 4 * np.random.default_rng(0).standard_normal((11, width), np.float32)
    logits[1] += 1e4
    logits[2, :-5] = -np.inf
    exact = np.exp(logits.astype(float) - logits.max(-1, keepdims=True))
    exact /= exact.sum(-1, keepdims=True)
    assert ulps(crossent.softmax(logits), exact) <= 8
    labels = np.array([width - 1] * 10 + [-100])
    crossent.softmax_cross_entropy_and_grad(logits, labels, reduction="sum", out=logits)
    exact[:, -1] -= 1
    assert ulps(logits, exact * (labels >= 0)[:, None]) <= 8


def test_a_refused_call_leaves_out_alone():
    logits = np.ones((3, 4))
    with pytest.raises(ValueError, match="4 at position 2"):
        crossent.softmax_cross_entropy_and_grad(logits, [0, 1, 4], out=logits)
    assert (logits == 1).all()


def test_a_memory_map_is_not_copied(tmp_path):
    logits = np.random.default_rng(3).standard_normal((4, 500, 2000), np.float32)
    np.save(tmp_path / "logits.npy", logits)
    mapped, labels = np.load(tmp_path / "logits.npy", mmap_mode="r")[:, :-1], np.ones((4, 499), int)
    expected = crossent.softmax_cross_entropy(logits[:, :-1].copy(), labels)
    loss = partial(crossent.softmax_cross_entropy, mapped, labels)
    assert loss() == expected
    assert peak_bytes(loss) < logits.nbytes / 100


def test_more_than_2_to_the_31_elements():
    logits = np.zeros(2**31 + 2**16, np.float16)  # Pages that are only read take no memory.
    logits[-3] = 30
    rest = (logits.size - 1) * np.exp(-30.0)
    stats = crossent.token_stats(logits, logits.size - 3)
    assert stats.argmax == logits.size - 3
    assert stats.log_prob == pytest.approx(-np.log1p(rest), rel=1e-6)
    rows = crossent.logsumexp(logits.reshape(-1, 2**16))
    assert rows[[0, -1]] == pytest.approx([np.log(2**16), 30], rel=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_converts_exactly(dtype):
    def convert(values, to):
        return CPU.convert(values, np.empty(values.shape, to))

    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        halfway = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
        near = [np.nextafter(halfway, np.float32(side)) for side in (-np.inf, np.inf)]
        values = np.concatenate([wide, halfway, *near, np.float32([65520, 1e30, 3.4e38, 1e-30])])
        expected = values.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(convert(every, np.float32), wide)
    np.testing.assert_array_equal(convert(values, dtype).astype(np.float32), expected)


def test_an_unaligned_weight_is_not_copied_whole():
    weight = np.random.default_rng(4).standard_normal((20_000, 100), np.float32)
    hidden = weight[:8] / 20
    loss = partial(crossent.linear_cross_entropy, hidden, targets=np.arange(8), workspace=2**20)
    shifted = unaligned(weight)
    assert loss(shifted) == pytest.approx(loss(weight), rel=1e-6)
    assert peak_bytes(lambda: loss(shifted)) < 1.2 * 2**20


def test_the_address_is_the_one_that_numpy_reports():
    array = np.zeros((5, 7))
    for view in (array, array[2:, ::-1], unaligned(array), np.zeros(())):
        assert ARRAYS.address(view) == view.ctypes.data


def test_a_plan_is_not_reused_for_other_strides_or_options():
    logits = np.random.default_rng(5).standard_normal((40, 40))
    for array in (logits, logits.T, logits[::-1], logits.astype(">f8")):
        for temperature in (1.0, 2.0, 2):
            expected = scipy.special.logsumexp(array / temperature, -1)
            assert_relative(crossent.logsumexp(array, temperature=temperature), expected)
