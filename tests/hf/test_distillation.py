"""`Reference` and `DistillationTrainer`, against a plain loop over both models in float64."""

import copy
import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AdaLoraConfig, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForMaskedLM, TrainingArguments

import crossent.hf
from crossent.evaluate import score_text
from crossent.hf import DistillationTrainer, Reference
from hf.distilling import LEARNING_RATE, OPTIONS, STEPS, student_model, trainer_for
from hf.tiny import assert_same_gradients, gradients, tiny
from lm.test_ranks import ENVIRONMENT, free_port
from lm.tiny import (
    TEXT,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    encode,
    encoder_decoder,
    language_model,
    random_words,
)

TOKENIZER = byte_level_tokenizer()
_RNG = random.Random(0)
TEXTS = [random_words(_RNG, 1, 6) for _ in range(4)]
REPLIES = [
    {"prompt": "The cat", "completion": " sat on"},
    {"prompt": "So", "choices": [" a mat", " the dog left"], "answer": 1},
]


def teacher_model():
    return language_model("gemma2", final_logit_softcapping=4.0)


def windows():
    """Each window's tokens, and how many at its end are scored."""
    long = [0, *encode(TOKENIZER, TEXT)]
    found = [(long[:33], 32), (long[-33:], len(long) - 33)]
    found += [([0, *(ids := encode(TOKENIZER, text))], len(ids)) for text in TEXTS]
    for prompt, reply in (("The cat", " sat on"), ("So", " the dog left")):
        found.append((encode(TOKENIZER, prompt + reply), len(encode(TOKENIZER, reply))))
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, documents = tmp_path_factory.mktemp("distillation"), [TEXT, "", *TEXTS, *REPLIES]
    score_text(teacher_model(), documents, tokenizer=TOKENIZER, save=folder / "ref")
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder / "ref")


def plain_loss(student, temperature=1.0, divergence="kl", label_weight=0.0):
    teacher, losses = teacher_model().double(), []
    for ids, scored in windows():
        inputs, targets = torch.tensor([ids[:-1]]), torch.tensor(ids[-scored:])
        p, q = (model(input_ids=inputs).logits[0, -scored:] for model in (teacher, student))
        own = torch.nn.functional.cross_entropy(q, targets, reduction="none")
        p, q = ((logits / temperature).log_softmax(-1) for logits in (p.detach(), q))
        # The teacher gives a student's padding probability 0.
        q, padding = q[:, :270], q[:, 270:].exp().sum(-1)
        m, log_shared = ((p.exp() + q.exp()) / 2).log(), q.logsumexp(-1, keepdim=True)
        divergences = {
            "kl": (p.exp() * (p - q)).sum(-1),
            "reverse_kl": ((q - log_shared).exp() * (q - log_shared - p)).sum(-1)
            - log_shared[:, 0],
            "js": ((p.exp() * (p - m) + q.exp() * (q - m)).sum(-1) + padding * math.log(2)) / 2,
        }
        soft = temperature**2 * divergences[divergence]
        losses.append((1 - label_weight) * soft + label_weight * own)
    return torch.cat(losses).mean()


def assert_plain(reference, student, **options):
    exact = copy.deepcopy(student).double()
    expected = plain_loss(exact, **options)
    found = reference.loss(student, reference.collate(list(reference)), **options)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (found + expected).backward()
    assert_same_gradients({n: g.double() for n, g in gradients(student).items()}, gradients(exact))


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl", "js"])
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "mixed"])
def test_loss_and_gradients(reference, divergence, options):
    assert_plain(reference, student_model(), divergence=divergence, **options)


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl", "js"])
def test_a_student_pays_for_what_it_gives_its_padding(reference, divergence):
    student = student_model(vocab_size=320)
    assert_plain(reference, student, divergence=divergence, temperature=2.0)
    assert student.lm_head.weight.grad[270:].abs().min() > 0


def test_a_penalty_of_peft_is_not_divided_by_the_tokens(reference):
    config = AdaLoraConfig(target_modules=["q_proj"], total_step=10, task_type="CAUSAL_LM")
    student, batch = get_peft_model(student_model(), config), reference.collate(list(reference))
    tokens = {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}
    penalty = student(**tokens).loss - student.get_base_model()(**tokens).loss
    expected = plain_loss(copy.deepcopy(student).double()) + penalty
    assert penalty > 0.01
    assert reference.loss(student, batch).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*embedding")
def test_an_adapter_on_the_head_for_only_some_tokens_is_refused(reference):
    config = LoraConfig(
        target_modules=["lm_head"], alora_invocation_tokens=[5], task_type="CAUSAL_LM"
    )
    with pytest.raises(ValueError, match="depends on alora_offsets"):
        reference.loss(get_peft_model(student_model(), config), reference.collate([reference[0]]))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoder_is_a_student_only_as_a_decoder(reference, family):
    batch = reference.collate([reference[2]])
    with pytest.raises(ValueError, match="would see the tokens that it predicts"):
        reference.loss(tiny(family, vocab_size=270), batch)
    assert reference.loss(tiny(family, vocab_size=270, is_decoder=True), batch) > 0


def with_lora():
    config = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return get_peft_model(student_model(), config)


def with_prompt():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return get_peft_model(student_model(), config)


def checkpointed():
    model = student_model()
    model.gradient_checkpointing_enable()
    return model


STUDENTS = {
    "tied": lambda: student_model("gpt2").eval(),
    "bias": lambda: student_model("phi"),
    "cap": lambda: student_model("gemma2", final_logit_softcapping=1.5),
    "scale": lambda: student_model("granite", logits_scaling=4.0),
    "padded": lambda: student_model(vocab_size=288),
    "patched": lambda: crossent.hf.patch(student_model()),
    "checkpointed": checkpointed,
    "LoRA": with_lora,
    "learned prompt": with_prompt,
}


@pytest.mark.filterwarnings("ignore:.*(embedding|no effect)")
@pytest.mark.parametrize("name", STUDENTS)
def test_students(reference, name):
    student = STUDENTS[name]()
    assert_plain(reference, student, **OPTIONS)
    assert student(input_ids=torch.tensor([[3, 4]])).logits.shape[-1] >= 270


def test_a_compiled_student_and_a_normalizer(reference):
    student, batch = student_model(), reference.collate([reference[-1], reference[2]])
    mean, count = reference.loss(student, batch), windows()[-1][1] + windows()[2][1]
    total = reference.loss(torch.compile(student, backend="eager"), batch, normalizer=1)
    assert total.item() == pytest.approx(mean.item() * count, rel=1e-5)


def test_an_encoder_decoder_student(tmp_path):
    teacher, student = encoder_decoder("t5"), encoder_decoder("bart")
    student.final_logits_bias.normal_()
    options = {"tokenizer": TOKENIZER, "save": tmp_path, "against": student}
    expected = score_text(teacher, REPLIES, **options).against.kl_divergence
    reference = Reference(tmp_path)
    batch = reference.collate(list(reference))
    assert reference.loss(student, batch).item() == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="is of an encoder-decoder model"):
        reference.loss(student_model(), batch)


def test_it_can_be_sent_to_a_data_loaders_workers(reference):
    reference.loss(student_model(), reference.collate([reference[0]]))
    sent = pickle.loads(pickle.dumps(reference))
    assert len(sent) == len(windows())
    torch.testing.assert_close(sent[5], reference[5], rtol=0, atol=0)


def plain_steps():
    student, losses = student_model().double(), []
    optimiser = torch.optim.SGD(student.parameters(), LEARNING_RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        losses.append(plain_loss(student, **OPTIONS))
        losses[-1].backward()
        optimiser.step()
    losses.append(plain_loss(student, **OPTIONS))
    return student.float().state_dict(), [loss.item() for loss in losses]


def losses_of(trainer):
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*logged, trainer.evaluate()["eval_loss"]]


@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.parametrize(("batch_size", "accumulation"), [(8, 1), (2, 4)])
def test_the_trainer_takes_the_plain_steps(folder, batch_size, accumulation):
    student, (weights, losses) = crossent.hf.patch(student_model()), plain_steps()
    found = losses_of(trainer_for(student, folder, batch_size, accumulation))
    assert found == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(student.state_dict(), weights)


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("make", [student_model, with_lora])
def test_mixed_precision(folder, make):
    full = losses_of(trainer_for(make(), folder, 4, 2))
    mixed = losses_of(trainer_for(make(), folder, 4, 2, bf16=True))
    # Every layer runs in bfloat16, whose steps are 2**-8.
    assert mixed == pytest.approx(full, rel=2**-7)
    assert mixed != full


def test_two_ranks_take_the_plain_steps(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    arguments = [*torchrun, "-m", "hf.distilling", str(folder)]
    subprocess.run(
        arguments, cwd=Path(__file__).parents[1], env=ENVIRONMENT, timeout=300, check=True
    )
    for rank in range(2):
        torch.testing.assert_close(torch.load(folder / f"{rank}.pt"), plain_steps()[0])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (student_model, {"temperature": 0}, "temperature must be"),
        (student_model, {"divergence": "tv"}, "divergence must be"),
        (student_model, {"label_weight": 2}, "label_weight must be"),
        (lambda: student_model(vocab_size=260), {}, "needs the teacher's vocabulary"),
        (lambda: student_model(max_position_embeddings=16), {}, "at most 16 tokens"),
        (lambda: tiny("bert", AutoModelForMaskedLM.from_config), {}, "a masked model"),
    ],
)
def test_mistakes(reference, make, options, message):
    with pytest.raises(ValueError, match=message):
        reference.loss(make(), reference.collate([reference[0]]), **options)


def test_what_belongs_to_another_teacher_is_refused(reference, tmp_path):
    score_text(language_model(), TEXT, tokenizer=TOKENIZER, save=tmp_path / "ref")
    with pytest.raises(ValueError, match="another teacher"):
        reference.loss(student_model(), reference.collate([Reference(tmp_path / "ref")[0]]))
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    for options, message in [
        ({"train_dataset": [{"input_ids": [1]}]}, "must be a crossent.hf.Reference"),
        ({"train_dataset": reference, "processing_class": byte_fallback_tokenizer()}, "different"),
    ]:
        with pytest.raises(ValueError, match=message):
            DistillationTrainer(student_model(), arguments, **options)
