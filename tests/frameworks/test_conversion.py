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
