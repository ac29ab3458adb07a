"""Replays a saved reference in the place of its model."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.options import Options
from crossent.evaluate.language_model.reference.folder import ReferenceFolder
from crossent.evaluate.language_model.reference.format import TOKENIZER
from crossent.evaluate.language_model.report import ModelInfo
from crossent.evaluate.language_model.runtimes.loading import choose_device, load_tokenizer
from crossent.evaluate.language_model.runtimes.runtime import Runtime


class SavedModel(Runtime):
    """A model that knows only its own documents, and looks up hidden states by their slots."""

    def __init__(self, folder: Path, device: str | None, trusted: bool) -> None:
        self.reference = ReferenceFolder(folder)
        manifest = self.reference.manifest
        self.facts, self.decoder_start = ModelInfo(**manifest["model"]), manifest["decoder_start"]
        self.tokenizer = load_tokenizer(folder / TOKENIZER, str(folder), trusted)
        self.device = choose_device(device)
        self._head = self.reference.head().to(self.device)
        self.classes = len(self._head.weight)

    def logits(self, batch: Batch, pieces: list[slice]) -> Iterator[Tensor]:
        states = self.reference.states(batch.slots)
        return (self._head.logits(states[piece]) for piece in pieces)

    def may_batch(self, longest: int) -> bool:
        return True

    def digest(self) -> str:
        return digest(self.reference.manifest)

    def windows(self, options: Options) -> tuple[str, int, int]:
        """Return the protocol, context and stride that it was saved with, and refuse any others."""
        saved = self.reference.manifest["windows"]
        for name, value in saved.items():
            if getattr(options, name) not in (None, value):
                raise ValueError(f"{self.reference.path} was saved with --{name} {value}")
        return saved["protocol"], saved["context"], saved["stride"]
