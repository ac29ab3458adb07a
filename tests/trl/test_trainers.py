"""A few steps of each of TRL's trainers, patched and not."""

import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import crossent.hf
import crossent.trl
import trl
from crossent.trl import heads
from hf.tiny import tiny
from lm.tiny import TEXT, byte_level_tokenizer

PIECES = [TEXT[start : start + 9 + start % 5] for start in range(0, 64, 4)]
PROMPTS = {"prompt": PIECES[:8]}
SAMPLING = {"max_completion_length": 6, "temperature": 0.8}
GROUPS = SAMPLING | {"num_generations": 2, "beta": 0.1}
COMPLETIONS = PROMPTS | {"completion": PIECES[8:]}
PAIRS = PROMPTS | {"chosen": PIECES[8:], "rejected": PIECES[4:12]}
TRAINERS = {
    "SFT": (COMPLETIONS, {}),
    "SFT dft": (COMPLETIONS, {"loss_type": "dft"}),
    "SFT with LoRA": (COMPLETIONS, {}),
    "DPO": (PAIRS, {}),
    "DPO weighted": (PAIRS, {"use_weighting": True}),
    "KTO": (COMPLETIONS | {"label": [True, False] * 4}, {}),
    "GRPO": (PROMPTS, GROUPS),
    "GRPO with an entropy bonus": (PROMPTS, GROUPS | {"entropy_coef": 0.1}),
    "RLOO": (PROMPTS, GROUPS),
    "Distillation forward": (PROMPTS, SAMPLING | {"beta": 0.0}),
    "Distillation between": (PROMPTS, SAMPLING | {"beta": 0.3}),
    "Distillation reverse": (PROMPTS, SAMPLING | {"beta": 1.0}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders, as TRL loads its reference model again by name."""
    folder = tmp_path_factory.mktemp("models")
    options = {"vocab_size": 270, "eos_token_id": 0, "max_position_embeddings": 64}
    tiny("gemma2", final_logit_softcapping=2.0, **options).save_pretrained(folder / "student")
    tiny("cohere", logit_scale=0.5, hidden_size=24, **options).save_pretrained(folder / "teacher")
    return folder


def reward(completions, **_):
    return [sum(map(ord, completion)) % 7 / 7 for completion in completions]


def trainer_for(name, models, folder, change=lambda model: model):
    (columns, options), kind = TRAINERS[name], name.split()[0]
    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    config = getattr(trl, f"{kind}Config")(
        str(folder),
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        **options,
    )
    more = {"reward_funcs": reward} if "num_generations" in options else {}
    if kind == "Distillation":
        more["teacher_model"] = str(models / "teacher")
    if "LoRA" in name:
        more["peft_config"] = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    torch.manual_seed(0)
    data = Dataset.from_dict(columns)
    return getattr(trl, f"{kind}Trainer")(
        change(AutoModelForCausalLM.from_pretrained(models / "student")),
        args=config,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **more,
    )


def logged(trainer):
    trainer.train()
    trainer.evaluate()
    return {
        (index, name): value
        for index, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in ("time", "second", "per_s"))
    }


@pytest.mark.parametrize("name", TRAINERS)
def test_same_losses_figures_and_gradient_norms(name, models, tmp_path):
    plain = trainer_for(name, models, tmp_path)
    expected = logged(plain)
    crossent.trl.patch()
    with ExitStack() as stack:
        for theirs in (ChunkedLogProbFunction, ChunkedDivergenceFunction):
            stack.enter_context(mock.patch.object(theirs, "forward", side_effect=AssertionError))
        kernels = stack.enter_context(mock.patch.object(heads, "evaluate", wraps=heads.evaluate))
        trainer = trainer_for(name, models, tmp_path)
        found = logged(trainer)
    assert kernels.call_count >= 6
    assert all(abs(found[n, "grad_norm"] / expected[n, "grad_norm"] - 1) < 1e-4 for n in range(3))
    # Rewards and KL are differences of float32 sums near 50, whose steps are 4e-6.
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("name", ["SFT", "SFT with LoRA", "DPO", "GRPO", "Distillation between"])
def test_a_patched_model_says_once_that_trl_bypasses_it(name, models, tmp_path):
    trainer = trainer_for(name, models, tmp_path, crossent.hf.patch)
    with pytest.warns(UserWarning, match=r"no effect.*call crossent\.trl\.patch") as caught:
        trainer.train()
    assert sum("no effect" in str(warning.message) for warning in caught) == 1


def test_a_model_patched_inside_a_trainer_says_so_too(models, tmp_path):
    trainer = trainer_for("SFT", models, tmp_path)
    crossent.hf.patch(trainer.model)
    with pytest.warns(UserWarning, match=r"no effect.*call crossent\.trl\.patch"):
        trainer.train()


def test_both_patches_together(models, tmp_path):
    expected = logged(trainer_for("SFT", models, tmp_path))
    trainer = trainer_for("SFT", models, tmp_path)
    crossent.hf.patch(trainer.model)
    crossent.trl.patch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no effect")
        assert logged(trainer) == pytest.approx(expected, rel=1e-4)
