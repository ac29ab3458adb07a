"""Peak memory of `crossent lm` on a corpus, and on one that is ten times as large.

The model is tiny and random, so that it hides no growth and takes little time.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.finetune import peak_mib
from benchmarks.language_model import in_new_process, short
from benchmarks.timing import print_table

TEXT = "\n".join(topics.values())
COMMANDS = {
    "short documents, with --output": "model {n}.jsonl --output {n}.out.jsonl",
    "the same, with --save": "model {n}.jsonl --save {n}.ref",
    "that reference against a model": "{n}.ref --against model",
    "one text, with --save": "model {n}.txt --save {n}.text.ref",
    "that reference against the model": "{n}.text.ref --against model",
}


def make_model() -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer = tokenizer.train_new_from_iterator([TEXT], 1000, show_progress=False)
    sizes = {"vocab_size": 1000, "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 256}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    for part in (tokenizer, GPT2LMHeadModel(config)):
        part.save_pretrained("model")


def measure(command: str) -> tuple[int, float]:
    """The tokens, and the peak."""
    from crossent.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as report, contextlib.suppress(SystemExit):
        main(["lm", *command.split()])
    (line,) = (line for line in report.getvalue().splitlines() if line.startswith("tokens"))
    return int(line.split()[1].replace(",", "")), peak_mib()


def rows(documents: int) -> Iterator[list[str]]:
    in_new_process(make_model)
    counts = documents, 10 * documents
    for count in counts:
        texts = short(TEXT, count)
        Path(f"{count}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
        Path(f"{count}.txt").write_text("\n".join(texts[: count // 5]), "utf-8")
    for title, command in COMMANDS.items():
        small, large = (in_new_process(measure, command.format(n=count)) for count in counts)
        yield [
            title,
            f"{small[0]:,} / {large[0]:,}",
            f"{small[1]:,.0f} / {large[1]:,.0f}",
            f"{large[1] / small[1] - 1:+.1%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--documents", type=int, default=4000, help="in the smaller corpus")
    documents = parser.parse_args().documents
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print_table("smaller / larger", ["input", "tokens", "peak MiB", "growth"], rows(documents))


if __name__ == "__main__":
    main()
