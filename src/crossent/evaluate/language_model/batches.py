"""Bundles in batches, and a batch as the tensors that a model takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from crossent.evaluate.language_model.bundles import Bundle
from crossent.evaluate.language_model.tokens import Ids


class Batch(NamedTuple):
    inputs: dict[str, Tensor]
    rows: Tensor
    columns: Tensor
    """With `rows`, the positions whose logits count."""
    targets: Tensor
    slots: Ids
    encoder_rows: Tensor | None = None
    """Each decoder row's prompt, where rows share one."""


def grouped(bundles: list[Bundle], size: int | None, tokens: int) -> Iterator[list[Bundle]]:
    """Widest first: little is padded, and a lack of memory shows at once."""
    bundles = sorted(bundles, key=lambda bundle: -bundle.width)
    start = 0
    while start < len(bundles):
        widest = bundles[start].width
        group = bundles[start : start + (size or max(tokens // widest, 1))]
        group = [bundle for bundle in group if 4 * bundle.width >= 3 * widest]
        yield group
        start += len(group)


def as_batch(bundles: list[Bundle], ids: Ids) -> Batch:
    passes = [each for bundle in bundles for each in bundle.passes]
    slots, counts = np.concatenate([p.slots for p in passes]), [len(p.slots) for p in passes]
    bundle_of = np.repeat(np.arange(len(bundles)), [len(bundle.passes) for bundle in bundles])
    rows, columns = np.arange(len(passes)), [each.columns for each in passes]
    shared, encoder_rows = len(passes) > len(bundles), None
    if len(passes[0].source):
        sources = [bundle.passes[0].source for bundle in bundles]
        inputs = {
            "input_ids": _padded(sources),
            "attention_mask": _padded([np.ones_like(source) for source in sources]),
            "decoder_input_ids": _padded([each.inputs for each in passes]),
        }
        encoder_rows = torch.from_numpy(bundle_of) if shared else None
    elif shared:
        rows, (inputs, columns) = bundle_of, _trees(bundles)
    else:
        # Padding comes after a window's tokens, where a causal model cannot see it.
        tokens = _padded([each.inputs for each in passes])
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    where = (np.repeat(rows, counts), np.concatenate(columns), ids[slots])
    row_tensor, column_tensor, targets = map(torch.from_numpy, where)
    return Batch(inputs, row_tensor, column_tensor, targets, slots, encoder_rows)


def _trees(bundles: list[Bundle]) -> tuple[dict[str, Tensor], list[Ids]]:
    """A row is a prompt and then its branches, each of which sees only the prompt and itself."""
    tokens, positions, branches, columns = [], [], [], []
    for bundle in bundles:
        fork = bundle.prompt_length
        parts = [bundle.passes[0].inputs[:fork], *(each.inputs[fork:] for each in bundle.passes)]
        lengths = [len(part) for part in parts]
        tokens.append(np.concatenate(parts))
        positions.append(
            np.concatenate([np.arange(fork), *(fork + np.arange(n) for n in lengths[1:])])
        )
        branches.append(np.repeat(np.arange(len(parts)), lengths))
        for each, start in zip(bundle.passes, np.cumsum(lengths), strict=False):
            columns.append(np.where(each.columns < fork, each.columns, each.columns - fork + start))
    branch = _padded(branches)
    seeing, seen = branch[:, None, :, None], branch[:, None, None, :]
    visible = ((seen == 0) | (seen == seeing)).tril_()
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    inputs = {"input_ids": _padded(tokens), "position_ids": _padded(positions)}
    return inputs | {"attention_mask": mask}, columns


def _padded(rows: list[Ids]) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
