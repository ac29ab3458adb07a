"""`crossent lm`, as a user runs it."""

import io
import json
import math
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import transformers

from crossent.cli import main
from lm.tiny import (
    TEXT,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    encode,
    language_model,
    own_surprisal,
    rolling_surprisal,
    save_model,
    write_records,
)

MARKUP = '<script>alert("x")</script> &amp; [bold]a[/] \x1b[31m\x9b\u202e 床\r\n</div>\x00'


def nats_of(*texts):
    tokenizer = byte_level_tokenizer()
    return sum(rolling_surprisal(language_model(), encode(tokenizer, t)).sum() for t in texts)


def test_report_and_json(run, model):
    report, nats = run(model, "text.txt", "--json", "--unit", "hartleys"), nats_of(TEXT)
    assert report["nats"] == pytest.approx(nats, rel=1e-6)
    assert report["bytes"] == len(TEXT)
    assert report["cross_entropy"] == pytest.approx(nats / report["tokens"] / math.log(10))
    printed = run(model, "text.txt")
    assert f"bits per byte  {report['bits_per_byte']:.6f}" in printed
    assert f"perplexity     {report['perplexity']:.6f}" in printed
    assert "rolling (lm-evaluation-harness), context 32, stride 32, after <|endoftext|>" in printed


@pytest.mark.parametrize(
    ("name", "content", "options", "texts"),
    [
        ("a.txt", "é\r\nb".encode("utf-8-sig"), [], ["é\r\nb"]),
        ("a.txt", "é b".encode("utf-16"), ["--encoding", "utf-16"], ["é b"]),
        ("a.JSONL", '{"Text": "a"}\r\n\r\n"b\u2028c"'.encode("utf-8-sig"), [], ["a", "b\u2028c"]),
        ("a.log", b'{"body": "a", "text": 1}\r{"body": "b"}\n', ["--field", "body"], ["a", "b"]),
        ("a.json", b'{"text": "a"}', ["--format", "text"], ['{"text": "a"}']),
    ],
)
def test_files(run, model, name, content, options, texts):
    Path(name).write_bytes(content)
    report = run(model, name, "--json", *options)
    assert (report["documents"], report["bytes"]) == (len(texts), len("".join(texts).encode()))
    assert report["nats"] == pytest.approx(nats_of(*texts), rel=1e-6)


def test_standard_input(run, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert run(model, "-", "--json") == run(model, "text.txt", "--json")


def test_listing(run, model):
    report = run(model, "text.txt", "--by", "word", "--unit", "nats", "--json")
    assert [span["text"] for span in report["spans"][:3]] == ["The", " cat", " sat"]
    assert sum(span["surprisal"] for span in report["spans"]) == pytest.approx(report["nats"])
    bits = report["spans"][1]["surprisal"] / math.log(2)
    assert f'{bits:.6f}  " cat"' in run(model, "text.txt", "--by", "word")
    first, second, *_ = run(model, "text.txt", "--by", "token", "--protocol", "hf", "--json")[
        "spans"
    ]
    assert first["surprisal"] is None
    assert second["surprisal"] > 0


def test_against(run, model, tmp_path):
    other = save_model(tmp_path / "other", "llama")
    bits, nats = (
        run(model, "text.txt", "--against", other, "--json", "--unit", unit)["against"]
        for unit in ("bits", "nats")
    )
    assert bits["kl_divergence"] * math.log(2) == pytest.approx(nats["kl_divergence"])
    assert bits["nats"] == pytest.approx(run(other, "text.txt", "--json")["nats"])
    assert f"{bits['kl_divergence']:.6f} bits" in run(model, "text.txt", "--against", other)
    foreign = save_model(tmp_path / "foreign", tokenizer=byte_fallback_tokenizer())
    assert "different vocabularies" in run(model, "text.txt", "--against", foreign, status=2)


def reply_nats(prompt, reply):
    ids, first = (encode(byte_level_tokenizer(), text) for text in (prompt + reply, prompt))
    return own_surprisal(language_model(), ids)[len(first) - 1 :].sum()


COMPLETION = {"prompt": "The cat", "completion": " sat on"}
QUESTION = {"prompt": "The", "choices": [" dog sat", " cat"], "answer": 1}


def test_figures_of_each_document(run, model):
    file = write_records("a.jsonl", COMPLETION, QUESTION, QUESTION | {"answer": 0}, "A cat")
    report = run(model, file, "--json")
    completion, question, _, text = report["by_document"]
    nats = pytest.approx(reply_nats("The cat", " sat on"))
    tokens = len(encode(byte_level_tokenizer(), " sat on"))
    assert completion == {"nats": nats, "tokens": tokens, "bytes": 7, "greedy": False}
    choice_nats = [reply_nats("The", choice) for choice in QUESTION["choices"]]
    assert question["choice_nats"] == pytest.approx(choice_nats)
    assert (question["nats"], question["chosen"]) == (pytest.approx(choice_nats[1]), 1)
    assert text["nats"] == pytest.approx(nats_of("A cat"))
    assert (report["accuracy"], report["questions"]) == (0.5, 2)
    in_nats = run(model, file, "--json", "--unit", "nats")["standard_error"]
    assert report["standard_error"] == pytest.approx(in_nats / math.log(2))
    assert "accuracy       50.00% (standard error 50.00%)" in run(model, file)


def test_records_as_tables_export_them(run, model):
    empty = dict.fromkeys(["prompt", "completion", "choices", "answer", "messages"])
    completion = {"id": 7, "Prompt": "The cat", "Completion": " sat on"}
    write_records("a.jsonl", empty | COMPLETION, empty | QUESTION | {"answer": 1.0}, completion)
    write_records("b.jsonl", COMPLETION, QUESTION, COMPLETION)
    assert run(model, "a.jsonl", "--json") == run(model, "b.jsonl", "--json")


def test_notes(model, tmp_path, capsys):
    records = [{"prompt": TEXT, "completion": "A"}, {"prompt": "The ca", "completion": "t, so"}]
    with pytest.raises(SystemExit):
        main(["lm", model, str(write_records(tmp_path / "a.jsonl", *records))])
    notes = capsys.readouterr().err
    for words in ("drops 3 bytes", "1 of the prompts lost", "1 of the prompts end inside"):
        assert words in notes


USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a"}, "has no 'completion'"),
        ({"completion": "a"}, "has no 'prompt'"),
        ({"prompt": "a", "choices": ["b"]}, "has no 'answer'"),
        (QUESTION | {"answer": None}, "'answer' as null"),
        (COMPLETION | QUESTION, "mixes the fields 'prompt', 'completion', 'choices'"),
        (COMPLETION | {"text": "a"}, "mixes"),
        (COMPLETION | {"messages": [USER, ASSISTANT]}, "mixes"),
        (COMPLETION | {"completion": ""}, "'completion' is empty"),
        (COMPLETION | {"completion": 4}, "'completion' is 4, not a string"),
        (COMPLETION | {"completion": " " + TEXT}, "tokens, but the context is 32"),
        (QUESTION | {"choices": "ab"}, "not a list"),
        (QUESTION | {"choices": [" a", None]}, "choice 1 is null"),
        *((QUESTION | {"answer": n}, "a number from 0 to 1") for n in (2, -1, 0.5, True, "B", "1")),
        ({"messages": [USER]}, "no message from the assistant"),
        ({"messages": [USER, ASSISTANT | {"role": "gpt"}]}, "message 2: the role 'gpt'"),
        ({"messages": [USER, {"role": "assistant"}]}, "message 2 has no field 'content'"),
        ({"messages": [USER, ASSISTANT]}, "no chat template"),
    ],
)
def test_a_bad_record_is_named_by_its_line(run, model, record, message):
    Path("a.jsonl").write_text(f"{json.dumps(COMPLETION)}\n\n{json.dumps(record)}")
    error = run(model, "a.jsonl", status=2)
    assert error.startswith("error: a.jsonl, line 3")
    assert message in error


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.titles, self.text = set(), set(), [], ""
        self.shaded = False
        self.feed(Path(path).read_bytes().decode())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.attributes |= attributes.keys()
        self.shaded = "title" in attributes
        self.titles += [attributes["title"]] if self.shaded else []

    def handle_data(self, data):
        self.text += data if self.shaded else ""

    def handle_endtag(self, tag):
        self.shaded = False


@pytest.mark.parametrize("by", ["token", "word", "char"])
def test_text_stays_text(run, model, by):
    name = "<img src=x onerror=a>\x1b[2J"
    Path(name + ".txt").write_bytes(MARKUP.encode())
    shutil.copytree(model, name)
    printed = run(name, name + ".txt", "--by", by, "--html", "page.html")
    assert printed.replace("\n", "").isprintable()
    page = Page("page.html")
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    spelled = {0x1B: r"\x1b", 0x9B: r"\x9b", 0x202E: r"\u202e", 0: r"\x00"}
    assert page.text == MARKUP.translate(spelled)
    bits = sum(float(title.removesuffix(" bits")) for title in page.titles)
    assert bits == pytest.approx(nats_of(MARKUP) / math.log(2), abs=0.005 * len(page.titles))


def test_the_page_shows_a_prompt_apart(run, model):
    prompt = "<script>&"
    file = write_records("a.jsonl", COMPLETION | {"prompt": prompt}, QUESTION | {"prompt": prompt})
    run(model, file, "--html", "page.html", "--by", "word")
    page = Page("page.html")
    assert "script" not in page.tags
    assert page.text == f"{prompt} sat on{prompt} dog sat cat"
    apart = [title == "prompt, not scored" for title in page.titles]
    assert apart == [True, False, False, True, False, False, False]


def test_progress_bar_only_on_a_terminal(run, model, monkeypatch):
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda answer=terminal: answer
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", stream)
        run(model, "text.txt", "--json")
        assert ("Scoring" in stream.getvalue() and "100%" in stream.getvalue()) == terminal


def test_a_models_own_code_runs_only_when_asked(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder = Path(shutil.copytree(model, tmp_path / "custom"))
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config |= {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "open('ran', 'w').close()\n"
        "class Config(GPT2Config): model_type = 'own'\n"
        "class Model(GPT2LMHeadModel): config_class = Config\n"
    )
    assert "--trust-remote-code" in run("custom", "text.txt", status=2)
    assert not Path("ran").exists()
    report = run("custom", "text.txt", "--trust-remote-code", "--json")
    assert Path("ran").exists()
    assert report["nats"] == pytest.approx(nats_of(TEXT), rel=1e-6)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b'{"text": "a"}\n{"text": ', [], "line 2 is not JSON"),
        (b'{"body": "a"}', [], "no field 'text'; choose with --field (it has 'body')"),
        (b'\n{"text": null}', [], "line 2: 'text' is null"),
        (b"[1]", [], "neither a JSON object"),
        (b"", [], "no text"),
        (b'"\xe9"', [], "--encoding"),
        (b'"a"', ["--html", "a.jsonl"], "would overwrite"),
        (b'"a"', ["--html", "nowhere/a.html"], "folder that exists"),
        (b'"a"', ["--device", "abacus"], "cannot use --device"),
        (b'"a"', ["--dtype", "int8"], "--dtype must be"),
        (b'"a"', ["--context", "4", "--stride", "5"], "would skip text"),
    ],
)
def test_mistakes(run, model, content, options, message):
    Path("a.jsonl").write_bytes(content)
    assert message in run(model, "a.jsonl", *options, status=2)
    assert Path("a.jsonl").read_bytes() == content


def test_folders_that_are_not_whole_models(run, model):
    language_model().save_pretrained("bare")
    assert "--tokenizer" in run("bare", "text.txt", status=2)
    report = run("bare", "text.txt", "--tokenizer", model, "--json")
    assert report["nats"] == pytest.approx(nats_of(TEXT), rel=1e-6)
    language_model("llama").model.save_pretrained("headless")
    assert "lm_head.weight, which would be random" in run("headless", "text.txt", status=2)
    Path("bare/model.safetensors").write_bytes(b"cut short")
    assert "cannot load bare" in run("bare", "text.txt", status=2)
    assert "is a file" in run("text.txt", model, status=2)
    assert "no folder ./absent" in run("./absent", "text.txt", status=2)
    assert "No such file" in run(model, "absent.txt", status=2)
