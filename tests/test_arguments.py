"""Bad arguments get an error that names the cause; unusual ones work."""

import numpy as np
import pytest
import scipy.special

import crossent

LOGITS, LABELS = np.zeros((2, 3)), [0, 1]
SEQUENCES = np.random.default_rng(0).standard_normal((2, 3, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": 1}, "base must be positive and not 1"),
        ({"temperature": 0}, "temperature must be a finite number"),
        ({"logit_scale": -1}, "logit_scale must be"),
        ({"softcap": np.nan}, "softcap must be"),
        ({"softcap": np.ones(2)}, "softcap must be a Python number"),
        ({"label_smoothing": 1.5}, "label_smoothing must be a finite number from 0 to 1"),
        ({"z_loss": -1}, "z_loss must be"),
        ({"reduction": "batchmean"}, "'batchmean'"),
        ({"reduction": "sum", "normalizer": 2}, "normalizer is the mean's denominator"),
        ({"normalizer": np.ones(2)}, "normalizer must be one number"),
        ({"weights": [[1], [1]]}, r"\(2, 1\).*\(2, 3\)"),
        ({"class_weights": [1, 1]}, r"\(2,\).*\(3,\)"),
        ({"axis": 2}, "no class axis 2"),
        ({"targets": [0.0, 1.0]}, "must be integers"),
        ({"targets": [0, -100], "ignore_index": None}, "-100 at position 1"),
        ({"logits": np.zeros((2, 0))}, "no classes"),
        ({"logits": LOGITS + 0j}, "real numbers"),
        ({"logits": np.ma.masked_equal(LOGITS, 0)}, "mask would be lost"),
        ({"logits": [0.0, 1.0], "targets": 0, "shift": True}, "shift needs a sequence"),
        ({"out": np.zeros((3, 2))}, r"\(3, 2\).*\(2, 3\)"),
        ({"out": np.zeros((2, 3), np.float32)}, "float32.*float64"),
        ({"out": np.broadcast_to(0.0, (2, 3))}, "can be written to"),
    ],
)
def test_refused(options, message):
    with pytest.raises(ValueError, match=message):
        crossent.softmax_cross_entropy_and_grad(**{"logits": LOGITS, "targets": LABELS} | options)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.uint64, ">i8"])
def test_label_types(dtype):
    assert crossent.softmax_cross_entropy(LOGITS, np.array(LABELS, dtype)) == pytest.approx(
        np.log(3)
    )


def test_numpy_scalars_as_options():
    options = {"label_smoothing": 0.25, "normalizer": 4, "temperature": 2.0, "base": 2}
    scalars = {name: np.float32(value) for name, value in options.items()}
    loss = crossent.softmax_cross_entropy(SEQUENCES[0], [0, 1, 2], **options)
    assert crossent.softmax_cross_entropy(SEQUENCES[0], [0, 1, 2], **scalars) == loss


def test_a_class_of_weight_0_is_not_looked_at():
    logits = [[np.nan, 0.0], [0.0, 0.0]]
    loss, gradient = crossent.softmax_cross_entropy_and_grad(logits, [0, 1], class_weights=[0, 3])
    assert loss == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, [[0, 0], [0.5, -0.5]])


def test_a_sequence_loss_function_in_the_old_position():
    with pytest.raises(ValueError, match="softmax_loss_function="):
        crossent.sequence_loss(SEQUENCES, np.zeros((2, 3), int), None, True, True, len)
    with pytest.raises(ValueError, match="must be True or False; got 1"):
        crossent.sequence_loss(SEQUENCES, np.zeros((2, 3), int), None, 1)


def test_a_sequence_loss_function_never_sees_padding():
    def by_scipy(*, labels, logits):
        assert (labels.shape, logits.shape) == ((6,), (6, 4))
        assert labels.min() >= 0
        return -scipy.special.log_softmax(logits, -1)[np.arange(6), labels]

    logits, targets, weights = SEQUENCES.copy(), [[0, 1, -1], [3, 2, 1]], [[1, 2, 0], [1, 1, 0.5]]
    logits[0, 2] = np.nan
    options = {"average_across_batch": False, "temperature": 2.0}
    custom = crossent.sequence_loss(
        logits, targets, weights, softmax_loss_function=by_scipy, **options
    )
    np.testing.assert_allclose(custom, crossent.sequence_loss(logits, targets, weights, **options))
    with pytest.raises(NotImplementedError, match="softmax_loss_function"):
        crossent.sequence_loss_and_grad(logits, targets, softmax_loss_function=by_scipy)
