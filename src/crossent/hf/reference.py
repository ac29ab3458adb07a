"""A saved reference as a data set, and the loss that distils a student from it."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.reference.folder import ReferenceFolder
from crossent.evaluate.language_model.reference.format import HEAD, TOKENIZER
from crossent.evaluate.language_model.reference.head import Head
from crossent.evaluate.language_model.rows import Window, windows_of
from crossent.evaluate.language_model.runtimes.loading import load_tokenizer, longest_context
from crossent.evaluate.language_model.texts import TokenizedDocument
from crossent.evaluate.language_model.vocabulary import is_padded
from crossent.hf.call import at_least_one
from crossent.hf.distillation import HeadInputs, Objective, check_student, student_loss
from crossent.hf.head import count_classes, language_model_in

_IGNORED = -100


class Reference(Dataset[dict[str, Tensor]]):
    """A PyTorch data set of a teacher's saved predictions, to distil a student from.

    A reference is a folder that `crossent lm --save` or `score_text(..., save=)` wrote. Each item
    is one window: as many tokens as the teacher saw in one call, with its hidden states for those
    that were scored. Items are read from the disk as they are asked for. Of a multiple-choice
    question, only the right answer is among them.

    Args:
        folder: The reference's folder.

    Raises:
        ValueError: The folder is no reference, or is unfinished, damaged or from a newer release.

    Example:
        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
        >>> from crossent.evaluate import score_text
        >>> teacher = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=48))
        >>> student = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=24))
        >>> _ = score_text(teacher, ["a text", "another"], tokenizer=ByT5Tokenizer(), save="a.ref")
        >>> reference = Reference("a.ref")
        >>> reference.loss(student, reference.collate([reference[0], reference[1]])).backward()
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = ReferenceFolder(Path(folder))
        manifest = self._folder.manifest
        self._decoder_start: int | None = manifest["decoder_start"]
        self._starts = np.cumsum([0, *(part["windows"] for part in manifest["parts"])])
        # Each batch carries this id, as its states would mean nothing with another teacher's head.
        self._head_id = int(digest([manifest["files"][HEAD], manifest["head"]])[:15], 16)
        # The windows are stored in parts, and the part that was read last is kept.
        self._last_part: tuple[int, list[Window]] = -1, []
        self._heads: dict[tuple[torch.device, int], Head] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]  # This resolves a negative index, or raises IndexError.
        part = int(np.searchsorted(self._starts, index, side="right")) - 1
        cached_part, windows = self._last_part
        if cached_part != part:
            windows = self._windows(part)
            self._last_part = part, windows
        window = windows[index - self._starts[part]]
        # As in Transformers' causal models, a label stands one place after what predicts it.
        labels = np.full(len(window.inputs) + 1, _IGNORED)
        labels[window.columns + 1] = window.targets
        has_encoder = self._decoder_start is not None
        tokens = window.source if has_encoder else window.inputs
        item = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": labels}
        if has_encoder:
            item["decoder_input_ids"] = window.inputs
        return {name: torch.tensor(values) for name, values in item.items()} | {
            "teacher_states": self._folder.states(window.slots),
            "teacher_head": torch.tensor([self._head_id]),
        }

    def __getstate__(self) -> dict[str, Any]:
        """Leave the teacher's head out of a pickle, since a data loader's workers do not use it."""
        return vars(self) | {"_heads": {}}

    @staticmethod
    def collate(items: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Pad windows into a batch, for `loss`. It serves as a data loader's `collate_fn`.

        Args:
            items: Items of the data set.

        Returns:
            A dict of tensors, each with a row for each window.

        Example:
            >>> short, long = ({"labels": torch.tensor(ids)} for ids in ([5], [6, 7]))
            >>> Reference.collate([short, long])["labels"].tolist()
            [[5, -100], [6, 7]]
        """
        return {
            name: pad_sequence(
                [item[name] for item in items],
                batch_first=True,
                padding_value=_IGNORED if name == "labels" else 0,
            )
            for name in items[0]
        }

    @cached_property
    def tokenizer(self) -> Any:
        """The teacher's tokenizer, which the student must use too."""
        return load_tokenizer(self._folder.path / TOKENIZER, str(self._folder.path), False)

    def loss(
        self,
        student: nn.Module,
        batch: Mapping[str, Tensor],
        *,
        temperature: float = 1.0,
        divergence: str = "kl",
        label_weight: float = 0.0,
        normalizer: Any = None,
    ) -> Tensor:
        """The mean over the batch's scored tokens of KL(reference, student), in nats.

        It is exact over the whole vocabulary, and stores neither model's logits.

        Args:
            student: A model of the same vocabulary that `patch` takes, patched or not. It may be
                inside PEFT, DDP or `torch.compile`, and have any hidden size.
            batch: The result of `collate`, on any device.
            temperature: Divides both models' logits. The divergence is multiplied by its square.
            divergence: "kl"; "reverse_kl" for KL(student, reference); or "js" for Jensen-Shannon.
            label_weight: The share, from 0 to 1, that goes to the ordinary cross-entropy of the
                tokens. The divergence has the rest.
            normalizer: What the sum is divided by, in place of the number of scored tokens. With
                gradient accumulation, pass their number in all of a step's batches.

        Returns:
            A scalar, with gradients for the student.

        Raises:
            ValueError: An option is wrong, or the student or batch does not fit the reference.

        Example:
            >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
            >>> from crossent.evaluate import score_text
            >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=24)).eval()
            >>> _ = score_text(model, "a text", tokenizer=ByT5Tokenizer(), save="own.ref")
            >>> reference = Reference("own.ref")
            >>> loss = reference.loss(model, reference.collate([reference[0]]))
            >>> print(f"{loss.item():.3f}")  # A model does not differ from itself.
            0.000
        """
        objective = Objective(temperature, divergence, label_weight)
        if (batch["teacher_head"] != self._head_id).any():
            raise ValueError(f"this batch is from another teacher than that of {self._folder.path}")
        model = language_model_in(student)
        self._check_fits(model, batch)
        device = model.device if model.device.type != "meta" else torch.device("cpu")
        names = ("input_ids", "attention_mask", "decoder_input_ids")
        inputs = {name: batch[name].to(device) for name in names if name in batch}
        labels, states = batch["labels"][:, 1:], batch["teacher_states"]
        # A row's states are those of its scored tokens, followed by padding, which is dropped here.
        counts = (labels != _IGNORED).sum(1, keepdim=True)
        states = states[torch.arange(states.shape[1], device=states.device) < counts]
        count = torch.as_tensor(len(states) if normalizer is None else normalizer)

        def mean(layer: HeadInputs, targets: Tensor) -> Any:
            total = objective.total(self._head, states, layer, targets)
            return total / at_least_one(count.to(total.device))

        # The division comes first, as PEFT may add a penalty to what the model returns.
        return student_loss(student, inputs, labels, mean)

    def _head(self, device: torch.device, classes: int) -> Head:
        if (device, classes) not in self._heads:
            self._heads[device, classes] = self._folder.head().with_classes(classes).to(device)
        return self._heads[device, classes]

    def _check_fits(self, model: Any, batch: Mapping[str, Tensor]) -> None:
        check_student(model, has_encoder=self._decoder_start is not None)
        name, manifest = type(model).__name__, self._folder.manifest
        classes, saved = count_classes(model.get_output_embeddings()), manifest["classes"]
        if classes != saved and not is_padded(manifest["real_tokens"], saved, classes):
            raise ValueError(
                f"{name} predicts {classes:,} tokens and the reference {saved:,}; "
                "a student needs the teacher's vocabulary"
            )
        length, longest = batch["input_ids"].shape[1], longest_context(model.config)
        if longest is not None and length > longest:
            raise ValueError(
                f"{name} takes at most {longest:,} tokens, and a window has {length:,}; "
                "save the reference with a smaller --context"
            )

    def _windows(self, part: int) -> list[Window]:
        return [
            window
            for record in self._folder.part(part)
            if isinstance(document := record.content, TokenizedDocument)
            for index in document.counted
            for window in windows_of(
                document.texts[index],
                document.first_slot + document.slots[index].start,
                self._decoder_start,
            )
        ]
