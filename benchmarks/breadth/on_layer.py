"""The fused layer and its backward pass, alone and in a step, beside PyTorch, compiled or not."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import crossent
from benchmarks.breadth import on_torch
from benchmarks.breadth.cases import Case, Data, Pair, between
from benchmarks.breadth.on_torch import Tensors
from crossent.frameworks.torch.products import has_bfloat16

LAYERS = (128, 64, 100), (256, 384, 1000), (384, 256, 8000), (384, 384, 40_000)


def loss(hidden, weight, y):
    return F.cross_entropy(hidden @ weight.T, y)


def in_a_step(line):
    """After a two-layer network, whose own products must not be slowed."""

    def step(hidden, weight, first, second, y):
        return line(hidden + F.gelu(hidden @ first) @ second, weight, y)

    return step


def log_probs_at(hidden, weight, ids):
    picked = (hidden @ weight.T).log_softmax(-1).gather(-1, ids)
    return picked, torch.log1p(-picked.exp().sum(-1))


def jensen_shannon(hidden, weight, other_hidden, other_weight):
    return on_torch.jensen_shannon(hidden @ weight.T, other_hidden @ other_weight.T)


def divergence(hidden, weight, other_hidden, other_weight):
    return on_torch.divergence(hidden @ weight.T, other_hidden @ other_weight.T)


LOSSES = {
    "loss": Pair(crossent.linear_cross_entropy, loss, 2),
    "loss in a step": Pair(in_a_step(crossent.linear_cross_entropy), in_a_step(loss), 4),
}
OTHERS = {
    "loss and statistics": Pair(
        crossent.linear_cross_entropy_and_stats,
        lambda hidden, weight, y: loss_and_stats(hidden @ weight.T, y),
        2,
    ),
    "token_stats": Pair(
        crossent.linear_token_stats,
        lambda hidden, weight, y: on_torch.token_stats(hidden @ weight.T, y),
        2,
    ),
    "log_probs_at": Pair(crossent.linear_log_probs_at, log_probs_at, 2),
    "kl_divergence": Pair(crossent.linear_kl_divergence, divergence, 2),
    "js_divergence": Pair(crossent.linear_js_divergence, jensen_shannon, 2),
}


def loss_and_stats(logits, y):
    """The statistics are returned, or a compiler would drop them."""
    return F.cross_entropy(logits, y), on_torch.token_stats(logits.detach(), y)


def draw_layers(rng: np.random.Generator, around: tuple[tuple[int, ...], ...]) -> Iterator[Data]:
    for rows, width, classes in around:
        rows, width, classes = (
            between(rng, 4 * n // 5, 5 * n // 4) for n in (rows, width, classes)
        )
        yield Data(rng, rows // 8 * 8, classes, width // 32 * 32)


def top_k(hidden, weight):
    return (hidden @ weight.T).log_softmax(-1).topk(16).values


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for data in draw_layers(rng, LAYERS):
        yield from cases_on(Tensors(data), "Layer")
        # Without bfloat16 instructions, the peer would take minutes on the largest.
        if has_bfloat16() or data.classes < 30_000:
            yield from cases_on(Tensors(data, dtype=torch.bfloat16), "Layer, bfloat16")


def cases_on(given: Tensors, interface: str) -> Iterator[Case]:
    tolerance = 1e-3 if given.dtype == torch.float32 else 0.1
    forward_only = Pair(lambda *layer: crossent.linear_top_k(*layer, 16).log_prob, top_k, 0)
    for job, pair in (LOSSES | OTHERS | {"top_k": forward_only}).items():
        torch.compiler.reset()
        tensors, lines = pair.inputs(given), (*pair[:2], torch.compile(pair.peer, dynamic=False))
        ours, eager, compiled = (
            on_torch.with_backward(line, tensors, pair.by) if pair.by else partial(line, *tensors)
            for line in lines
        )
        yield Case(interface, job, given.data.label, ours, eager, tolerance, compiled=compiled)
