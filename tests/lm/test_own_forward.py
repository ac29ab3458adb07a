"""Where a shortcut would change a figure, `score_text` gives that of the plain loop."""

import json
import random
import shutil
from importlib.resources import files

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Regex, Tokenizer, normalizers
from transformers import AutoModelForCausalLM, MistralCommonBackend, PreTrainedTokenizerFast

from crossent.evaluate import score_text
from lm.tiny import (
    END,
    TEXT,
    byte_level_tokenizer,
    encode,
    language_model,
    own_log_probabilities,
    own_surprisal,
    random_words,
    save_model,
)

TOKENIZER = byte_level_tokenizer()
_RNG = random.Random(0)
TEXTS = ["A dog, " + random_words(_RNG, 1, 5) for _ in range(12)]
SEQUENCES = [[0, *encode(TOKENIZER, text)] for text in TEXTS]


def score(model, text=TEXTS, tokenizer=TOKENIZER, **options):
    return score_text(model, text, tokenizer=tokenizer, **options)


def assert_plain(result, model):
    for document, ids in zip(result.by_document, SEQUENCES, strict=True):
        np.testing.assert_allclose(document.surprisal, own_surprisal(model, ids), rtol=1e-5)


def assert_compared(found, first, second):
    p, q = (
        torch.cat([own_log_probabilities(model, ids) for ids in SEQUENCES])
        for model in (first, second)
    )
    divergence = (p.exp() * (p - q)).sum(-1).mean().item()
    assert divergence > 0
    assert found.kl_divergence == pytest.approx(divergence, rel=1e-5, abs=1e-8)
    assert found.top_token_agreement == (p.argmax(-1) == q.argmax(-1)).double().mean()
    assert_plain(found, second)


def test_an_ordinary_model_takes_the_shortcuts():
    model = language_model("llama")
    result = score(model)
    assert (result.fused, result.batched) == (True, True)
    assert_plain(result, model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_round_the_logits(tmp_path, dtype):
    folder = save_model(tmp_path, "llama")
    narrow = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    found = score_text(folder, TEXTS, against_dtype=dtype).against
    assert found.dtype == dtype
    assert_compared(found, language_model("llama"), narrow)
    assert_plain(score(narrow, batch_size=8), narrow)


def test_autocast():
    model = language_model()
    with torch.autocast("cpu", torch.bfloat16):
        assert_plain(score(model), model)


def quantised():
    model = language_model("llama")
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8)


def with_long_rope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    # Some texts are longer than the original context, and share a batch with shorter ones.
    original = sorted(map(len, SEQUENCES))[-3]
    return language_model("phi3", rope_parameters=rope, original_max_position_embeddings=original)


def with_own_quantiser():
    """Nothing in its types or configuration says that it looks at the whole batch."""

    def rounded(_, __, values):
        step = values.abs().max() / 127
        return (values / step).round() * step

    model = language_model("llama")
    model.model.layers[0].mlp.register_forward_hook(rounded)
    return model


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("make", [quantised, with_long_rope, with_own_quantiser])
def test_the_batch_changes_nothing(make):
    model = make()
    ids = max(SEQUENCES, key=len)
    assert abs(own_surprisal(model, ids)[:3] - own_surprisal(model, ids[:4])).max() > 1e-4
    assert_plain(score(model), model)


def adapter(base=None, **options):
    targets = ["q_proj", "v_proj"]
    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False, **options
    )
    model = get_peft_model(base or language_model("llama"), config).eval()
    for name, weight in model.named_parameters():
        if "magnitude" in name:
            weight.data *= 1.5
    return model


ACTIVATED = {"alora_invocation_tokens": encode(TOKENIZER, " dog,")}


def test_an_activated_lora():
    model, base = adapter(**ACTIVATED), language_model("llama")
    assert_compared(score(base, against=model).against, base, model)
    assert_plain(score(torch.compile(model, backend="eager")), model)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, ACTIVATED], ids=str)
def test_an_adapters_folder_without_a_tokenizer(tmp_path, options):
    base, folder = save_model(tmp_path / "base", "llama"), tmp_path / "adapter"
    model = adapter(AutoModelForCausalLM.from_pretrained(base), **options)
    model.save_pretrained(folder)
    assert_plain(score_text(folder, TEXTS), model)
    assert_compared(score_text(base, TEXTS, against=folder).against, language_model("llama"), model)


def test_an_adapters_own_tokenizer_and_own_copy_of_its_base(tmp_path):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    save_model(base, "llama", byte_level_tokenizer("other words"))
    model = adapter(AutoModelForCausalLM.from_pretrained(base), use_dora=True)
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    assert_plain(score_text(folder, TEXTS), model)
    shutil.rmtree(base)
    with pytest.raises(ValueError, match=r"there is no folder .*base"):
        score_text(folder, TEXTS)
    language_model("llama").save_pretrained(folder)
    assert_plain(score_text(folder, TEXTS), model)


def test_an_adapter_that_lacks_weights(tmp_path):
    base = save_model(tmp_path / "base", "llama")
    adapter(AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(path.read_text().replace('"q_proj"', '"q_proj", "k_proj"'))
    with pytest.raises(ValueError, match="missing adapter keys"):
        score_text(tmp_path, TEXTS)


def without_a_byte():
    """As SmolLM2's, whose vocabulary lacks some control bytes."""
    state = json.loads(TOKENIZER.backend_tokenizer.to_str())
    del state["model"]["vocab"][TOKENIZER.tokenize("\x04")[0]]
    tokenizer = Tokenizer.from_str(json.dumps(state))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def removing_controls():
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex("[\x01-\x08]"), "")
    return tokenizer


@pytest.mark.parametrize("make", [without_a_byte, removing_controls])
@pytest.mark.parametrize(
    ("document", "protocol"),
    [
        (lambda text: text, "rolling"),
        (lambda text: text, "hf"),
        (lambda text: {"prompt": "So:", "completion": " " + text}, "rolling"),
    ],
    ids=["rolling", "hf", "completion"],
)
def test_dropped_bytes_are_not_free(make, document, protocol):
    clean, padded = (
        score(language_model(), document(text), make(), protocol=protocol)
        for text in ("The cat, é", "The cat," + "\x04" * 100 + " é")
    )
    assert (clean.dropped_bytes, padded.dropped_bytes) == (0, 100)
    assert (padded.nats, padded.bits_per_byte) == (clean.nats, clean.bits_per_byte)


def test_no_byte_is_dropped_by_a_whole_vocabulary():
    rng = random.Random(0)
    texts = ["".join(rng.choices(" a.'\n\x00é床\ufffd😀", k=rng.randint(1, 9))) for _ in range(60)]
    result = score(language_model(), texts)
    assert (result.dropped_bytes, result.scored_bytes) == (0, len("".join(texts).encode()))


def test_a_tokenizer_that_refuses_to_split_special_tokens():
    class MistralCommonBackend(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            assert not options.get("split_special_tokens")
            return super().__call__(text, **options)

    model = language_model()
    tokenizer = MistralCommonBackend(tokenizer_object=TOKENIZER.backend_tokenizer, eos_token=END)
    assert_plain(score(model, tokenizer=tokenizer), model)


def test_mistral_common():
    pytest.importorskip("mistral_common", minversion="1.11.5")
    path = files("mistral_common") / "data" / "mistral_instruct_tokenizer_240323.model.v3"
    tokenizer, model = MistralCommonBackend(str(path)), language_model("mistral", vocab_size=32768)
    text = TEXT[:22] + "</s>"
    result = score(model, text, tokenizer)
    ids = tokenizer.encode(text)
    assert tokenizer.eos_token_id not in ids
    assert result.nats == pytest.approx(own_surprisal(model, ids).sum(), rel=1e-6)
    assert result.dropped_bytes == 0

    messages = [{"role": "user", "content": "Who sat?"}, {"role": "assistant", "content": "A cat."}]
    prompt = tokenizer.apply_chat_template(messages[:1])["input_ids"]
    reply = [*encode(tokenizer, "A cat."), tokenizer.eos_token_id]
    expected = own_surprisal(model, prompt + reply)[-len(reply) :].sum()
    assert score(model, {"messages": messages}, tokenizer).nats == pytest.approx(expected, rel=1e-6)
