"""A `Trainer` that distils a student from a saved reference."""

from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset
from transformers import Trainer

from crossent.evaluate.language_model.vocabulary import check_same_vocabulary
from crossent.hf.distillation import Objective
from crossent.hf.reference import Reference


class DistillationTrainer(Trainer):
    """A `Trainer` that teaches its model to predict as a saved teacher does.

    Its loss is `Reference.loss`, as the mean over all the scored tokens of a step. It computes no
    logits, so it takes no `compute_metrics`, `compute_loss_func` or `label_smoothing_factor`.

    Args:
        *args: Those of `Trainer`. `train_dataset` is a `Reference`, or a `Subset` or
            `ConcatDataset` of those of one teacher; so is any `eval_dataset`.
        temperature, divergence, label_weight: As in `Reference.loss`.
        **kwargs: Those of `Trainer`. It needs no `data_collator`.

    Raises:
        ValueError: An option is wrong, or there is no reference to train or evaluate on.

    Example:
        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> from crossent.evaluate import score_text
        >>> teacher = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=48))
        >>> student = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=24))
        >>> _ = score_text(teacher, "a text", tokenizer=ByT5Tokenizer(), save="b.ref")
        >>> arguments = TrainingArguments("student", use_cpu=True, disable_tqdm=True)
        >>> trainer = DistillationTrainer(student, arguments, train_dataset=Reference("b.ref"))
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        {...}
        3
    """

    def __init__(
        self,
        *args: Any,
        temperature: float = 1.0,
        divergence: str = "kl",
        label_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        self._objective = Objective(temperature, divergence, label_weight)
        super().__init__(*args, **kwargs)
        reference = _reference_in(
            self.eval_dataset if self.train_dataset is None else self.train_dataset
        )
        if reference is None:
            raise ValueError("train_dataset must be a crossent.hf.Reference")
        self.reference = reference
        unsupported = {
            "compute_loss_func": self.compute_loss_func,
            "compute_metrics": self.compute_metrics,
            "label_smoothing_factor": self.args.label_smoothing_factor,
        }
        for name, value in unsupported.items():
            if value:
                raise ValueError(f"{name} needs logits, and DistillationTrainer computes none")
        if self.args.n_gpu > 1:
            raise ValueError("DistillationTrainer uses several GPUs through torchrun only")
        if hasattr(self.processing_class, "get_vocab"):
            names = "the reference and processing_class"
            check_same_vocabulary(reference.tokenizer, self.processing_class, names)
        # The collator is `Trainer`'s third parameter, so it may have come by position.
        collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        if collator is None:
            self.data_collator = reference.collate
        self.args.remove_unused_columns = False
        # This makes `Trainer` count the tokens of a whole step, and pass that count to the loss.
        self.model_accepts_loss_kwargs = True

    def compute_loss(
        self,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Override `Trainer.compute_loss` with `Reference.loss`."""
        options = vars(self._objective)
        loss = self.reference.loss(model, inputs, normalizer=num_items_in_batch, **options)
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            loss = loss * self.accelerator.num_processes  # DDP takes the mean of the ranks.
        return (loss, {"loss": loss}) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Override `Trainer.prediction_step` to give the loss alone, as there are no logits."""
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None


def _reference_in(data: Any) -> Reference | None:
    """The first reference in a data set, which may be a subset or a concatenation of them."""
    while isinstance(data, Subset | ConcatDataset):
        data = data.dataset if isinstance(data, Subset) else data.datasets[0]
    return data if isinstance(data, Reference) else None
