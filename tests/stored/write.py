"""Write this folder's files with whichever crossent is imported. README.md has the commands."""

import sys
from functools import partial
from pathlib import Path

import numpy as np


def weights(*shape):
    """The values of every stored weight, which a test can make again without any file."""
    return np.sin(np.arange(1, 1 + np.prod(shape)) ** 2).reshape(shape).astype("float32")


def write_patched_models(folder):
    import torch

    import crossent.hf
    from stored.bigram import Bigram, reversed_forward

    for name in ("patched", "wrapped-then-patched"):
        model = Bigram().train()
        for parameter in model.parameters():
            parameter.data = torch.from_numpy(weights(*parameter.shape))
        if name == "wrapped-then-patched":
            model.forward = partial(reversed_forward, model)
        torch.save(crossent.hf.patch(model), folder / f"{name}.pt")


def write_keras_model(folder):
    import keras

    from crossent.keras import SequenceLoss

    layers = keras.layers.Embedding(6, 8, mask_zero=True), keras.layers.Dense(6)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    model.set_weights([weights(*array.shape) for array in model.get_weights()])
    model.compile("sgd", SequenceLoss(True, True, False, False, name="stored"))
    model.optimizer.build(model.trainable_variables)
    model.save(folder / "sequence-loss.keras")


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1])
    target.mkdir()
    write_patched_models(target)
    write_keras_model(target)
