"""Run by test_keras.py once for each back end, since a process can have only one."""

import sys
from pathlib import Path

import keras
import numpy as np

import crossent
from crossent.keras import SequenceLoss

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1, 6, (16, 5)) * (np.arange(5) < RNG.integers(2, 6, (16, 1)))
LABELS = TOKENS % 5 + 1
WEIGHTS = (RNG.uniform(0.5, 2, TOKENS.shape) * (RNG.random(TOKENS.shape) > 0.2)).astype("float32")


@keras.saving.register_keras_serializable(package="checks")
def doubled(labels, logits):
    return 2 * crossent.softmax_cross_entropy(logits, labels, reduction="none")


def make_model(loss, masked):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(6, 8, mask_zero=masked), keras.layers.Dense(6)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    model.compile(keras.optimizers.SGD(2.0), loss)
    return model


def textbook(model, weights):
    """The weighted sum, over the count of the weights that are not 0."""
    table, kernel, bias = (array.astype(np.float64) for array in model.get_weights())
    logits = table[TOKENS] @ kernel + bias
    picked = np.take_along_axis(logits, LABELS[..., None], -1)[..., 0]
    weights = np.broadcast_to(weights, TOKENS.shape)
    return ((np.log(np.exp(logits).sum(-1)) - picked) * weights).sum() / np.count_nonzero(weights)


def check_training(masked, sample_weight):
    model = make_model(SequenceLoss(), masked)
    weights = (1 if sample_weight is None else sample_weight.reshape(16, -1)) * (
        TOKENS != 0 if masked else 1
    )
    before = textbook(model, weights)
    labels = np.where(weights != 0, LABELS, -1)
    losses = model.fit(TOKENS, labels, sample_weight=sample_weight, epochs=20, verbose=0)
    np.testing.assert_allclose(losses.history["loss"][0], before, rtol=1e-5)
    assert textbook(model, weights) < before / 5


def check_saving(path):
    model = make_model(SequenceLoss(True, True, False, False, doubled, name="mine"), True)
    model.save(path)
    loaded = keras.saving.load_model(path)
    assert loaded.loss.get_config() == model.loss.get_config()
    found = loaded.evaluate(TOKENS, LABELS, sample_weight=np.full(TOKENS.shape, 3.0), verbose=0)
    np.testing.assert_allclose(found, 2 * textbook(model, TOKENS != 0), rtol=1e-5)


def check_stored(path):
    """A file that an earlier release wrote. tests/stored/README.md says how."""
    model = keras.saving.load_model(path)
    assert isinstance(model.loss, SequenceLoss)
    config = SequenceLoss(True, True, False, False, name="stored").get_config()
    assert model.loss.get_config() == config
    weights = WEIGHTS * (TOKENS != 0)
    # These flags divide by the sum of the weights, where `textbook` divides by their count.
    expected = textbook(model, weights) * np.count_nonzero(weights) / weights.sum()
    history = model.fit(TOKENS, LABELS, sample_weight=WEIGHTS, verbose=0).history
    np.testing.assert_allclose(history["loss"], [expected], rtol=1e-5)


def check_direct_calls():
    logits = keras.Variable(np.zeros((1, 2, 4), "float32"))
    by_sequence = SequenceLoss(sum_over_batch=False)([[0.0, 1.5]], logits, [[3, 0]])
    np.testing.assert_allclose(keras.ops.convert_to_numpy(by_sequence), [3 * np.log(4)], rtol=1e-6)
    column = SequenceLoss()(np.array([[[0], [3]]]), logits)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(column), np.log(4), rtol=1e-6)
    assert keras.ops.is_tensor(crossent.softmax(logits))
    with np.testing.assert_raises_regex(ValueError, r"sample_weight has shape \(1, 1\)"):
        SequenceLoss()([[0, 1]], logits, [[1.0]])
    if keras.backend.backend() == "torch":  # A variable keeps its gradient in any position.
        crossent.softmax_kl_divergence(
            [[[0.0, -np.inf, -np.inf, -np.inf]] * 2], logits
        ).sum().backward()
        np.testing.assert_allclose(logits.value.grad[0, 0], [-0.75, 0.25, 0.25, 0.25], rtol=1e-6)


def check_replicas(tf):
    """Two replicas take the step that one would."""
    alone = make_model(SequenceLoss(), False)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = make_model(SequenceLoss(), False)
    mirrored.set_weights(alone.get_weights())
    for model in alone, mirrored:
        model.fit(TOKENS, LABELS, verbose=0)
    np.testing.assert_allclose(mirrored.get_weights()[2], alone.get_weights()[2], atol=1e-6)


if __name__ == "__main__":
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        check_replicas(tf)
    check_training(False, None)
    check_training(True, None)
    check_training(False, WEIGHTS)
    check_training(True, WEIGHTS[:, 0])
    check_saving(Path(sys.argv[1]) / "model.keras")
    for release in "0.1.0", "0.2.0":
        check_stored(Path(__file__).parents[1] / "stored" / release / "sequence-loss.keras")
    check_direct_calls()
