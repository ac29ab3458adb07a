"""`crossent lm` beside a plain Transformers loop and lm-evaluation-harness: time and peak memory.

Each run has a process of its own, and they take turns. The time covers tokenizing and scoring,
with whatever crossent imports and loads to do so. It leaves out loading the model, which is the
same for all, and importing the harness.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from benchmarks.finetune import peak_mib
from benchmarks.timing import print_table

JOBS = ("document", "paragraphs", "short", "completions", "choices")
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}

Scorer = Callable[[list[Any]], list[float]]
"""Gives the nats of each text, completion or choice."""
Contender = Callable[[Any, Any], Scorer]


class Run(NamedTuple):
    nats: list[float]
    seconds: float
    mib: float


def plain_loop(model: Any, tokenizer: Any) -> Scorer:
    import torch

    def window_nats(text: str) -> Iterator[float]:
        context = model.config.max_position_embeddings
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = torch.tensor([tokenizer.bos_token_id, *ids])
        for first in range(1, len(ids), context):
            stop = min(first + context, len(ids))
            with torch.no_grad():
                inputs = ids[None, max(stop - 1 - context, 0) : stop - 1]
                logits = model(inputs, use_cache=False).logits[0, first - stop :]
                loss = torch.nn.functional.cross_entropy(logits, ids[first:stop], reduction="sum")
            del logits
            yield loss.item()

    return lambda texts: [sum(window_nats(text)) for text in texts]


def harness(model: Any, tokenizer: Any, batch_size: int) -> Scorer:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM, eval_logger

    eval_logger.setLevel("ERROR")  # it warns of being given a loaded model
    scorer = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)

    def score(records: list[dict[str, Any]]) -> list[float]:
        requests = [
            Instance("loglikelihood", {}, (record["prompt"], reply), 0)
            for record in records
            for reply in record.get("choices") or [record["completion"]]
        ]
        return [-found for found, _ in scorer.loglikelihood(requests, disable_tqdm=True)]

    return score


def with_crossent(model: Any, tokenizer: Any) -> Scorer:
    def score(documents: list[Any]) -> list[float]:
        from crossent.evaluate import score_text

        scored = score_text(model, documents, tokenizer=tokenizer).by_document
        return [nats for each in scored for nats in getattr(each, "choice_nats", [each.nats])]

    return score


def measure(contender: Contender, name: str, documents: list[Any], clock: str) -> Run:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    score = contender(model, tokenizer)
    start = CLOCKS[clock]()
    nats = score(documents)
    return Run(nats, CLOCKS[clock]() - start, peak_mib())


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(
    title: str, documents: list[Any], peers: dict[str, Contender], options: argparse.Namespace
) -> Iterator[list[str]]:
    contenders = [with_crossent, *peers.values()]
    job = (options.model, documents, options.clock)
    rounds = [
        [in_new_process(measure, each, *job) for each in contenders] for _ in range(options.rounds)
    ]
    ours, *theirs = (
        Run(nats[0], statistics.median(seconds), statistics.median(mib))
        for nats, seconds, mib in (zip(*runs, strict=True) for runs in zip(*rounds, strict=True))
    )
    for name, peer in zip(peers, theirs, strict=True):
        difference = np.abs(np.subtract(ours.nats, peer.nats))
        yield [
            title,
            name,
            f"{peer.seconds:.1f} / {ours.seconds:.1f}",
            f"{peer.seconds / ours.seconds:.2f}x",
            f"{peer.mib:,.0f} / {ours.mib:,.0f}",
            f"{difference.max():.1e}",
            f"{(difference / peer.nats).max():.1e}",
        ]


def records(text: str, count: int, choices: int) -> list[dict[str, Any]]:
    """Prompts of 30 to 70 words, and the next 3 to 10. Wrong choices come from elsewhere."""
    words, rng, made = text.split(), random.Random(0), []
    for _ in range(count):
        start, *others = rng.sample(range(len(words) - 80), choices)
        stop = start + rng.randint(30, 70)
        replies = [" " + " ".join(words[at : at + rng.randint(3, 10)]) for at in (stop, *others)]
        fields = {"choices": replies, "answer": 0} if others else {"completion": replies[0]}
        made.append({"prompt": " ".join(words[start:stop]), **fields})
    return made


def short(text: str, count: int) -> list[str]:
    """As sentences, titles or posts are."""
    words, rng = text.split(), random.Random(0)
    starts = (rng.randrange(len(words) - 35) for _ in range(count))
    return [" ".join(words[start : start + rng.randint(5, 35)]) for start in starts]


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    whole = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    text, count = whole[: options.characters], options.replies
    paragraphs = [part for part in text[: len(text) // 2].split("\n\n") if part]
    loop: dict[str, Contender] = {"plain loop": plain_loop}
    harnesses: dict[str, Contender] = {
        f"harness, batch {size}": partial(harness, batch_size=size) for size in options.batch_sizes
    }
    jobs = {
        "document": (f"one document of {len(text):,} characters", [text], loop),
        "paragraphs": (f"{len(paragraphs)} paragraphs as documents", paragraphs, loop),
        "short": (f"{options.short} documents of 5 to 35 words", short(whole, options.short), loop),
        "completions": (f"{count} completions", records(whole, count, 1), harnesses),
        "choices": (
            f"{count // 4} four-choice questions",
            records(whole, count // 4, 4),
            harnesses,
        ),
    }
    for job in options.jobs:
        yield from compare(*jobs[job], options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--characters", type=int, default=30_000, help="of the plain text")
    parser.add_argument("--replies", type=int, default=200, help="completions, or choices in all")
    parser.add_argument("--short", type=int, default=500, help="short documents")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8], help="the harness's")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--clock", choices=CLOCKS, default="wall", help="cpu suits one core of a busy machine"
    )
    options = parser.parse_args()
    print_table(
        f"{options.model}: the peer / crossent",
        ["input", "peer", "seconds", "speed", "peak MiB", "most nats apart", "relatively"],
        rows(options),
    )


if __name__ == "__main__":
    main()
