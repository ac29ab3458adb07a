"""The stream: `--output`, resuming, `--skip-bad` and `score_documents`."""

import itertools
import math
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from allocations import Growth, tracing
from crossent.evaluate import score_documents, score_text
from crossent.evaluate.language_model import stream
from crossent.evaluate.language_model.quantiles import Quantiles
from crossent.evaluate.language_model.runtimes.hugging_face import TransformersModel
from lm.tiny import (
    TEXT,
    byte_level_tokenizer,
    encode,
    language_model,
    own_surprisal,
    random_words,
    read_lines,
    rolling_surprisal,
    write_records,
)

pytestmark = pytest.mark.usefixtures("small_buffers")

TOKENIZER = byte_level_tokenizer()
_RNG = random.Random(0)
TEXTS = [random_words(_RNG, 1, 20) for _ in range(10)]
RECORDS = [{"id": 10 * index, "text": text, "url": "é"} for index, text in enumerate(TEXTS)]
RECORDS[3:3] = [
    {"text": ""},
    {"prompt": "The cat", "completion": " sat on"},
    {"prompt": "The", "choices": [" dog sat", " cat"], "answer": 1},
]
OUT = Path("out.jsonl")


def test_a_line_for_each_document(run, model):
    files = [write_records("a.jsonl", *RECORDS), "text.txt"]
    report = run(model, *files, "--output", "out.jsonl", "--keep", "url", "--json")
    whole, lines = run(model, *files, "--json"), read_lines(OUT)
    assert [line["nats"] for line in lines] == [each["nats"] for each in whole.pop("by_document")]
    assert report == whole
    places = [*(("a.jsonl", number + 1) for number in range(len(RECORDS))), ("text.txt", 1)]
    assert [(line["file"], line["line"]) for line in lines] == places
    for line, record in zip(lines, [*RECORDS, {"text": TEXT}], strict=True):
        assert (line.get("id"), line["url"]) == (record.get("id"), record.get("url"))
        if text := record.get("text"):
            nats = rolling_surprisal(language_model(), encode(TOKENIZER, text))
            assert (line["tokens"], line["bytes"]) == (len(nats), len(text))
            assert line["perplexity"] == pytest.approx(math.exp(nats.mean()), rel=1e-5)
            assert line["bits_per_byte"] == pytest.approx(nats.sum() / math.log(2) / len(text))
    assert (lines[3]["perplexity"], lines[5]["chosen"]) == (None, 1)


@pytest.mark.parametrize("candidates", [0, 2])
def test_a_run_that_is_cut_anywhere_ends_as_an_unbroken_one(run, model, other, candidates):
    records = [*RECORDS[:2], {"text": None}, *RECORDS[2:], {"text": 1}]
    command = [model, write_records("a.jsonl", *records), "--output", str(OUT), "--skip-bad"]
    command += ["--json", *["--against", other, "--against", model][: 2 * candidates]]
    report, content = run(*command), OUT.read_bytes()
    first_end, rng = content.index(b"\n"), random.Random(0)
    cuts = [0, 4, first_end, first_end + 1, len(content), *rng.sample(range(len(content)), 3)]
    for cut in cuts[3 * candidates :]:
        OUT.write_bytes(content[:cut])
        assert run(*command) == report
        assert OUT.read_bytes() == content


def test_a_finished_document_is_not_scored_again(run, model, monkeypatch):
    command = model, "text.txt", "--output", str(OUT), "--json"
    report = run(*command)
    assert report["standard_error"] > 0
    listed = run(*command, "--by", "word")
    assert "".join(span["text"] for span in listed["spans"]) == TEXT
    monkeypatch.delattr(TransformersModel, "forward")
    assert run(*command) == report
    assert len(read_lines(OUT)) == 1


def retrain(model):
    changed = language_model()
    changed.transformer.h[0].mlp.c_fc.weight.data[0, 0] += 0.01
    changed.save_pretrained(model)


def edit(old, new):
    OUT.write_bytes(OUT.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: retrain("copy"), "another model"),
        (lambda: byte_level_tokenizer("other words").save_pretrained("copy"), "or tokenizer"),
        (lambda: ["--dtype", "bfloat16"], "another model, type"),
        (lambda: ["--against", "copy"], "another model"),
        (lambda: ["--context", "8"], "other options"),
        (lambda: ["--keep", "url"], "other options"),
        (lambda: write_records("a.jsonl", *RECORDS[:6], "A", *RECORDS[7:]), "line 7 has changed"),
        (lambda: write_records("a.jsonl", RECORDS[0] | {"id": 1}, *RECORDS[1:]), "has changed"),
        (lambda: write_records("a.jsonl", *RECORDS[:5]), "where the input ends"),
        (lambda: edit(b'"line": 2,', b'"line": 3,'), "where the input has a.jsonl, line 2"),
        (lambda: edit(b'"characters": ', b'"characters": -'), "has changed"),
        (lambda: edit(b'"version": 1', b'"version": 2'), "format version 2"),
        (lambda: OUT.write_text('{"file": "my own"}'), "not an output"),
        (lambda: OUT.write_text("notes"), "not an output"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(run, model, change, message):
    shutil.copytree(model, "copy")
    command = ["copy", write_records("a.jsonl", *RECORDS), "--output", str(OUT)]
    run(*command)
    OUT.write_bytes(OUT.read_bytes()[:-700])
    options, content = change(), OUT.read_bytes()
    assert message in run(*command, *(options if isinstance(options, list) else []), status=2)
    assert OUT.read_bytes() == content


def test_an_output_of_the_first_format_version_resumes(run):
    """That file is never written anew: its checksums are those that the release computed."""
    stored = Path(__file__).with_name("stored")
    write_records("a.jsonl", *RECORDS)
    shutil.copy(stored / "output-1.jsonl", OUT)
    kept, command = OUT.read_bytes(), (str(stored / "model"), "a.jsonl", "--json")
    assert run(*command, "--output", str(OUT))["nats"] == pytest.approx(run(*command)["nats"])
    assert OUT.read_bytes().startswith(kept)
    assert kept.count(b"\n") < len(read_lines(OUT)) == len(RECORDS)


def test_a_second_writer_is_noticed(run, model, monkeypatch):
    measure = TransformersModel.measure

    def measure_and_intrude(self, batch):
        if OUT.exists():
            OUT.write_bytes(OUT.read_bytes() + b"\n")
        return measure(self, batch)

    monkeypatch.setattr(TransformersModel, "measure", measure_and_intrude)
    error = run(model, write_records("a.jsonl", *RECORDS), "--output", str(OUT), status=2)
    assert "another run" in error


def test_bad_records(run, model):
    good = run(model, write_records("a.jsonl", *RECORDS), "--json")
    too_long = b'{"prompt": "a", "completion": "%s"}' % (b" x" * 40)
    lines = Path("a.jsonl").read_bytes().splitlines()
    lines[6:6] = [b'{"text": null}', b'{"text', b'"\xff"', too_long]
    Path("a.jsonl").write_bytes(b"\n".join(lines))
    Path("cut.gz").write_bytes(b"\x1f\x8b\x08")
    command = model, "a.jsonl", "cut.gz", "--output", str(OUT), "--json"
    assert "a.jsonl, line 7: 'text' is null" in run(*command, status=2)
    assert len(read_lines(OUT)) == 6
    report = run(*command, "--skip-bad")
    assert (report["skipped"], report["documents"]) == (5, len(RECORDS))
    assert report["nats"] == pytest.approx(good["nats"], rel=1e-6)
    listed = [(each["file"], each["line"]) for each in report["skipped_records"]]
    assert listed == [*(("a.jsonl", line) for line in range(7, 11)), ("cut.gz", 1)]
    assert run.notes.count("skipped: ") == 5
    assert [line["line"] for line in read_lines(OUT)][5:7] == [6, 11]
    assert "records were skipped" in run(model, "cut.gz", "--skip-bad", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--keep", "url"], "neither is given"),
        (["--output", "o.jsonl", "--keep", "ulr"], "none of the first 4 records has"),
        (["--output", "o.jsonl", "--keep", "tokens"], "a field of its own"),
        (["--output", "a.jsonl"], "would overwrite"),
        (["--output", "o.jsonl", "--html", "o.jsonl"], "would overwrite"),
        (["--output", "o.csv"], "end its name in .jsonl"),
    ],
)
def test_mistakes(run, model, options, message):
    assert message in run(model, write_records("a.jsonl", *RECORDS), *options, status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "text.txt"]


def test_the_iterator_reads_only_a_buffer_ahead():
    model, numbers = language_model().train(), itertools.count()
    texts = (TEXTS[number % 10] for number in numbers)
    found = score_documents(model, texts, tokenizer=TOKENIZER)
    for text, document in zip(TEXTS[:6], found, strict=False):
        assert model.training
        assert torch.is_grad_enabled()
        expected = rolling_surprisal(language_model(), encode(TOKENIZER, text))
        np.testing.assert_allclose(document.surprisal, expected, rtol=1e-5)
    assert next(numbers) == 8


def test_the_iterator_serves_datasets_and_data_loaders():
    model, data = language_model(), datasets.Dataset.from_dict({"body": [*TEXTS, None]})
    expected = [each.nats for each in score_text(model, TEXTS, tokenizer=TOKENIZER).by_document]

    def nats(documents, **options):
        found = score_documents(model, documents, tokenizer=TOKENIZER, skip_bad=True, **options)
        return [getattr(each, "nats", None) for each in found]

    mapped = data.map(lambda rows: {"nats": nats(rows["body"])}, batched=True, batch_size=3)
    loader = torch.utils.data.DataLoader(data.to_iterable_dataset(), batch_size=None)
    for found in (list(mapped["nats"]), nats(loader, field="body")):
        assert found == [*(pytest.approx(each, rel=1e-6) for each in expected), None]
    with pytest.raises(ValueError, match="document 11: 'body' is null"):
        list(score_documents(model, data, tokenizer=TOKENIZER, field="body"))


def test_a_later_and_longer_question_is_tried_again():
    """The first buffer fits the sliding window, so that its prompts can be shared."""
    model = language_model("mistral", sliding_window=12)
    prompts = ["The"] * 4 + [TEXT[:39]] * 2
    choices = [" dog", " mat"]
    records = [{"prompt": prompt, "choices": choices, "answer": 0} for prompt in prompts]
    result = score_text(model, records, tokenizer=TOKENIZER)
    assert result.shared_prompts
    for prompt, question in zip(prompts, result.by_document, strict=True):
        first = len(encode(TOKENIZER, prompt)) - 1
        nats = [own_surprisal(model, encode(TOKENIZER, prompt + c))[first:].sum() for c in choices]
        assert question.choice_nats == pytest.approx(nats, rel=1e-5)


def test_padding_is_tried_when_it_first_comes():
    """The first buffer's texts are equally long, and this model is thrown by padding."""
    model, texts = language_model(), ["1234567", "2345678"] * 2 + ["1234567", "23456"]

    def shift_if_padded(_, args, kwargs, output):
        output.last_hidden_state += (kwargs.get("input_ids", *args)[:, -1:, None] == 0) * 1.0

    model.transformer.register_forward_hook(shift_if_padded, with_kwargs=True)
    result = score_text(model, texts, tokenizer=TOKENIZER)
    assert result.batched
    for text, document in zip(texts, result.by_document, strict=True):
        expected = own_surprisal(model, [0, *encode(TOKENIZER, text)])
        np.testing.assert_allclose(document.surprisal, expected, rtol=1e-5)


def test_progress_estimates_the_total():
    calls = []
    score_text(
        language_model(),
        ["A cat sat"] * 12,
        tokenizer=TOKENIZER,
        progress=lambda *call: calls.append(call),
    )
    tokens = 12 * len(encode(TOKENIZER, "A cat sat"))
    assert [total for _, total in calls] == pytest.approx([tokens] * len(calls))
    assert (calls[0][0], calls[-1][0]) == (0, tokens)


def test_nothing_is_held_for_each_document(run, model, monkeypatch):
    monkeypatch.setattr(stream, "_RECORDS", 50)
    begin = stream._RunProgress.begin

    def bytes_per_document(*options):
        growth = Growth()

        def begin_buffer(meter, group):
            if group[0].number > 6:  # The numbers of the first 256 lines are shared integers.
                growth.note_turn()
            begin(meter, group)

        monkeypatch.setattr(stream._RunProgress, "begin", begin_buffer)
        with tracing():
            run(model, write_records("a.jsonl", *[TEXTS[0]] * 750), "--json", *options)
        return growth.bytes_per_turn / 50

    assert bytes_per_document() > 1000  # This report lists the documents, so it must keep them.
    assert bytes_per_document("--output", str(OUT)) < 8  # That is less than one reference.


def test_quantiles_are_exact():
    rng, shares = np.random.default_rng(0), [0.0, 0.5, 0.99, 0.999, 1.0]
    for count in (1, 2, 1000, 300_001):
        values = np.exp(rng.normal(0, rng.choice([1e-3, 9]), count)).astype(np.float32)
        values[: count // 100] = rng.choice([0, np.inf], count // 100)
        quantiles = Quantiles()
        for part in np.array_split(values, 3):
            quantiles.add(part)
        assert quantiles.at(shares) == np.quantile(values, shares, method="inverted_cdf").tolist()
        quantiles.add(np.array([np.nan], np.float32))
        assert np.isnan(quantiles.at(shares)).all()
        quantiles.close()


def test_a_page_replaces_only_an_earlier_page_in_the_folder_of_texts(run, model):
    Path("pages").mkdir()
    for name in "a.html", "index.html":
        Path("pages", name).write_text(TEXT)
    assert "would overwrite" in run(model, "pages", "--html", "pages/index.html", status=2)
    assert Path("pages/index.html").read_text() == TEXT
    for _ in range(2):
        assert run(model, "pages", "--html", "pages/new.html", "--json")["documents"] == 2
