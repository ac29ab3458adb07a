"""Turns a tokenized document into windows of model input, and groups those into rows of a batch.

A row is usually one window. The windows of a question's choices share a row, so that their prompt
is computed once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from crossent.evaluate.language_model.texts import TokenizedDocument, TokenizedText
from crossent.evaluate.language_model.tokens import Ids

_NO_TOKENS = np.zeros(0, np.int64)
# A shared row's attention mask is its width squared: 256 MiB at this limit.
_WIDEST = 8192
# A decoder attends to a copy of the encoded prompt for each choice.
_MOST_DECODED = 64


class Window(NamedTuple):
    """One call of the model, as a plain loop would make it."""

    source: Ids
    """What the encoder reads. Empty for a causal model."""
    inputs: Ids
    columns: Ids
    """The positions of `inputs` whose predictions count."""
    targets: Ids
    """The tokens that they predict."""
    slots: Ids
    """The index of each target in the arrays of results."""

    @property
    def length(self) -> int:
        return len(self.source) + len(self.inputs)


BatchRow = list[Window]
"""The windows that share one row of a batch, with the longest last."""


def windows_of(text: TokenizedText, first_slot: int, decoder_start: int | None) -> Iterator[Window]:
    """Yield a text's windows, whose scored tokens take the slots from `first_slot` on.

    `decoder_start` is an encoder-decoder model's first decoder input, and `None` for a causal
    model.
    """
    ids, lead = text.all_ids, len(text.lead)
    for start, first, stop in text.windows:
        predicted = first + np.flatnonzero(text.scored[first - lead : stop - lead])
        if decoder_start is None:
            source, inputs, columns = _NO_TOKENS, ids[start : stop - 1], predicted - 1 - start
            if text.repeats_lead and lead:
                inputs = np.concatenate([text.lead, inputs[lead:]])
        else:
            source, columns = ids[start:first], predicted - first
            inputs = np.concatenate([[decoder_start], ids[first : stop - 1]])
        slots = first_slot + np.arange(len(predicted))
        yield Window(source, inputs, columns, ids[predicted], slots)
        first_slot += len(predicted)


def rows_of(
    document: TokenizedDocument, first_slot: int, decoder_start: int | None, context: int
) -> list[BatchRow]:
    """Return a document's rows. Choices with the same prompt share one, as far as they fit."""
    # Equal choices have the same slots, and are run only once.
    distinct = dict(zip(document.slots, document.texts, strict=True))
    windows = [
        window
        for slots, text in distinct.items()
        for window in windows_of(text, first_slot + slots.start, decoder_start)
    ]
    if document.answer is None:
        return [[window] for window in windows]
    by_prompt: dict[tuple[bytes, bytes], list[Window]] = {}
    for window in sorted(_merged(windows), key=lambda each: each.length):
        prompt = window.source.tobytes(), window.inputs[: window.columns[0] + 1].tobytes()
        by_prompt.setdefault(prompt, []).append(window)
    rows = []
    for first, *others in by_prompt.values():
        rows.append([first])
        for window in others:
            if _fits([*rows[-1], window], context):
                rows[-1].append(window)
            else:
                rows.append([window])
    return rows


def prompt_length(row: BatchRow) -> int:
    """Return how many of their inputs the row's windows share."""
    return int(row[0].columns[0]) + 1


def width(row: BatchRow) -> int:
    """Return how many tokens the model reads for the row."""
    if len(row) == 1:
        return row[0].length
    prompt = prompt_length(row)
    return len(row[0].source) + prompt + sum(len(window.inputs) - prompt for window in row)


def _fits(row: BatchRow, context: int) -> bool:
    if len(row[0].source):
        return len(row) <= _MOST_DECODED
    return width(row) <= min(context, _WIDEST)


def _merged(windows: list[Window]) -> list[Window]:
    """Merge the windows with equal inputs, such as choices that differ only in their last token."""
    by_input: dict[tuple[bytes, bytes], list[Window]] = {}
    for window in windows:
        by_input.setdefault((window.source.tobytes(), window.inputs.tobytes()), []).append(window)
    return [
        same[0]._replace(
            columns=np.concatenate([window.columns for window in same]),
            targets=np.concatenate([window.targets for window in same]),
            slots=np.concatenate([window.slots for window in same]),
        )
        for same in by_input.values()
    ]
