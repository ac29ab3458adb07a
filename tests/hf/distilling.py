"""A few steps of `DistillationTrainer`. As a script, one rank's part of them."""

import sys
from pathlib import Path

import torch
from transformers import TrainingArguments

from crossent.hf import DistillationTrainer, Reference
from lm.tiny import language_model

OPTIONS = {"temperature": 2.0, "label_weight": 0.25}
LEARNING_RATE, STEPS = 0.1, 2


def student_model(kind="llama", **options):
    return language_model(kind, hidden_size=24, **options).train()


def trainer_for(student, folder, batch_size, accumulation, **options):
    """A step of eight windows takes the whole reference, so that their order does not matter."""
    arguments = TrainingArguments(
        Path(folder, "student"),
        max_steps=STEPS,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    reference = Reference(Path(folder, "ref"))
    datasets = {"train_dataset": reference, "eval_dataset": reference}
    return DistillationTrainer(student, arguments, **datasets, **OPTIONS)


if __name__ == "__main__":
    student = student_model()
    trainer = trainer_for(student, sys.argv[1], 2, 2, ddp_backend="gloo")
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    torch.save(student.state_dict(), Path(sys.argv[1], f"{trainer.args.process_index}.pt"))
    torch.distributed.destroy_process_group()
