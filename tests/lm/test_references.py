"""Saved references and comparisons, against a plain loop in float64."""

import gc
import json
import math
import random
import shutil
import weakref
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy import stats

from crossent.evaluate import score_documents, score_text
from crossent.evaluate.language_model import heads
from crossent.evaluate.language_model.reference import saving
from crossent.evaluate.language_model.runtimes.hugging_face import TransformersModel
from lm.test_command import MARKUP, Page
from lm.tiny import (
    TEXT,
    approximately,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    chat_tokenizer,
    encode,
    encoder_decoder,
    language_model,
    own_log_probabilities,
    own_surprisal,
    random_words,
    read_lines,
    save_model,
    write_records,
)

pytestmark = pytest.mark.usefixtures("small_buffers")

TOKENIZER = byte_level_tokenizer()
STORED = Path(__file__).with_name("stored")
_RNG = random.Random(0)
TEXTS = [random_words(_RNG, 2, 6) for _ in range(9)]
QUESTIONS = [
    {"prompt": text, "choices": [" a", " b", " dog", " a", " mat"], "answer": 1} for text in TEXTS
]
CHAT = {"messages": [{"role": "user", "content": "Who"}, {"role": "assistant", "content": "cat"}]}
KINDS = [TEXT * 2, "", {"id": 7, "prompt": "The cat", "completion": " sat"}, *QUESTIONS[:3], CHAT]


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(saving, "_TOKENS_A_FILE", 40)
    monkeypatch.setattr(heads, "_LOGITS_IN_A_PIECE", 270 * 10)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def with_bias():
    model = language_model("phi", vocab_size=272)
    model.lm_head.bias.data.normal_()
    return model


HEADS = {
    "tied": lambda: language_model(vocab_size=272),
    "bias": with_bias,
    "cap": lambda: language_model("gemma2", vocab_size=272, final_logit_softcapping=1.7),
    "divisor": lambda: language_model("granite", vocab_size=272, logits_scaling=3.0),
    "factor": lambda: language_model("cohere", vocab_size=272, logit_scale=0.3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HEADS)
def test_a_model_against_its_own_reference(tmp_path, name, dtype):
    model, tokenizer = HEADS[name]().to(dtype), chat_tokenizer()
    live = score_text(model, KINDS, tokenizer=tokenizer)
    saved = score_text(model, KINDS, tokenizer=tokenizer, save=tmp_path)
    compared = score_text(tmp_path, against=model)
    assert compared.against.kl_maximum < 1e-9
    assert (compared.against.top_token_agreement, compared.against.flips) == (1, 0)
    for result in (saved, compared):
        assert (result.dtype, result.accuracy) == (live.dtype, live.accuracy)
        for found, expected in zip(result.by_document, live.by_document, strict=True):
            np.testing.assert_allclose(found.surprisal, expected.surprisal, rtol=1e-5)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_model(tmp_path, kind):
    model = encoder_decoder(kind)
    if kind == "bart":
        model.final_logits_bias.normal_()
    live = score_text(model, QUESTIONS, tokenizer=TOKENIZER)
    result = score_text(model, QUESTIONS, tokenizer=TOKENIZER, save=tmp_path, against=model)
    assert result.against.kl_maximum < 1e-9
    assert result.nats == pytest.approx(live.nats, rel=1e-6)


def test_it_stands_alone(run, tmp_path):
    model = save_model(tmp_path / "model", tokenizer=chat_tokenizer(), vocab_size=272)
    other = save_model(tmp_path / "other", "llama", chat_tokenizer(), vocab_size=272)
    source = model, write_records("a.jsonl", *KINDS, None), "--skip-bad"
    listed = "--by", "token", "--json", "--batch-size", "1"
    alone, compared = run(*source, *listed), run(*source, *listed, "--against", other)
    assert run(*source, "--save", "ref", "--keep", "prompt", *listed) == approximately(alone, 1e-5)
    shutil.rmtree(model)
    Path("a.jsonl").unlink()
    Path("ref").rename("moved")
    assert run("moved", *listed, "--against", other) == approximately(compared, 1e-5)
    run("moved", "--output", "out.jsonl")
    line = read_lines("out.jsonl")[2]
    assert (line["file"], line["line"], line["id"], line["prompt"]) == ("a.jsonl", 3, 7, "The cat")
    assert {path.suffix for path in files_of("moved")} == {".json", ".jinja", ".safetensors"}


@pytest.mark.parametrize("saved", [False, True])
def test_every_figure_of_several_candidates(run, model, other, tmp_path, saved):
    third = save_model(tmp_path / "third", "gemma2", final_logit_softcapping=1.5)
    source = [model, write_records("a.jsonl", *TEXTS)]
    if saved:
        run(*source, "--save", "ref")
    options = "--against", other, "--against", third, "--output", "out.jsonl", "--unit", "nats"
    report = run(*(["ref"] if saved else source), *options, "--json", "--by", "token")
    assert report["against"] == report["comparisons"][0]
    candidates = language_model("llama"), language_model("gemma2", final_logit_softcapping=1.5)
    sequences = [[0, *encode(TOKENIZER, text)] for text in TEXTS]
    ids = np.concatenate([sequence[1:] for sequence in sequences])
    ends = np.cumsum([len(sequence) - 1 for sequence in sequences])
    for index, candidate in enumerate(candidates):
        p, q = (
            torch.cat([own_log_probabilities(each, s) for s in sequences]).numpy()
            for each in (language_model(), candidate)
        )
        kl = stats.entropy(np.exp(p), np.exp(q), axis=-1)
        true_p, true_q = p[range(len(ids)), ids], q[range(len(ids)), ids]
        change = np.exp(true_q) - np.exp(true_p)
        residuals = [part.sum() - kl.mean() * len(part) for part in np.split(kl, ends[:-1])]
        expected = {
            "size_on_disk": Path([other, third][index], "model.safetensors").stat().st_size,
            "perplexity": math.exp(-true_q.mean()),
            "perplexity_ratio": math.exp((true_p - true_q).mean()),
            "kl_divergence": kl.mean(),
            "kl_standard_error": stats.sem(residuals) * len(TEXTS) / len(ids),
            "kl_median": np.quantile(kl, 0.5, method="inverted_cdf"),
            "kl_99th_percentile": np.quantile(kl, 0.99, method="inverted_cdf"),
            "kl_99_9th_percentile": np.quantile(kl, 0.999, method="inverted_cdf"),
            "kl_maximum": kl.max(),
            "top_token_agreement": np.mean(p.argmax(-1) == q.argmax(-1)),
            "probability_change": change.mean(),
            "probability_change_rms": np.sqrt(np.mean(change**2)),
        }
        found = report["comparisons"][index]
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        by_token = [span["kl_divergences"][index] for span in report["spans"]]
        by_line = [line["comparisons"][index]["kl_divergence"] for line in read_lines("out.jsonl")]
        assert by_token == pytest.approx(kl, rel=1e-5)
        assert by_line == pytest.approx([part.mean() for part in np.split(kl, ends[:-1])], rel=1e-5)

        worst = [token["kl_divergence"] for token in found["worst_tokens"]]
        assert worst == pytest.approx(np.sort(kl)[::-1][:10], rel=1e-5)
        token, at = found["worst_tokens"][0], kl.argmax()
        assert token["line"] == np.searchsorted(ends, at, side="right") + 1
        assert token["context"] + token["token"] in TEXTS[token["line"] - 1]
        spelled = [TOKENIZER.decode([each]) for each in (ids[at], p[at].argmax(), q[at].argmax())]
        assert [token["token"], token["first_likeliest"], token["likeliest"]] == spelled
        assert token["probability"] == pytest.approx(math.exp(true_q[at]), rel=1e-5)


def test_answers_that_flip():
    models = language_model(), language_model("llama")
    first, second = (
        np.array([each.chosen for each in score_documents(model, QUESTIONS, tokenizer=TOKENIZER)])
        for model in models
    )
    answers = [*first[:4], *second[4:]]
    records = [each | {"answer": int(n)} for each, n in zip(QUESTIONS, answers, strict=True)]
    found = score_text(models[0], records, tokenizer=TOKENIZER, against=models[1]).against
    flips = first != second
    assert (found.flips_to_wrong, found.flips_to_right) == (flips[:4].sum(), flips[4:].sum())
    assert 0 < found.flips_to_wrong < found.flips == flips.sum()


def test_one_candidate_is_in_memory_at_a_time(model, other, monkeypatch):
    opened, most, original = weakref.WeakSet(), [], TransformersModel.__init__

    def note(self, loaded):
        opened.add(loaded.wrapped)
        most.append(len(opened))
        original(self, loaded)

    gc.collect()
    monkeypatch.setattr(TransformersModel, "__init__", note)
    assert len(score_text(model, TEXTS, against=[other, model, other]).comparisons) == 3
    assert max(most) == 2


def test_the_table_page_and_plot(run, model, other):
    name = shutil.copytree(other, "<b>$x$\x1b")
    file = write_records("a.jsonl", MARKUP, QUESTIONS[0])
    command = model, file, "--against", name, "--against", model
    printed = run(*command, "--html", "page.html", "--plot", "plot.svg")
    found = run(*command, "--json")["against"]
    assert printed.replace("\n", "").isprintable()
    assert f"{found['kl_99_9th_percentile']:.6f}" in printed
    assert "answers that flip" in printed
    page = Page("page.html")
    assert not page.tags & {"script", "b"}
    assert any(f"; KL {found['kl_maximum']:.6f}, " in title for title in page.titles)
    assert "$x$\\x1b (float32)" in Path("plot.svg").read_text()
    ElementTree.parse("plot.svg")


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
@pytest.mark.parametrize("context", [8, 9])
def test_the_llama_cpp_protocol(make, context):
    model, tokenizer = language_model(), make()
    ids, nats = tokenizer(TEXT.removesuffix("\n"))["input_ids"], []
    for chunk in (ids[n * context : (n + 1) * context] for n in range(len(ids) // context)):
        chunk[0] = tokenizer.bos_token_id or chunk[0]
        nats += list(own_surprisal(model, chunk)[context // 2 :])
    result = score_text(model, TEXT, tokenizer=tokenizer, protocol="llama.cpp", context=context)
    assert result.scored_tokens == len(nats)
    assert result.perplexity == pytest.approx(math.exp(np.mean(nats)), rel=1e-5)
    with pytest.raises(ValueError, match="no text fills the context"):
        score_text(model, "A cat", tokenizer=tokenizer, protocol="llama.cpp")


def test_saving_resumes_even_inside_a_document(run, model, monkeypatch):
    command = model, write_records("a.jsonl", TEXT * 4, *TEXTS), "--json", "--save"
    report, write, written = run(*command, "whole"), saving.format.write_file, []

    def write_three(path, content):
        if len(written) % 4 == 3:
            written.append(None)
            raise OSError("the disk is full")
        written.append(path.name)
        write(path, content)

    monkeypatch.setattr(saving.format, "write_file", write_three)
    for _ in range(2):
        run(*command, "broken", status=2)
        assert "unfinished" in run("broken", status=2)
    assert len(set(written)) == 7  # Six files, none of them twice.
    monkeypatch.setattr(saving.format, "write_file", write)
    last = max(Path("broken").glob("states*"))
    last.write_bytes(last.read_bytes()[:-1])
    assert run(*command, "broken") == report
    assert run(*command, "broken") == report


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (TEXTS, ["--dtype", "bfloat16"], "another model"),
        (TEXTS, ["--context", "8"], "other options"),
        ([*TEXTS[:5], "A", *TEXTS[6:]], [], "another input"),
        (TEXTS[:4], [], "another input"),
        (TEXTS + TEXTS, [], "another input"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(run, model, texts, options, message):
    run(model, write_records("a.jsonl", *TEXTS), "--save", "ref")
    before = files_of("ref")
    error = run(model, write_records("a.jsonl", *texts), "--save", "ref", *options, status=2)
    assert message in error
    assert files_of("ref") == before


def test_damage_to_any_file_gives_a_message(run):
    shutil.copytree(STORED / "reference-1", "ref")
    for path, content in files_of("ref").items():
        middle = content.index(b"1", len(content) // 2) if path.suffix == ".json" else -1
        changed = bytearray(content)
        changed[middle] ^= 2
        for damaged in (content[:-2], changed):
            path.write_bytes(damaged)
            assert "is damaged" in run("ref", status=2)
        path.unlink()
        assert path.name in run("ref", status=2)
        path.write_bytes(content)
    manifest = Path("ref/reference.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    assert "upgrade crossent" in run("ref", status=2)


def test_a_reference_of_the_first_format_version_opens():
    """That folder is never written anew, so that every later release has to read it."""
    result = score_text(STORED / "reference-1", against=STORED / "model")
    live = score_text(STORED / "model", [TEXT, *KINDS[2:4], CHAT])
    assert result.against.kl_maximum < 1e-9
    assert result.nats == pytest.approx(live.nats, rel=1e-6)
    assert score_text(STORED / "reference-1").nats == pytest.approx(live.nats, rel=1e-6)


def hooked():
    model = language_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=1))
    return model


def adapted():
    return get_peft_model(language_model("llama"), LoraConfig(r=2, target_modules=["lm_head"]))


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize(("make", "reason"), [(hooked, "a hook"), (adapted, "not a plain")])
def test_a_head_that_cannot_be_replayed(tmp_path, make, reason):
    with pytest.raises(ValueError, match=f"cannot be replayed: .*{reason}"):
        score_text(make(), TEXT, tokenizer=TOKENIZER, save=tmp_path / "ref")
    assert not (tmp_path / "ref").exists()


def test_mistakes(run, model):
    run(model, "text.txt", "--save", "ref")
    for arguments, message in [
        (["ref", "text.txt"], "only its own documents"),
        (["ref", "--context", "8"], "was saved with --context 32"),
        (["ref", "--save", "again"], "saved reference already"),
        (["ref", "--plot", "a.png"], "none is given"),
        (["ref", "--against-dtype", "bfloat16"], "needs a name or a folder"),
        ([model], "name a file to score"),
        ([model, "text.txt", "--against", "ref"], "give it first"),
        ([model, "text.txt", "--save", "."], "not a reference's"),
        ([model, "text.txt", "--protocol", "llama.cpp", "--stride", "4"], "has no --stride"),
    ]:
        assert message in run(*arguments, status=2)
