import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from crossent.hf import patch
from hf.tiny import batch, tiny
from lm.tiny import save_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train(model, folder, **options):
    inputs = batch(rows=16)
    for row, labels in enumerate(inputs["labels"]):
        labels[: row % 6] = -100  # batches count different numbers of tokens
    rows = [{name: values[row] for name, values in inputs.items()} for row in range(16)]
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    return [*losses(trainer), trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {}), ("llama", {}), ("llama", {"label_smoothing_factor": 0.1})]
)
def test_gradient_accumulation(kind, options, tmp_path):
    model, plain = patch(tiny(kind)), tiny(kind)
    found, expected = train(model, tmp_path, **options), train(plain, tmp_path, **options)
    assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_the_example(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    folder = save_model(tmp_path / "model")
    (tmp_path / "text").write_text(EXAMPLE.read_text())
    arguments = ["--model", folder, "--text", str(tmp_path / "text"), "--length", "16"]
    patched, plain = (
        example["finetune"](example["parse_arguments"]([*arguments, *more]))
        for more in (["--save", str(tmp_path / "tuned")], ["--no-patch"])
    )
    assert patched.model(**batch()).logits is None
    assert len(losses(patched)) == 20
    assert losses(patched) == pytest.approx(losses(plain), rel=1e-4)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert torch.equal(saved.lm_head.weight, patched.model.lm_head.weight.cpu())
