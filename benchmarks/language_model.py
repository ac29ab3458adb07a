"""`crossent lm` beside a plain Transformers loop over the same windows: time and peak memory.

Each run has a process of its own. The time covers tokenizing and scoring, with whatever crossent
imports and loads to do so, and leaves out loading the model, which is the same for both.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.finetune import peak_mib
from benchmarks.timing import print_table


def plain_loop(model: Any, tokenizer: Any, documents: list[str]) -> float:
    import torch

    context, nats = model.config.max_position_embeddings, 0.0
    for text in documents:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = torch.tensor([tokenizer.bos_token_id, *ids])
        for first in range(1, len(ids), context):
            stop = min(first + context, len(ids))
            with torch.no_grad():
                inputs = ids[None, max(stop - 1 - context, 0) : stop - 1]
                logits = model(inputs, use_cache=False).logits[0, first - stop :]
                loss = torch.nn.functional.cross_entropy(logits, ids[first:stop], reduction="sum")
            nats += loss.item()
            del logits
    return nats


def with_crossent(model: Any, tokenizer: Any, documents: list[str]) -> float:
    from crossent.evaluate import score_text

    return score_text(model, documents, tokenizer=tokenizer).nats


def measure(scorer: Any, name: str, documents: list[str]) -> tuple[float, float, float]:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    start = time.perf_counter()
    nats = scorer(model, tokenizer, documents)
    return nats, time.perf_counter() - start, peak_mib()


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(title: str, name: str, documents: list[str], rounds: int) -> list[str]:
    runs = [
        [in_new_process(measure, scorer, name, documents) for scorer in (plain_loop, with_crossent)]
        for _ in range(rounds)
    ]
    (plain_nats, plain_seconds, plain_mib), (nats, seconds, mib) = (
        map(statistics.median, zip(*found, strict=True)) for found in zip(*runs, strict=True)
    )
    return [
        title,
        f"{plain_seconds:.1f} / {seconds:.1f}",
        f"{plain_seconds / seconds:.2f}x",
        f"{plain_mib:,.0f} / {mib:,.0f}",
        f"{abs(nats / plain_nats - 1):.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--characters", type=int, default=30_000, help="how much of it to use")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    text = text[: options.characters]
    paragraphs = [part for part in text[: len(text) // 2].split("\n\n") if part]
    jobs = {
        f"one document of {len(text):,} characters": [text],
        f"{len(paragraphs)} paragraphs as documents": paragraphs,
    }
    print_table(
        f"{options.model}: plain Transformers / crossent",
        ["text", "seconds", "speed", "peak MiB", "relative difference in nats"],
        (compare(title, options.model, texts, options.rounds) for title, texts in jobs.items()),
    )


if __name__ == "__main__":
    main()
