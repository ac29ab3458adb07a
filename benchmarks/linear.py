"""The linear layer and its loss, forward and backward, on the CPU in float32."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import crossent
from benchmarks.timing import print_table, race

SHAPES = {"gpt2": (2048, 768, 50_257), "qwen": (2048, 896, 151_936)}
CHUNKS = (128, 1024)


def make_layer(tokens: int, hidden: int, classes: int):
    torch.manual_seed(0)
    states, weight = torch.randn(tokens, hidden), torch.randn(classes, hidden).mul_(0.05)
    return states.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (tokens,))


def chunked(rows: int | None):
    def loss(hidden, weight, labels):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
        return F.linear_cross_entropy(hidden, weight, labels, options=options)

    return loss


def half_ignored(hidden, weight, labels):
    masked = labels.masked_fill(torch.arange(len(labels)) % 64 < 32, -100)
    return crossent.linear_cross_entropy(hidden, weight, masked)


LOSSES = {
    "crossent": crossent.linear_cross_entropy,
    "crossent, half ignored": half_ignored,
    "crossent, token stats": lambda *layer: crossent.linear_token_stats(*layer).log_prob.mean(),
    "plain PyTorch": lambda hidden, weight, labels: F.cross_entropy(hidden @ weight.T, labels),
} | {f"F.linear_cross_entropy, {rows} rows": chunked(rows) for rows in CHUNKS}


def step(name: str, hidden, weight, labels):
    return torch.autograd.grad(LOSSES[name](hidden, weight, labels), (hidden, weight))


def bare_products(library, hidden, weight):
    """The three products alone, into memory that is already there."""
    shapes = (len(hidden), len(weight)), hidden.shape, weight.shape
    logits, by_hidden, by_weight = (library.ones(tuple(s), dtype=hidden.dtype) for s in shapes)

    def products():
        library.matmul(hidden, weight.T, out=logits)
        library.matmul(logits, weight, out=by_hidden)
        library.matmul(logits.T, hidden, out=by_weight)

    return products


def extra_memory(name: str, shape: tuple[int, int, int]) -> float:
    """MiB of peak resident memory in one step, beyond its inputs and gradients. Linux only."""

    def mebibytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    step(name, *make_layer(64, 64, 1000))  # Loads code.
    layer = make_layer(*shape)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = mebibytes("VmRSS:")
    gradients = step(name, *layer)
    return mebibytes("VmHWM:") - before - sum(gradient.nbytes for gradient in gradients) / 2**20


def in_new_process(name: str, shape: tuple[int, int, int]) -> str:
    code = f"from benchmarks.linear import extra_memory; print(extra_memory({name!r}, {shape}))"
    return f"{float(subprocess.check_output([sys.executable, '-c', code])):,.0f}"


def rows(shape: tuple[int, int, int], names: list[str], rounds: int):
    layer = make_layer(*shape)
    hidden, weight = (tensor.detach() for tensor in layer[:2])
    products = {"three products, NumPy's BLAS": bare_products(np, hidden.numpy(), weight.numpy())}
    steps = {name: lambda name=name: step(name, *layer) for name in names}
    ours = {name: steps.pop(name) for name in names if name.startswith("crossent")}
    theirs = {"three products, PyTorch's BLAS": bare_products(torch, hidden, weight)} | steps
    times = race(products | ours, rounds) | race(theirs, 1)  # PyTorch's turns are long.
    fastest = min(seconds for name, seconds in times.items() if name not in names)
    for name, seconds in times.items():
        memory = in_new_process(name, shape) if name in names else ""
        yield [name, f"{seconds:.2f}", f"{seconds / fastest:.2f}", memory]
    yield [
        "crossent, ten times the tokens",
        "",
        "",
        in_new_process("crossent", (10 * shape[0], *shape[1:])),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    names = [n for n in LOSSES if hasattr(F, "linear_cross_entropy") or not n.startswith("F.")]
    for shape in map(SHAPES.get, options.shapes):
        title = "{:,} tokens x hidden {:,} x {:,} classes".format(*shape)
        header = ["", "seconds", "over the fastest products", "MiB beyond the gradients"]
        print_table(title, header, rows(shape, names, options.rounds))
