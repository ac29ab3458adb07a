"""All documents' tokens end to end, and the forward passes that score them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.passages import Passage
from crossent.evaluate.language_model.tokens import Ids

_NO_TOKENS = np.zeros(0, np.int64)


class Pass(NamedTuple):
    """One call of the model, as a plain loop would make it."""

    source: Ids
    """What the encoder reads. Empty for a causal model."""
    inputs: Ids
    columns: Ids
    """The positions of `inputs` whose predictions count."""
    slots: Ids
    """Where the tokens that they predict lie in `Layout.ids`."""

    @property
    def length(self) -> int:
        return len(self.source) + len(self.inputs)


class Layout(NamedTuple):
    ids: Ids
    places: list[list[slice]]
    """For each document, where its passages' tokens lie."""
    passes: list[list[Pass]]
    """For each document."""


class Predictions(NamedTuple):
    """One value for each of `Layout.ids`. Only those of scored tokens are set."""

    surprisal: NDArray[np.float64]
    """`[models, tokens]`, in nats."""
    top: NDArray[np.int32]
    """`[models, tokens]`: the token that was thought most likely."""
    divergence: NDArray[np.float64]


def lay_out(documents: list[list[Passage]], decoder_start: int | None) -> Layout:
    """`decoder_start` is the token that an encoder's decoder begins with."""
    parts, all_places, all_passes, offset = [], [], [], 0
    for passages in documents:
        places, passes = [], []
        # Equal choices share their figures, so that rounding cannot break their tie.
        known: dict[tuple[bytes, bytes], slice] = {}
        for passage in passages:
            ids = np.concatenate([np.array(passage.lead, np.int64), passage.tokens.ids])
            key = ids.tobytes(), passage.scored.tobytes()
            if key not in known:
                known[key] = slice(offset + len(passage.lead), offset + len(ids))
                passes += _passes(passage, ids, offset, decoder_start)
                parts.append(ids)
                offset += len(ids)
            places.append(known[key])
        all_places.append(places)
        all_passes.append(passes)
    return Layout(np.concatenate(parts), all_places, all_passes)


def _passes(passage: Passage, ids: Ids, offset: int, decoder_start: int | None) -> list[Pass]:
    scored = np.concatenate([np.zeros(len(passage.lead), bool), passage.scored])
    passes = []
    for start, first, stop in passage.windows:
        targets = first + np.flatnonzero(scored[first:stop])
        if decoder_start is None:
            source, inputs, columns = _NO_TOKENS, ids[start : stop - 1], targets - 1 - start
        else:
            source, columns = ids[start:first], targets - first
            inputs = np.concatenate([[decoder_start], ids[first : stop - 1]])
        passes.append(Pass(source, inputs, columns, offset + targets))
    return passes
