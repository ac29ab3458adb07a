"""Reads a saved reference."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from crossent.evaluate.language_model.digests import file_digest
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.reference import format
from crossent.evaluate.language_model.reference.head import Head
from crossent.evaluate.language_model.surprisal import Predictions
from crossent.evaluate.language_model.tokens import Ids


class ReferenceFolder:
    """A finished reference. Opening one reads every file once, to compare it with its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest = format.read_manifest(path)
        if "files" not in manifest:
            raise ValueError(
                f"the reference {path} is unfinished; the command that began it will resume it"
            )
        for name, checksum in manifest["files"].items():
            if not (path / name).is_file():
                raise format.damaged(path, f"{name} is missing")
            if file_digest(path / name) != checksum:
                raise format.damaged(path, f"{name} has been cut or changed")
        self.shortcuts = frozenset(manifest["shortcuts"])
        sizes = [part["states"] for part in manifest["parts"]]
        self._names = [
            format.states_name(part, index)
            for part, files in enumerate(sizes)
            for index in range(len(files))
        ]
        self._file_starts = np.cumsum([0, *(size for part in sizes for size in part)])
        self._part_starts = np.cumsum([0, *map(sum, sizes)])

    def head(self) -> Head:
        tensors = safetensors.torch.load_file(self.path / format.HEAD)
        return Head(tensors["weight"], tensors.get("bias"), **self.manifest["head"])

    def part(self, number: int) -> list[Record]:
        """Return the records of one part, which were one buffer when they were saved."""
        path = self.path / format.documents_name(number)
        return format.read_documents_file(path, int(self._part_starts[number]))

    def records(self) -> Iterator[Record]:
        starts = self._part_starts / max(self._part_starts[-1], 1)
        for number in range(len(self.manifest["parts"])):
            records = self.part(number)
            shares = np.linspace(starts[number], starts[number + 1], len(records) + 1)[1:]
            for record, share in zip(records, shares.tolist(), strict=True):
                yield record._replace(share=share)

    def states(self, slots: Ids) -> Tensor:
        """Return the last hidden state before each of these scored tokens."""
        return self._read("hidden", slots)

    def predictions(self, start: int, count: int) -> Predictions:
        """Return the saved model's own results for `count` slots from `start`."""
        if not count:
            return Predictions.empty(0, compared=False)
        slots = np.arange(start, start + count)
        return Predictions(*(self._read(name, slots).numpy() for name in ("surprisal", "top")))

    def _read(self, name: str, slots: Ids) -> Tensor:
        """Read the tensor `name` at `slots`, with one slice for each run of neighbours."""
        files = np.searchsorted(self._file_starts, slots, side="right") - 1
        breaks = np.flatnonzero((np.diff(slots) != 1) | (np.diff(files) != 0)) + 1
        parts = []
        for first, stop in zip([0, *breaks], [*breaks, len(slots)], strict=True):
            start = int(slots[first] - self._file_starts[files[first]])
            with safe_open(self.path / self._names[files[first]], "pt") as file:
                parts.append(file.get_slice(name)[start : start + int(stop - first)])
        return torch.cat(parts)
