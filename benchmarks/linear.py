"""A large linear layer and its loss, forward and backward, on the CPU."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import crossent
from benchmarks.timing import print_table, processor, race

SHAPES = "2048x768x50257", "2048x896x151936"


def make_layer(shape: tuple[int, ...], dtype: str):
    torch.manual_seed(0)
    tokens, hidden, classes = shape
    parts = (torch.empty(size, hidden, dtype=getattr(torch, dtype)) for size in (tokens, classes))
    states, weight = (part.normal_(0, scale) for part, scale in zip(parts, (1, 0.05), strict=True))
    return states.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (tokens,))


def plain(hidden, weight, labels):
    return F.cross_entropy(hidden @ weight.T, labels)


def chunked(hidden, weight, labels):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=1024, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, labels, options=options)


def half_ignored(hidden, weight, labels):
    masked = labels.masked_fill(torch.arange(len(labels)) % 64 < 32, -100)
    return crossent.linear_cross_entropy(hidden, weight, masked)


LOSSES = {
    "crossent": crossent.linear_cross_entropy,
    "crossent, half ignored": half_ignored,
    "crossent, token stats": lambda *layer: -crossent.linear_token_stats(*layer).log_prob.mean(),
    "plain PyTorch": plain,
    "torch.compile": torch.compile(plain),
    "F.linear_cross_entropy": chunked,
}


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


def extra_memory(name: str, shape: tuple[int, ...], dtype: str) -> float:
    """MiB of peak resident memory in one step, beyond its inputs and gradients. Linux only."""

    def mebibytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    layer = make_layer(shape, dtype)
    step(name, *(layer if name == "torch.compile" else make_layer((256, 64, 4000), dtype)))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, now that code is loaded.
    before = mebibytes("VmRSS:")
    gradients = step(name, *layer)
    return mebibytes("VmHWM:") - before - sum(gradient.nbytes for gradient in gradients) / 2**20


def in_new_process(*arguments) -> str:
    code = f"from benchmarks.linear import extra_memory; print(extra_memory{arguments})"
    return f"{float(subprocess.check_output([sys.executable, '-c', code])):,.0f}"


def rows(shape: tuple[int, ...], dtype: str, names: list[str], rounds: int, memory: bool):
    layer = make_layer(shape, dtype)
    expected = step("crossent", *layer)[0].float()
    for name in set(names) - {"crossent, half ignored"}:
        if (step(name, *layer)[0] - expected).norm() > 0.1 * expected.norm():
            sys.exit(f"The gradient of {name} differs")
    hidden, weight = (tensor.detach() for tensor in layer[:2])
    products = {"three products, PyTorch": bare_products(torch, hidden, weight)}
    if dtype == "float32":
        products["three products, NumPy"] = bare_products(np, hidden.numpy(), weight.numpy())
    times = race(products | {name: partial(step, name, *layer) for name in names}, rounds)
    fastest = min(times[name] for name in products)
    for name, seconds in times.items():
        extra = in_new_process(name, shape, dtype) if memory and name in names else ""
        yield [name, f"{seconds:.2f}", f"{seconds / fastest:.2f}", extra]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="tokens x hidden x classes")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--only", nargs="+", default=LOSSES, choices=LOSSES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    names = [n for n in options.only if hasattr(F, "linear_cross_entropy") or n[:2] != "F."]
    for text in options.shapes:
        shape = tuple(map(int, text.split("x")))
        title = "{:,} tokens x hidden {:,} x {:,} classes".format(*shape)
        header = ["", "seconds", "over the fastest products", "MiB beyond the gradients"]
        found = rows(shape, options.dtype, names, options.rounds, options.memory)
        print_table(f"{title}, {options.dtype}, on {processor()}", header, found)
