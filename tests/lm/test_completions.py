"""Completions and choices, against lm-evaluation-harness."""

import random

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from crossent.evaluate import score_text
from lm.tiny import (
    END,
    TEXT,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    encode,
    encoder_decoder,
    language_model,
    own_surprisal,
    random_words,
)

TOKENIZER = byte_level_tokenizer()


def completions(*pairs):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]


def questions(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": random_words(rng, 1, 8),
            "choices": [" " + random_words(rng, 1, 3) for _ in range(rng.randint(2, 4))],
            "answer": rng.randint(0, 1),
        }
        for _ in range(count)
    ]


LETTERS = {"prompt": "Answer:", "choices": [" A", " B", " C", " D"], "answer": 2}
EDGES = completions(
    ("The cat", " sat"),
    ("The cat ", "sat"),
    ("The cat.\n\n", "Then"),
    ("", "The cat"),
    ("床前", "明月"),
    (TEXT, "The end"),
)


def harness(model, tokenizer, records, **options):
    """Each completion's or choice's nats, and whether it is greedy."""
    requests = [
        Instance("loglikelihood", {}, (record["prompt"], reply), 0)
        for record in records
        for reply in record.get("choices") or [record["completion"]]
    ]
    # Its cache confuses requests that have the same tokens, divided differently.
    # In float32, its softmax over 50,000 classes is off by up to 3e-5 a token.
    peer = HFLM(model, tokenizer=tokenizer, logits_cache=False, softmax_dtype="float64", **options)
    found = peer.loglikelihood(requests, disable_tqdm=True)
    return [-value for value, _ in found], [greedy for _, greedy in found]


def assert_agrees(model, tokenizer, records, *, atol=0.0, **options):
    result = score_text(model, records, tokenizer=tokenizer, context=options.get("max_length"))
    replies = [reply for each in result.by_document for reply in getattr(each, "choices", [each])]
    nats, greedy = harness(model, tokenizer, records, **options)
    np.testing.assert_allclose([reply.nats for reply in replies], nats, rtol=1e-5, atol=atol)
    assert [reply.greedy for reply in replies] == greedy
    return result


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_start_tokens_white_space_and_long_prompts(make):
    tokenizer = make()
    start = tokenizer.bos_token or END
    own_start = completions((start + "The", " cat"), ("", start + "The"), ("A", " cat" + start))
    result = assert_agrees(language_model(), tokenizer, EDGES + own_start)
    assert (result.truncated_prompts, result.split_tokens) == (1, 0)
    assert [each.scored_bytes for each in result.by_document[:5]] == [4, 4, 6, 7, 6]


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("distilbert/distilgpt2", [("The United States of", " America"), ("The ans", "wer is")]),
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            [("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Hello!<|im_end|>")],
        ),
    ],
    ids=["distilgpt2", "SmolLM2"],
)
def test_pretrained_models(name, pairs):
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    records = [*completions(*pairs), *EDGES[1:4], LETTERS, *questions(1)]
    # A reply that is nearly certain has too few nats for a relative tolerance.
    assert assert_agrees(model, AutoTokenizer.from_pretrained(name), records, atol=2e-5).fused


def test_greedy():
    model, tokenizer = language_model(vocab_size=128), ByT5Tokenizer(extra_ids=0)
    tokenizer.build_inputs_with_special_tokens = lambda ids, _=None: ids
    ids = torch.tensor([encode(tokenizer, "cat")])
    made = model.generate(ids, do_sample=False, max_new_tokens=4, eos_token_id=None)
    reply = tokenizer.decode(made[0, 3:])
    records = completions(("cat", reply), ("cat", reply[:-1] + "Z"), ("cat", "Z" + reply[1:]))
    result = assert_agrees(model, tokenizer, records)
    assert [each.greedy for each in result.by_document] == [True, False, False]


def test_a_prompt_that_ends_inside_a_token():
    result = assert_agrees(language_model(), TOKENIZER, completions(("The ca", "t, so")))
    (document,) = result.by_document
    assert (result.split_tokens, result.dropped_bytes, result.scored_bytes) == (1, 3, 2)
    assert "".join(span.text for span in document.spans()) == "The cat, so"


def test_a_prompt_of_white_space_follows_the_start_token():
    model = language_model()
    result = score_text(model, completions((" ", "cat")), tokenizer=TOKENIZER)
    assert result.nats == pytest.approx(own_surprisal(model, [0, *encode(TOKENIZER, " cat")]).sum())


ARCHITECTURES = {
    "learned positions": ("gpt2", {}, True),
    "rotary positions": ("llama", {}, True),
    "eager attention": ("gemma2", {"attn_implementation": "eager"}, True),
    "sliding window": ("mistral", {"sliding_window": 6}, False),
    "local attention": ("gpt_neo", {"attention_types": [[["local"], 1]], "window_size": 12}, False),
    "ALiBi": ("bloom", {}, False),
    "ALiBi by index": ("mpt", {"max_seq_len": 64}, False),
    "recurrent": ("mamba", {}, False),
    "ignores the mask": ("rwkv", {"num_hidden_layers": 2}, False),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_choices(name):
    kind, options, shared = ARCHITECTURES[name]
    model = language_model(kind, max_position_embeddings=64, **options)
    result = assert_agrees(model, TOKENIZER, [*questions(10), LETTERS], max_length=64)
    assert result.shared_prompts == shared


def test_a_branch_that_only_a_middling_question_has():
    """In the longest and the shortest, one choice has a single token, and so leaves no trace."""
    records = [
        {"prompt": prompt, "choices": [first, " dog left"], "answer": 0}
        for prompt, first in [(TEXT[:39], " cat"), ("The cat", " mat,"), ("The", " cat")]
    ]
    model = language_model("rwkv", num_hidden_layers=2)
    assert_agrees(model, TOKENIZER, records, max_length=32)


def test_choices_that_do_not_fit_together():
    records = [*questions(6, seed=1), {**LETTERS, "prompt": TEXT.strip()}]
    assert assert_agrees(language_model(), TOKENIZER, records, max_length=16).truncated_prompts


@pytest.mark.parametrize("make", [lambda: language_model("llama"), encoder_decoder])
def test_the_prompt_is_computed_once(make):
    model, read = make(), []
    layers = model.get_encoder() if model.config.is_encoder_decoder else model.model
    layers.embed_tokens.register_forward_hook(lambda _, args, __: read.append(args[0].numel()))
    question = {"prompt": "abcdefghijkl", "choices": [" 12", " 34", " 56", " 78"], "answer": 0}
    costs = []
    for count in (1, 2):
        read.clear()
        score_text(model, [question] * (count + 2), tokenizer=TOKENIZER)
        costs.append(sum(read))
    assert costs[1] - costs[0] == (12 if model.config.is_encoder_decoder else 12 + 4 * 2)


def test_accuracy_and_totals():
    model, records = language_model(max_position_embeddings=64), questions(30, seed=2)
    records.append({"prompt": "The", "choices": [" cat", " cat"], "answer": 0})
    result = score_text(model, records, tokenizer=TOKENIZER, against=model)
    flat = iter(harness(model, TOKENIZER, records)[0])
    nats = [np.array([next(flat) for _ in record["choices"]]) for record in records]
    answers = [record["answer"] for record in records]
    lengths = [[len(choice) for choice in record["choices"]] for record in records]
    plain = np.equal([each.argmin() for each in nats], answers)
    by_length = np.equal([(n / k).argmin() for n, k in zip(nats, lengths, strict=True)], answers)
    assert plain.mean() != by_length.mean()
    for figures in (result, result.against):
        assert (figures.accuracy, figures.normalized_accuracy) == (plain.mean(), by_length.mean())
        assert figures.accuracy_standard_error == pytest.approx(plain.std(ddof=1) / 31**0.5)
        assert figures.nats == pytest.approx(sum(n[a] for n, a in zip(nats, answers, strict=True)))


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("tokenizer", [TOKENIZER, ByT5Tokenizer(extra_ids=0)], ids=["bare", "eos"])
def test_encoder_decoder(kind, tokenizer):
    records = [*EDGES, *questions(8), LETTERS]
    result = assert_agrees(encoder_decoder(kind), tokenizer, records, max_length=32)
    assert (result.shared_prompts, result.batched) == (True, True)


def test_kinds_in_one_file_and_against():
    model, other = language_model(), language_model("llama")
    records = [TEXT, EDGES[0], *questions(3), {"text": "A cat."}]
    together = score_text(model, records, tokenizer=TOKENIZER, against=other)
    for figures, each in ((together, model), (together.against, other)):
        alone = [score_text(each, record, tokenizer=TOKENIZER).nats for record in records]
        assert [found.nats for found in figures.by_document] == pytest.approx(alone, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"text": completions(("a", TEXT))}, "document 1: the completion has 4. tokens"),
        (lambda: {"text": completions(("The c", "at"))}, "one token with the end of its prompt"),
        (lambda: {"protocol": "hf"}, "for plain text"),
        (lambda: {"model": encoder_decoder(), "text": "a"}, "but document 1 is plain text"),
        (lambda: {"against": encoder_decoder()}, "must both be causal"),
        (lambda: {"against_dtype": "bfloat16"}, "needs a name or a folder"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        score_text(**{"model": language_model(), "text": EDGES, "tokenizer": TOKENIZER} | options())


def test_spans_beside_a_lone_space_and_an_added_token():
    pieces = ["</s>", "▁", "▁it", "▁is", "ice"]
    words = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    result = score_text(encoder_decoder(), completions(("it is", " ice")), tokenizer=tokenizer)
    assert [span.text for span in result.by_document[0].spans()] == ["it", " is", "", " ", "ice"]
