"""A comparison with a saved reference, beside the candidate's bare forward passes.

    python -m benchmarks.references smol.ref q8.gguf model.onnx HuggingFaceTB/SmolLM2-135M-Instruct

The bare passes are each runtime's plain call on the reference's windows, which gives every
position's logits and does nothing with them. Each run has a process of its own, and they take
turns. Opening the models is timed apart. The bare logits' perplexity is taken outside the timing,
to compare the answers.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.finetune import peak_mib
from benchmarks.language_model import in_new_process
from benchmarks.timing import print_table, processor


class Run(NamedTuple):
    perplexity: float
    opening: float
    seconds: float
    mib: float


def plain_call(candidate: str, context: int) -> Callable[[Any], Any]:
    """Gives the logits of a window's tokens."""
    import torch

    threads = torch.get_num_threads()
    if candidate.endswith(".gguf"):
        from llama_cpp import Llama

        llama = Llama(
            candidate, n_ctx=context, n_threads_batch=threads, logits_all=True, verbose=False
        )

        def call(ids: Any) -> Any:
            llama.reset()
            llama.eval(ids.tolist())
            return llama.scores[: len(ids)]

        return call
    if candidate.endswith(".onnx"):
        from onnxruntime import InferenceSession

        session = InferenceSession(candidate)

        def call(ids: Any) -> Any:
            known = {"attention_mask": np.ones(len(ids)), "position_ids": np.arange(len(ids))}
            known["input_ids"] = ids.numpy()
            feed = {x.name: known[x.name][None].astype(np.int64) for x in session.get_inputs()}
            return session.run(["logits"], feed)[0][0]

        return call
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(candidate, dtype="float32")
    return torch.no_grad()(lambda ids: model(ids[None], use_cache=False).logits[0])


def bare(folder: str, candidate: str) -> Run:
    import torch

    from crossent.hf import Reference

    windows = [(item["input_ids"], item["labels"][1:]) for item in Reference(folder)]
    start = time.perf_counter()
    call = plain_call(candidate, max(len(ids) for ids, _ in windows))
    opening, seconds, nats, tokens = time.perf_counter() - start, 0.0, 0.0, 0
    for ids, labels in windows:
        start = time.perf_counter()
        logits = call(ids)
        seconds += time.perf_counter() - start
        for rows, targets in zip(torch.as_tensor(logits).split(16), labels.split(16), strict=True):
            nats += torch.nn.functional.cross_entropy(
                rows.double(), targets, reduction="sum"
            ).item()
        tokens += int((labels >= 0).sum())
        del logits, rows
    return Run(math.exp(nats / tokens), opening, seconds, peak_mib())


def compared(folder: str, candidate: str) -> Run:
    import crossent.hf.reference  # noqa: F401 (the imports that `bare` has too)
    from crossent.evaluate import score_text

    # The first report of progress comes when the models are open.
    times = [time.perf_counter()]
    result = score_text(
        folder, against=candidate, progress=lambda *_: times.append(time.perf_counter())
    )
    seconds = time.perf_counter() - times[1]
    return Run(result.against.perplexity, times[1] - times[0], seconds, peak_mib())


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for candidate in options.candidates:
        rounds = [
            [in_new_process(each, options.reference, candidate) for each in (compared, bare)]
            for _ in range(options.rounds)
        ]
        ours, theirs = (
            Run(*map(statistics.median, zip(*runs, strict=True)))
            for runs in zip(*rounds, strict=True)
        )
        yield [
            candidate,
            f"{ours.seconds:.1f} / {theirs.seconds:.1f}",
            f"{ours.seconds / theirs.seconds:.2f}",
            f"{ours.opening:.1f} / {theirs.opening:.1f}",
            f"{ours.mib:,.0f} / {theirs.mib:,.0f}",
            f"{ours.perplexity:.4f} / {theirs.perplexity:.4f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", help="of a causal model, from `crossent lm --save`")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    size = sum(path.stat().st_size for path in Path(options.reference).rglob("*") if path.is_file())
    print_table(
        f"{options.reference}, {size / 2**20:,.0f} MiB, on {processor()}: the comparison / bare",
        ["candidate", "seconds", "ratio", "seconds to open", "peak MiB", "perplexity"],
        rows(options),
    )


if __name__ == "__main__":
    main()
