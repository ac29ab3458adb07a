"""Turns a group of rows into the padded tensors of one call of the model."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from crossent.evaluate.language_model.rows import BatchRow, Window, prompt_length
from crossent.evaluate.language_model.tokens import Ids


class Batch(NamedTuple):
    """The inputs of one call of the model, and which of its logits are scored against what."""

    windows: list[Window]
    inputs: dict[str, Tensor]
    """The model's keyword arguments, such as `input_ids`."""
    rows: Tensor
    columns: Tensor
    """`logits[rows, columns]` are the logits that are scored."""
    targets: Tensor
    """The token that each of them predicts."""
    slots: Ids
    """The index of each in the arrays of results."""
    encoder_rows: Tensor | None = None
    """Where an encoder's prompts are shared, the index of each decoder row's prompt."""


def as_batch(rows: list[BatchRow]) -> Batch:
    """Return the batch of `rows`, in which the windows of one row share their prompt."""
    windows = [window for row in rows for window in row]
    row_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    indices, columns = np.arange(len(windows)), [window.columns for window in windows]
    shares_prompts, encoder_rows = len(windows) > len(rows), None
    if len(windows[0].source):
        sources = [row[0].source for row in rows]
        inputs = {
            "input_ids": padded(sources),
            "attention_mask": padded([np.ones_like(source) for source in sources]),
            "decoder_input_ids": padded([window.inputs for window in windows]),
        }
        encoder_rows = torch.from_numpy(row_of) if shares_prompts else None
    elif shares_prompts:
        indices = row_of
        inputs, columns = _packed_choices(rows)
    else:
        # Padding comes after a window's tokens, where a causal model cannot see it.
        tokens = padded([window.inputs for window in windows])
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return Batch(
        windows,
        inputs,
        torch.from_numpy(np.repeat(indices, [len(window.slots) for window in windows])),
        torch.from_numpy(np.concatenate(columns)),
        torch.from_numpy(np.concatenate([window.targets for window in windows])),
        np.concatenate([window.slots for window in windows]),
        encoder_rows,
    )


def _packed_choices(rows: list[BatchRow]) -> tuple[dict[str, Tensor], list[Ids]]:
    """Return the inputs of rows that hold a prompt and all its choices, and the scored columns.

    The prompt is branch 0, and each choice is another. The attention mask lets a choice see only
    the prompt and itself, and each choice's positions go on from the prompt's end. So the model
    gives the logits that it would give for each choice alone.
    """
    tokens, positions, branches, columns = [], [], [], []
    for row in rows:
        shared = prompt_length(row)
        parts = [row[0].inputs[:shared], *(window.inputs[shared:] for window in row)]
        lengths = [len(part) for part in parts]
        tokens.append(np.concatenate(parts))
        choice_positions = [shared + np.arange(length) for length in lengths[1:]]
        positions.append(np.concatenate([np.arange(shared), *choice_positions]))
        branches.append(np.repeat(np.arange(len(parts)), lengths))
        for window, start in zip(row, np.cumsum(lengths), strict=False):
            # A column after the prompt moves to where its choice now starts.
            own = window.columns
            columns.append(np.where(own < shared, own, own - shared + start))
    branch = padded(branches)
    query, key = branch[:, None, :, None], branch[:, None, None, :]
    visible = ((key == 0) | (key == query)).tril_()
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    inputs = {"input_ids": padded(tokens), "position_ids": padded(positions)}
    return inputs | {"attention_mask": mask}, columns


def padded(rows: list[Ids]) -> Tensor:
    """Return the rows as one tensor, with zeros after the shorter ones."""
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
