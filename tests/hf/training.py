"""A few steps of `Trainer`, patched and not."""

import warnings
from unittest import mock

import pytest
import torch
from transformers import Trainer, TrainingArguments

import crossent.hf.loss
from hf.tiny import batch


def trainer_for(
    model, folder, *, make_batch=batch, cls=Trainer, rows=16, batch_size=2, steps=4, **options
):
    inputs = make_batch(rows=rows)
    for row, labels in enumerate(inputs["labels"]):
        labels[: row % 6] = -100  # batches count different numbers of tokens
    examples = [{name: values[row] for name, values in inputs.items()} for row in range(rows)]
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        gradient_accumulation_steps=3,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **{"use_cpu": True} | options,
    )
    return cls(model, arguments, train_dataset=examples, eval_dataset=examples)


def figures(trainer):
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    found = [entry[name] for entry in steps for name in ("loss", "grad_norm")]
    return [*found, trainer.evaluate()["eval_loss"]]


def assert_same_training(model, plain, folder, **options):
    """Also that every call of `model`, in training and evaluation, is one of crossent's."""
    expected, calls = figures(trainer_for(plain, folder, **options)), []
    model.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    fused = mock.Mock(wraps=crossent.linear_cross_entropy)
    with (
        mock.patch.object(crossent.hf.loss, "linear_cross_entropy", fused),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*no effect")
        found = figures(trainer_for(model, folder, **options))
    assert set(calls) == {True, False}
    assert fused.call_count == len(calls)
    assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
