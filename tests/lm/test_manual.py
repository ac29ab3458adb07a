"""The commands, docstrings and example of `lm`'s pages run, with tiny stand-ins for the models."""

import doctest
import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest

from lm.formats import llama, write_gguf, write_onnx
from lm.tiny import (
    TEXT,
    byte_level_tokenizer,
    chat_tokenizer,
    encoder_decoder,
    save_model,
    write_records,
)

ROOT = Path(__file__).parents[2]


def make_stand_ins():
    """The models' folders are named as they are on the Hub."""
    tokenizer, sizes = chat_tokenizer(), {"vocab_size": 272, "max_position_embeddings": 1024}
    for name in (
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ):
        save_model(name, "gpt2", tokenizer, **sizes)
    for part in (encoder_decoder(), byte_level_tokenizer()):
        part.save_pretrained("google/flan-t5-small")
    for name in ("q8.gguf", "q4.gguf"):
        write_gguf(name, llama(**sizes), tokenizer, quantised=True)
    Path("onnx").mkdir()
    write_onnx("onnx/model.onnx", llama(**sizes))
    for name in ("alice.txt", "wikitext2_test.txt"):
        Path(name).write_text(TEXT * 16)
    write_records("mail.jsonl", {"body": TEXT})


def test_commands(run):
    """`$ cat FILE` makes the file."""
    pytest.importorskip("llama_cpp")
    make_stand_ins()
    for page in ("lm.md", "corpus.md", "references.md"):
        text = (ROOT / "docs" / page).read_text()
        commands = re.findall(r"^\$ (.*)\n((?:[^$`].*\n|\n)*)", text, re.MULTILINE)
        assert commands
        for command, shown in commands:
            program, *arguments = shlex.split(command)
            if program == "cat":
                Path(*arguments).write_text(shown)
                continue
            printed = run(*arguments[1:])
            for label in re.findall(r"^([a-zK]\S*(?: \S+)*)  ", shown, re.MULTILINE):
                assert label in printed


@pytest.mark.parametrize(
    "name",
    [
        "evaluate.language_model.run",
        "evaluate.language_model.reading.files",
        "hf.reference",
        "hf.distillation_trainer",
    ],
)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(f"crossent.{name}")
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


def test_the_distillation_example(tmp_path, capsys):
    teacher, text = save_model(tmp_path / "teacher", num_hidden_layers=2), tmp_path / "text.txt"
    text.write_text(TEXT * 20)
    main = runpy.run_path(ROOT / "examples" / "distil_from_reference.py")["main"]
    main(["--teacher", teacher, "--text", str(text), "--context", "32", "--steps", "40"])
    before, after = map(float, re.findall(r"KL \w+: ([\d.]+)", capsys.readouterr().out))
    assert after < before
