import runpy
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer

from crossent.hf import patch
from hf.tiny import batch, tiny
from hf.training import assert_same_training, trainer_for
from lm.tiny import save_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_gradient_accumulation(kind, smoothing, tmp_path):
    options = {"output_router_logits": True} if kind == "mixtral" else {}
    models = patch(tiny(kind, **options)), tiny(kind, **options)
    assert_same_training(*models, tmp_path, label_smoothing_factor=smoothing)


def test_label_smoothing_with_an_adapter_and_tuples(tmp_path):
    def model():
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
        return get_peft_model(tiny(), config)

    assert_same_training(patch(model()), model(), tmp_path, label_smoothing_factor=0.2)
    inputs = batch() | {"return_dict": False}
    found, expected = (
        trainer_for(each, tmp_path, label_smoothing_factor=0.2).compute_loss(each, dict(inputs))
        for each in (patch(tiny()), tiny())
    )
    torch.testing.assert_close(found, expected)


def peak_bytes(function):
    """The most memory that PyTorch's tensors took at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())))


def test_evaluating_the_loss_takes_no_more_memory_than_training(tmp_path):
    def peaks(model):
        trainer = trainer_for(model, tmp_path, rows=64, batch_size=64, steps=1)
        return peak_bytes(trainer.train), peak_bytes(trainer.evaluate)

    (training, evaluation), (_, plain) = (
        peaks(model) for model in (patch(tiny(vocab_size=80_000)), tiny(vocab_size=80_000))
    )
    assert evaluation <= training < 64 * 9 * 80_000 * 4 < plain  # The logits exceed the workspace.


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reader", ["metrics", "predict", "loss function", "subclass", "hook"])
def test_a_program_that_reads_logits_in_evaluation_gets_them(reader, smoothing, tmp_path):
    def logits_read(model):
        seen = []

        def note(logits):
            seen.append(torch.as_tensor(logits))
            return seen[-1].mean()

        class Reading(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **options):
                loss, output = super().compute_loss(model, inputs, True, **options)
                return loss + note(output.logits), output

        cls = Reading if reader == "subclass" else Trainer
        trainer = trainer_for(model, tmp_path, cls=cls, label_smoothing_factor=smoothing)
        if reader == "metrics":
            trainer.compute_metrics = lambda found: {"mean": note(found.predictions).item()}
        if reader == "loss function":
            trainer.compute_loss_func = lambda output, *_, **__: note(output.logits)
        if reader == "hook":
            model.register_forward_hook(lambda _, __, output: seen.append(output.logits))
        if reader == "predict":
            note(trainer.predict(trainer.eval_dataset).predictions)
        else:
            trainer.evaluate()
        return torch.cat(seen)

    assert torch.equal(logits_read(patch(tiny())), logits_read(tiny()))


def test_a_trainer_that_computes_its_own_loss_is_told_once(tmp_path):
    trainer = trainer_for(patch(tiny()), tmp_path)
    trainer.compute_loss_func = lambda output, *_, **__: output.logits.square().mean()
    with pytest.warns(UserWarning, match="patch has no effect on LlamaForCausalLM") as caught:
        trainer.train()
    assert sum("no effect" in str(warning.message) for warning in caught) == 1


def test_a_trainer_that_bypasses_forward_is_told_once(tmp_path):
    class Bypassing(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.model(inputs["input_ids"])[0].square().mean()

    with pytest.warns(UserWarning, match="Bypassing does not ask the model") as caught:
        trainer_for(patch(tiny()), tmp_path, cls=Bypassing).train()
    assert sum("no effect" in str(warning.message) for warning in caught) == 1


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
