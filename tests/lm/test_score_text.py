"""`score_text` against plain Transformers."""

import math
import random

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import crossent.hf
from crossent.evaluate import score_text
from crossent.evaluate.language_model import heads
from crossent.evaluate.language_model.windows import cut_windows
from lm.tiny import (
    END,
    TEXT,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    encode,
    language_model,
    rolling_log_probabilities,
    rolling_surprisal,
)

TOKENIZER = byte_level_tokenizer()
IDS = encode(TOKENIZER, TEXT)
MIXED = "at 床前 the 😀é\r\n\n  cat\t"


def score(model=None, text=TEXT, tokenizer=TOKENIZER, **options):
    return score_text(model or language_model(), text, tokenizer=tokenizer, **options)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(heads, "_LOGITS_IN_A_PIECE", 270 * 10)


@pytest.mark.parametrize(
    ("context", "stride", "batch_size"), [(32, 32, None), (7, 7, 2), (7, 3, None), (1, 1, None)]
)
def test_rolling_protocol(context, stride, batch_size):
    result = score(context=context, stride=stride, batch_size=batch_size)
    expected = rolling_surprisal(language_model(), IDS, context=context, stride=stride)
    np.testing.assert_allclose(result.by_document[0].surprisal, expected, rtol=1e-5)
    assert result.tokens == result.scored_tokens == len(IDS) > 32
    assert result.nats == pytest.approx(expected.sum(), rel=1e-6)
    assert result.perplexity == pytest.approx(math.exp(expected.mean()), rel=1e-5)
    assert result.bits_per_byte == pytest.approx(expected.sum() / math.log(2) / len(TEXT), rel=1e-6)


@pytest.mark.parametrize(("context", "stride"), [(8, 8), (8, 3), (len(IDS[:-1]) // 2,) * 2])
@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_fallback_tokenizer()], ids=["bare", "bos"])
def test_hf_protocol(tokenizer, context, stride):
    model, ids = language_model(), torch.tensor([tokenizer(TEXT)["input_ids"]])
    nats = count = done = 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + context]
        labels = window.clone()
        labels[:, : max(done - start, 1)] = -100
        nats += model(window, labels=labels, num_items_in_batch=1).loss.item()
        count, done = count + int((labels != -100).sum()), start + context
    result = score(model, TEXT, tokenizer, protocol="hf", context=context, stride=stride)
    assert result.scored_tokens == count
    assert result.perplexity == pytest.approx(math.exp(nats / count), rel=1e-5)
    spans = [span for span in result.by_document[0].spans() if span.nats is not None]
    scored_bytes = sum(len(span.text) for span in spans)
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / scored_bytes, rel=1e-5)


def test_rolling_windows_score_each_token_once():
    rng = random.Random(0)
    for _ in range(500):
        count, context = rng.randint(1, 60), rng.randint(1, 20)
        windows = list(cut_windows(count, "rolling", context, rng.randint(1, context)))
        assert [i for w in windows for i in range(w.first, w.stop)] == list(range(1, count))
        assert all(window.length == min(context, count - 1) for window in windows)


def test_documents_are_scored_alone_and_padding_changes_nothing():
    texts = [TEXT[:30], "", TEXT, TEXT[3:30], "x", TEXT[:26]]
    result = score(text=texts)
    assert (result.documents, result.bytes) == (6, sum(map(len, texts)))
    for text, document in zip(texts, result.by_document, strict=True):
        expected = rolling_surprisal(language_model(), encode(TOKENIZER, text)) if text else []
        np.testing.assert_allclose(document.surprisal, expected, rtol=1e-5)


def with_head_adapter():
    config = LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    return get_peft_model(language_model("llama"), config).eval()


def with_prompt():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return get_peft_model(language_model(), config)


def with_hook(kind="llama", **options):
    model = language_model(kind, **options)
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits.clamp(max=1))
    return model


MODELS = {
    "soft cap": (lambda: language_model("gemma2", final_logit_softcapping=1.5), True),
    "scale": (lambda: language_model("granite", logits_scaling=4.0), True),
    "no attention": (lambda: language_model("mamba"), True),
    "patched": (lambda: crossent.hf.patch(language_model()), True),
    "offloaded": (lambda: cpu_offload(language_model("llama"), torch.device("cpu")), True),
    "adapter on the head": (with_head_adapter, False),
    "hook": (with_hook, False),
    "inner decoder": (lambda: with_hook("opt", ffn_dim=32, word_embed_proj_dim=8), False),
}


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("name", MODELS)
def test_heads(name):
    make, fused = MODELS[name]
    model = make()
    result = score(model, context=32)
    assert result.fused == fused
    expected = rolling_surprisal(model, IDS)
    np.testing.assert_allclose(result.by_document[0].surprisal, expected, rtol=1e-5)


def test_pieces_are_small_and_the_body_runs_once():
    model, rows, bodies = with_hook(), [], []
    model.lm_head.register_forward_hook(lambda _, __, out: rows.append(out[..., 0].numel()))
    model.model.register_forward_hook(lambda _, __, out: bodies.append(out[0].shape[1]))
    score(model, batch_size=1)
    assert max(rows) <= 10
    assert bodies.count(32) == math.ceil(len(IDS) / 32)


def test_dropout_is_off_and_modes_are_restored():
    model = language_model().train()
    model.transformer.h[0].eval()
    assert score(model).nats == score().nats
    assert model.training
    assert not model.transformer.h[0].training


@pytest.mark.parametrize("make", [MODELS["soft cap"][0], with_hook])
def test_against(make):
    first, second = language_model(), make()
    p, q = (rolling_log_probabilities(model, IDS) for model in (first, second))
    divergence = (p.exp() * (p - q)).sum(-1)
    found = score(first, against=second).against
    assert found.kl_divergence == pytest.approx(divergence.mean().item(), rel=1e-5)
    assert found.kl_maximum == pytest.approx(divergence.max().item(), rel=1e-5)
    assert found.kl_median == pytest.approx(divergence.median().item(), rel=1e-5)
    assert found.nats == pytest.approx(-q[range(len(IDS)), IDS].sum().item(), rel=1e-6)


def test_agreement_with_a_rounded_copy_and_with_itself():
    model, rounded = language_model(), language_model().to(torch.float8_e5m2).float()
    p, q = (rolling_log_probabilities(each, IDS).argmax(-1) for each in (model, rounded))
    agreement = score(model, against=rounded).against.top_token_agreement
    assert 0 < agreement == (p == q).double().mean() < 1
    same = score(model, against=model).against
    assert (same.kl_maximum, same.top_token_agreement) == (0, 1)


def normalizing_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKD()
    return tokenizer


@pytest.mark.parametrize("by", ["token", "word", "char"])
@pytest.mark.parametrize(
    "make", [byte_level_tokenizer, byte_fallback_tokenizer, normalizing_tokenizer]
)
def test_spans_cover_the_text_and_add_up(make, by):
    rng = random.Random(0)
    texts = [MIXED, *("".join(rng.choices(MIXED + "ﬃ", k=rng.randint(1, 12))) for _ in range(30))]
    result = score(text=texts, tokenizer=make())
    assert result.bytes == len("".join(texts).encode())
    for text, document in zip(texts, result.by_document, strict=True):
        spans = list(document.spans(by, whole_characters=True))
        assert "".join(span.text for span in spans) == text
        assert sum(span.nats for span in spans) == pytest.approx(document.surprisal.sum())


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_a_character_of_three_tokens(make):
    (document,) = score(text="a床 b", tokenizer=make()).by_document
    parts = [span for span in document.spans("token") if span.text.startswith("\\x")]
    assert [span.text for span in parts] == [r"\xe5", r"\xba", r"\x8a"]
    _, character, *_ = document.spans("char")
    assert character == ("床", 1, 4, pytest.approx(sum(span.nats for span in parts)))
    assert [span.text for span in document.spans("word")] == ["a床", " b"]


def test_a_token_across_characters_is_shared_by_bytes():
    tokenizer = byte_level_tokenizer("éa" + " éa" * 9)
    (document,) = score(text="éa", tokenizer=tokenizer).by_document
    (whole,) = document.surprisal
    assert [s.nats for s in document.spans("char")] == pytest.approx([whole * 2 / 3, whole / 3])


def test_a_special_tokens_name_is_text():
    (document,) = score(text=f"a{END}b").by_document
    assert TOKENIZER.eos_token_id not in document.tokens.ids
    assert TOKENIZER.decode(document.tokens.ids) == f"a{END}b"


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    expected = rolling_surprisal(language_model(), encode(tokenizer, MIXED), prefix=1)
    assert score(text=MIXED, tokenizer=tokenizer).nats == pytest.approx(expected.sum(), rel=1e-6)
    with pytest.raises(ValueError, match="where its tokens lie"):
        score(tokenizer=tokenizer, needs_spans=True)


def test_a_tokenizer_that_loses_text():
    words = Tokenizer(models.WordLevel({"?": 0, END: 1, "cat": 2, "dog": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END, unk_token="?")
    assert score(text="cat emu dog yak", tokenizer=tokenizer).unknown_tokens == 2
    with pytest.raises(ValueError, match="drops all of document 2"):
        score(text=["cat", " "], tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"model": language_model("bert")}, "not a causal model"),
        (lambda: {"model": language_model("bert", initializer_range=0.02)}, "not a causal model"),
        (lambda: {"model": language_model(vocab_size=100)}, "do not belong together"),
        (lambda: {"against": language_model(vocab_size=260)}, "cannot be compared"),
        (lambda: {"model": with_prompt()}, "learned prompt"),
        (lambda: {"tokenizer": None}, "pass its tokenizer"),
        (lambda: {"context": 33}, "at most 32"),
        (lambda: {"stride": 33}, "would skip text"),
        (lambda: {"protocol": "hf", "text": "a"}, "needs two tokens"),
        (lambda: {"protocol": "sliding"}, "protocol must be"),
        (lambda: {"text": pd.DataFrame({"text": ["a"]})}, "a data frame"),
        (lambda: {"text": [""]}, "no text"),
        (lambda: {"text": ["a", "\ud83d"]}, "document 2 holds half"),
        (lambda: {"dtype": "float16"}, "move a loaded one"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        score(**options())
