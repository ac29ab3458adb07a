"""A batch: some rows, as the tensors that a model takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from crossent.evaluate.language_model.rows import BatchRow, Window, prompt_length
from crossent.evaluate.language_model.tokens import Ids


class Batch(NamedTuple):
    windows: list[Window]
    inputs: dict[str, Tensor]
    rows: Tensor
    columns: Tensor
    """With `rows`, the positions whose logits count."""
    targets: Tensor
    slots: Ids
    encoder_rows: Tensor | None = None
    """Each decoder row's prompt, where rows share one."""


def as_batch(rows: list[BatchRow]) -> Batch:
    windows = [window for row in rows for window in row]
    row_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    indices, columns = np.arange(len(windows)), [window.columns for window in windows]
    shared, encoder_rows = len(windows) > len(rows), None
    if len(windows[0].source):
        sources = [row[0].source for row in rows]
        inputs = {
            "input_ids": padded(sources),
            "attention_mask": padded([np.ones_like(source) for source in sources]),
            "decoder_input_ids": padded([window.inputs for window in windows]),
        }
        encoder_rows = torch.from_numpy(row_of) if shared else None
    elif shared:
        indices, (inputs, columns) = row_of, _trees(rows)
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


def _trees(rows: list[BatchRow]) -> tuple[dict[str, Tensor], list[Ids]]:
    """A row is a prompt and then its branches, each of which sees only the prompt and itself."""
    tokens, positions, branches, columns = [], [], [], []
    for row in rows:
        fork = prompt_length(row)
        parts = [row[0].inputs[:fork], *(window.inputs[fork:] for window in row)]
        lengths = [len(part) for part in parts]
        tokens.append(np.concatenate(parts))
        positions.append(
            np.concatenate([np.arange(fork), *(fork + np.arange(n) for n in lengths[1:])])
        )
        branches.append(np.repeat(np.arange(len(parts)), lengths))
        for each, start in zip(row, np.cumsum(lengths), strict=False):
            columns.append(np.where(each.columns < fork, each.columns, each.columns - fork + start))
    branch = padded(branches)
    seeing, seen = branch[:, None, :, None], branch[:, None, None, :]
    visible = ((seen == 0) | (seen == seeing)).tril_()
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    inputs = {"input_ids": padded(tokens), "position_ids": padded(positions)}
    return inputs | {"attention_mask": mask}, columns


def padded(rows: list[Ids]) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
