"""What is no plain array keeps its meaning, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import torch

import crossent

MASKED = np.ma.masked_array([1.0, 0.0], [False, True])


@pytest.mark.parametrize("there", [np.array, torch.tensor, jnp.array, tf.constant])
def test_a_mask_is_never_dropped(there):
    logits = there([[0.0, 1.0], [2.0, 0.0]])
    for arguments in {"targets": [0, 1], "weights": MASKED}, {"targets": [MASKED, MASKED]}:
        with pytest.raises(ValueError, match="mask would be lost"):
            crossent.softmax_cross_entropy(logits, **arguments)


def test_a_list_of_scalars_keeps_its_gradient():
    def loss(first):
        return crossent.logsumexp([first, first * 0])

    variable, leaf = tf.Variable(0.0), torch.zeros((), requires_grad=True)
    with tf.GradientTape() as tape:
        value = loss(variable * 1)
    assert tape.gradient(value, variable) == 0.5
    assert torch.autograd.grad(loss(leaf), leaf)[0] == 0.5
    assert jax.grad(loss)(0.0) == 0.5


def test_a_frame_of_nullable_floats():
    frame = pd.DataFrame({"a": [0.5, None], "b": [0.5, 0.5]}, dtype="Float64")
    np.testing.assert_array_equal(crossent.entropy(frame[:1], base=2), [1])
    np.testing.assert_array_equal(crossent.softmax(frame), [[0.5, 0.5], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: tf.ragged.constant([[1.0], [1.0, 2.0]]), "ragged"),
        (lambda: tf.sparse.eye(2), "sparse"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1, 2)] * 2, layout=torch.jagged), "nested"),
        (lambda: scipy.sparse.eye_array(2), "sparse"),
    ],
)
def test_what_is_not_dense_is_named(make, kind):
    with pytest.raises(ValueError, match=f"one is {kind}"):
        crossent.softmax(make())


def test_pandas_classes_are_matched_by_label():
    p, q = (pd.Series(list(text)).value_counts(normalize=True) for text in ("aaab", "abbb"))
    assert crossent.kl_divergence(p, q) == pytest.approx(0.549306)
    frame, other = pd.DataFrame([p, q], index=[7, 8]), pd.DataFrame([q, q], index=[8, 7])
    assert crossent.kl_divergence(frame, q) == pytest.approx([0.549306, 0])
    assert crossent.kl_divergence(q, frame.T, axis=0) == pytest.approx([0.549306, 0])
    for name in (
        "cross_entropy",
        "js_divergence",
        "softmax_kl_divergence",
        "softmax_js_divergence",
        "softmax_cross_entropy",
        "sigmoid_cross_entropy",
    ):
        function = getattr(crossent, name)
        assert function(frame, other) == pytest.approx(function(frame, other[["a", "b"]].values))
        with pytest.raises(ValueError, match=r"different classes.*align"):
            function(frame, other.rename(columns={"b": "c"}))


def test_pandas_weights_of_classes_are_matched_and_rows_are_not():
    logits, labels = pd.DataFrame({"a": [1.0, 0], "b": [3.0, 2]}), pd.Series([0, 1], index=[1, 0])
    weights, plain = pd.Series({"b": 5.0, "a": 1.0}), logits.to_numpy()
    found = crossent.softmax_cross_entropy(logits, labels, class_weights=weights)
    assert found == crossent.softmax_cross_entropy(plain, [0, 1], class_weights=[1.0, 5.0])
    found = crossent.sigmoid_cross_entropy(logits, np.eye(2), positive_weight=weights)
    assert found == crossent.sigmoid_cross_entropy(plain, np.eye(2), positive_weight=[1.0, 5.0])
    found = crossent.sigmoid_cross_entropy(logits["a"], labels)
    assert found == crossent.sigmoid_cross_entropy([1.0, 0], [0, 1])
