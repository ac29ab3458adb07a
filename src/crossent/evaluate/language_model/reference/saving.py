"""Writes a reference, a buffer of records at a time.

Each file is whole or absent, and says which records it is from. So a resumed run, with any number
of ranks, only has to make the files that are missing.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from crossent.evaluate.language_model.batcher import Batcher
from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.digests import digest, file_digest
from crossent.evaluate.language_model.heads import BatchStats
from crossent.evaluate.language_model.options import MANIFEST
from crossent.evaluate.language_model.ranks import Ranks
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.reference import format
from crossent.evaluate.language_model.reference.head import head_of, hidden_states
from crossent.evaluate.language_model.rows import BatchRow, width
from crossent.evaluate.language_model.runtimes.hugging_face import TransformersModel
from crossent.evaluate.language_model.scorer import Scorer, check_tokens
from crossent.evaluate.language_model.stream import RecordBuffer, buffers, run_buffers
from crossent.evaluate.language_model.texts import TokenizedDocument
from crossent.evaluate.language_model.vocabulary import unpadded_size
from crossent.evaluate.progress import Progress, no_progress

# A long document's states go to several files, so that they need not fit in memory. An
# unfinished reference relies on this number, so another one needs a new format version.
_TOKENS_A_FILE = 1 << 14


class ReferenceWriter:
    """Saves a reference. Making one checks that the head can be replayed, and writes nothing."""

    def __init__(self, scorer: Scorer, folder: Path) -> None:
        model = scorer.first
        if not isinstance(model, TransformersModel):
            raise ValueError(
                f"{model.facts.model} cannot be saved, as its head cannot be replayed: "
                "only a Transformers model gives its hidden states and its head apart"
            )
        self._scorer, self._model, self._folder = scorer, model, folder
        self._parts = 0
        """How many parts the input has made so far."""
        self._schedule = Batcher(scorer.options.batch_size)
        with model.running():
            self._head = head_of(model)

    def save_all(self, records: Iterator[Record], ranks: Ranks, progress: Progress) -> None:
        """Save every missing part. Rank 0 calls this, while the others serve `save_part`."""
        manifest = self._begin()
        missing = self._missing(buffers(records), manifest.get("parts"))
        for _, error in run_buffers(self.save_part, missing, ranks, progress):
            if error is not None:
                raise error
        if "files" not in manifest:
            self._finish(manifest)
        ranks.release()

    def _begin(self) -> dict[str, Any]:
        """Return the manifest of an earlier run with the same settings, or write a new one."""
        folder, model, head = self._folder, self._model, self._head
        manifest = {
            "version": format.VERSION,
            "model": vars(model.facts),
            "model_checksum": self._scorer.digest,
            "windows": self._scorer.tokenizing.windows,
            "classes": len(head.weight),
            "real_tokens": unpadded_size(model.tokenizer),
            "decoder_start": model.decoder_start,
            "head": {name: getattr(head, name) for name in ("steps", "logit_scale", "softcap")},
        }
        if (folder / MANIFEST).exists():
            earlier = format.read_manifest(folder)
            if not model.files or earlier["model_checksum"] != manifest["model_checksum"]:
                raise self._refusal("is from another model, type or tokenizer")
            if earlier["windows"] != manifest["windows"]:
                raise self._refusal("is from other options (--protocol, --context or --stride)")
            return earlier
        folder.mkdir(parents=True, exist_ok=True)
        if any(path.name != MANIFEST + format.TEMPORARY for path in folder.iterdir()):
            raise self._refusal("has files that are not a reference's")
        format.write_manifest(folder, manifest)
        return manifest

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(
            f"--save {self._folder} {problem}. "
            "It is left as it was; name another folder, or delete it"
        )

    def _missing(
        self, every: Iterator[RecordBuffer], finished: list[Any] | None
    ) -> Iterator[RecordBuffer]:
        """Yield the buffers whose part is not there yet, and check the others against the input.

        `finished` lists the parts if the reference is already complete.
        """
        other_input = self._refusal("is from another input, or from other --field or --keep")
        for buffer in every:
            self._parts += 1
            if finished is not None and self._parts > len(finished):
                raise other_input
            checksum = _input_digest(buffer)
            part = self._metadata(format.documents_name(buffer.number))
            if part.get("input", checksum) != checksum:
                raise other_input
            states = _states_names(buffer.number, part)
            is_whole = part and all(
                self._metadata(name).get("input") == checksum for name in states
            )
            if not is_whole and finished is None:
                yield buffer
        if (self._folder / format.documents_name(self._parts)).exists():
            raise other_input

    def _metadata(self, name: str) -> dict[str, Any]:
        """Return a file's metadata, which is empty if the file is absent or cut short."""
        try:
            return format.read_metadata(self._folder / name)
        except (FileNotFoundError, SafetensorError):
            return {}

    def save_part(
        self, buffer: RecordBuffer, progress: Progress = no_progress
    ) -> ValueError | None:
        """Save one buffer as a part. A bad record's error is returned, for rank 0 to raise."""
        if not (self._folder / MANIFEST).exists():
            return ValueError(f"--save {self._folder} must be a folder that all machines share")
        contents = [self._scorer.tokenize(record) for record in buffer.records]
        for content in contents:
            if isinstance(content, ValueError) and not self._scorer.options.skip_bad:
                return content
        documents = [each for each in contents if isinstance(each, TokenizedDocument)]
        checksum, files = _input_digest(buffer), list(self._rows_by_file(documents))
        done, total = 0, sum(w.length for rows in files for row in rows for w in row)
        for index, rows in enumerate(files):
            name = format.states_name(buffer.number, index)
            if self._metadata(name).get("input") != checksum:
                for tokens in self._save_states(name, rows, checksum):
                    progress(done := done + tokens, total)
        part = format.documents_file(
            buffer.records,
            contents,
            input=checksum,
            windows=sum(len(each.texts[i].windows) for each in documents for i in each.counted),
            states=[sum(len(w.slots) for row in rows for w in row) for rows in files],
        )
        format.write_file(self._folder / format.documents_name(buffer.number), part)
        return None

    def _rows_by_file(self, documents: list[TokenizedDocument]) -> Iterator[list[BatchRow]]:
        """Yield the rows of each states file.

        A file's slots must be consecutive, and a question's rows are not in slot order, so they are
        kept together.
        """
        rows: list[BatchRow] = []
        start = tokens = 0
        for document in documents:
            own = self._scorer.rows([document], start)
            start += document.slot_count
            for together in [[row] for row in own] if document.answer is None else [own]:
                rows += together
                if (tokens := tokens + sum(map(width, together))) >= _TOKENS_A_FILE:
                    yield rows
                    rows, tokens = [], 0
        if rows:
            yield rows

    def _save_states(self, name: str, rows: list[BatchRow], checksum: str) -> Iterator[int]:
        """Run the rows and write their states file. Yield each batch's tokens, for the progress."""
        model, head = self._model, self._head
        slots = np.concatenate([window.slots for row in rows for window in row])
        start, count = slots.min(), len(slots)
        hidden = torch.empty(count, head.weight.shape[1], dtype=head.weight.dtype)
        surprisal, top = np.zeros(count), np.zeros(count, np.int32)

        def measure(batch: Batch) -> BatchStats:
            # After a trial that fails, its rows are run again, which overwrites their states.
            states: Tensor = hidden_states(model, batch)
            hidden[torch.from_numpy(batch.slots - start)] = states.cpu()
            return head.measure(states, batch)

        check_tokens(model, rows)
        with model.running():
            for batch, measured in self._schedule.run([model], measure, rows):
                surprisal[batch.slots - start] = -measured.log_prob[0]
                top[batch.slots - start] = measured.top[0]
                yield sum(window.length for window in batch.windows)
        results = {"surprisal": torch.from_numpy(surprisal), "top": torch.from_numpy(top)}
        facts = {"input": checksum, "shortcuts": sorted(self._schedule.taken)}
        content = safetensors.torch.save({"hidden": hidden} | results, format.as_metadata(facts))
        format.write_file(self._folder / name, content)

    def _finish(self, manifest: dict[str, Any]) -> None:
        """Write what is saved once, and then the manifest that lists every file."""
        folder, head = self._folder, self._head.to("cpu")
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        content = safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()})
        format.write_file(folder / format.HEAD, content)
        self._model.tokenizer.save_pretrained(folder / format.TOKENIZER)
        written = filter(Path.is_file, (folder / format.TOKENIZER).rglob("*"))
        names = [format.HEAD, *sorted(path.relative_to(folder).as_posix() for path in written)]
        parts, shortcuts = [], {"fused"} if head.weight.itemsize >= 4 else set()
        for number in range(self._parts):
            facts = format.read_metadata(folder / format.documents_name(number))
            parts.append({"windows": facts["windows"], "states": facts["states"]})
            names.append(format.documents_name(number))
            for name in _states_names(number, facts):
                shortcuts.update(format.read_metadata(folder / name)["shortcuts"])
                names.append(name)
        files = {name: file_digest(folder / name) for name in names}
        finished = {"parts": parts, "shortcuts": sorted(shortcuts), "files": files}
        format.write_manifest(folder, manifest | finished)


def _states_names(number: int, part: dict[str, Any]) -> list[str]:
    return [format.states_name(number, index) for index in range(len(part.get("states", ())))]


def _input_digest(buffer: RecordBuffer) -> str:
    return digest([record.digest() for record in buffer.records])
