"""An epoch of `fit`, beside Keras's own loss. `KERAS_BACKEND` picks the framework."""

from collections.abc import Callable, Iterator

import keras
import numpy as np

from benchmarks.breadth.cases import Case, between
from crossent.keras import SequenceLoss

BATCH, STEPS, WIDTH = 16, 10, 32


def epoch(loss: keras.losses.Loss, tokens: np.ndarray, classes: int) -> Callable[[], object]:
    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(classes, WIDTH), keras.layers.Dense(classes)
    model = keras.Sequential([keras.Input((tokens.shape[1] - 1,), dtype="int32"), *layers])
    model.compile("sgd", loss)
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
    return lambda: model.fit(tokens[:, :-1], tokens[:, 1:], **options).history["loss"]


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for low, high in (30, 100), (4000, 10_000):
        classes, time = between(rng, low, high), between(rng, 20, 50)
        tokens = rng.integers(classes, size=(BATCH * STEPS, time + 1), dtype=np.int32)
        losses = SequenceLoss(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        calls = (epoch(loss, tokens, classes) for loss in losses)
        yield Case(
            "Keras", f"fit on {keras.backend.backend()}", f"{BATCH * time} x {classes:,}", *calls
        )
