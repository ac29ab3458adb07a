"""The binary losses on tensors, beside eager PyTorch and `torch.compile`."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import crossent
import crossent.torch
from benchmarks.breadth.cases import Case, Pair, between
from benchmarks.breadth.on_torch import with_backward


def plain(x, t):
    return F.binary_cross_entropy_with_logits(x, t)


def of_booleans(x, mask):
    return F.binary_cross_entropy_with_logits(x, mask.float())


def balanced(function):
    return lambda x, t, positive: function(x, t, pos_weight=positive)


def focal(x, t):
    """As torchvision's `sigmoid_focal_loss` computes it."""
    p, losses = x.sigmoid(), F.binary_cross_entropy_with_logits(x, t, reduction="none")
    return (losses * (1 - (p * t + (1 - p) * (1 - t))) ** 2 * (0.25 * t + 0.75 * (1 - t))).mean()


PAIRS = {
    "binary loss": Pair(crossent.sigmoid_cross_entropy, plain),
    "binary loss, boolean targets": Pair(crossent.sigmoid_cross_entropy, of_booleans),
    "binary drop-in": Pair(crossent.torch.binary_cross_entropy_with_logits, plain),
    "binary drop-in, pos_weight": Pair(
        balanced(crossent.torch.binary_cross_entropy_with_logits),
        balanced(F.binary_cross_entropy_with_logits),
    ),
    "binary focal loss": Pair(
        partial(crossent.sigmoid_cross_entropy, focal_gamma=2, focal_alpha=0.25), focal
    ),
}


def draw_shapes(rng: np.random.Generator) -> Iterator[tuple[int, ...]]:
    """Small batches, and then vectors, columns, tags and masks of some millions of elements."""
    yield (between(rng, 8, 64),)
    yield between(rng, 16, 256), 1
    yield between(rng, 16, 128), between(rng, 5, 100)
    yield (between(rng, 500_000, 2_000_000),)
    yield between(rng, 4_000_000, 16_000_000), 1
    for low, high in (3, 30), (50, 400), (1000, 10_000):
        labels = between(rng, low, high)
        yield between(rng, 2_000_000, 16_000_000) // labels, labels
    yield between(rng, 4, 32), 1, between(rng, 200, 800), between(rng, 200, 800)


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for shape in draw_shapes(rng):
        label, mask = " x ".join(f"{size:,}" for size in shape), rng.random(shape) < 0.3
        arrays = {
            "x": 3 * rng.standard_normal(shape, np.float32),
            "t": mask.astype(np.float32),
            "mask": mask,
            "positive": 1 + rng.random(shape[1] if len(shape) == 2 else 1, np.float32),
        }
        given = {name: torch.from_numpy(array) for name, array in arrays.items()}
        for job, pair in PAIRS.items():
            tensors = pair.inputs(given)
            yield Case("Binary", job, label, *(partial(line, *tensors) for line in pair[:2]))
            ours, eager = (with_backward(line, tensors, 1) for line in pair[:2])
            yield Case("Binary", f"{job}, backward", label, ours, eager)
            if math.prod(shape) > 100_000:
                torch.compiler.reset()  # It stops compiling a function after a few shapes.
                compiled = with_backward(torch.compile(pair.peer, dynamic=False), tensors, 1)
                yield Case("Binary, compiled", f"{job}, backward", label, ours, compiled)
