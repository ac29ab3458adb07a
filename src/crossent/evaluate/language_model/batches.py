"""Windows of all documents, run in batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crossent.evaluate.language_model.predictor import IGNORED, Predictor, predict
from crossent.evaluate.language_model.windows import Window
from crossent.evaluate.progress import Progress

# A CPU is already busy with a few hundred tokens. More would only take memory.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 8192


class Predictions(NamedTuple):
    """One value a token of all documents, end to end. Only those that are `scored` are set."""

    scored: NDArray[np.bool_]
    surprisal: NDArray[np.float64]
    """`[models, tokens]`, in nats."""
    top: NDArray[np.int32]
    """`[models, tokens]`: the token that was thought most likely."""
    divergence: NDArray[np.float64]


def run_windows(
    models: list[Predictor],
    ids: NDArray[np.int64],
    windows: list[Window],
    batch_size: int | None,
    progress: Progress,
) -> Predictions:
    shape = (len(models), len(ids))
    found = Predictions(
        np.zeros(len(ids), bool), np.zeros(shape), np.zeros(shape, np.int32), np.zeros(len(ids))
    )
    budget = _CPU_TOKENS if models[0].device.type == "cpu" else _ACCELERATOR_TOKENS
    done, total = 0, sum(window.length for window in windows)
    progress(done, total)
    for batch in _batches(windows, batch_size, budget):
        stats, divergence = predict(models, *_tensors(ids, batch))
        where = np.concatenate([np.arange(window.first, window.stop) for window in batch])
        found.scored[where] = True
        found.surprisal[:, where] = [-each.log_prob.numpy() for each in stats]
        found.top[:, where] = [each.argmax.numpy() for each in stats]
        if divergence is not None:
            found.divergence[where] = divergence.numpy()
        done += sum(window.length for window in batch)
        progress(done, total)
    return found


def _batches(windows: list[Window], size: int | None, tokens: int) -> Iterator[list[Window]]:
    """Longest first: little is padded, and a lack of memory shows at once."""
    windows = sorted(windows, key=lambda window: -window.length)
    start = 0
    while start < len(windows):
        longest = windows[start].length
        batch = windows[start : start + (size or max(tokens // longest, 1))]
        batch = [window for window in batch if 4 * window.length >= 3 * longest]
        yield batch
        start += len(batch)


def _tensors(ids: NDArray[np.int64], batch: list[Window]) -> tuple[Any, Any]:
    tokens = np.zeros((len(batch), batch[0].length), np.int64)
    targets = np.full_like(tokens, IGNORED)
    for row, window in enumerate(batch):
        start, first, stop = window
        tokens[row, : window.length] = ids[start : stop - 1]
        targets[row, first - 1 - start : window.length] = ids[first:stop]
    return torch.from_numpy(tokens), torch.from_numpy(targets)
