"""Tensors, beside eager PyTorch, with and without a backward pass."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import crossent
import crossent.torch
from benchmarks.breadth.cases import Case, Data, Pair, draw_shapes


def entropy(x):
    log_p = x.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def divergence(x, other):
    log_p, log_q = x.log_softmax(-1), other.log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def jensen_shannon(x, other):
    log_p, log_q = x.log_softmax(-1), other.log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - np.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1) / 2


def log_probs_at(x, ids):
    return x.log_softmax(-1).gather(-1, ids), x.scatter(-1, ids, -torch.inf).logsumexp(
        -1
    ) - x.logsumexp(-1)


def token_stats(x, y):
    log_p = x.log_softmax(-1)
    picked = log_p.gather(-1, y[:, None])[:, 0]
    return picked, -(log_p.exp() * log_p).sum(-1), x.logsumexp(-1), x.argmax(-1)


def sequence_loss(steps, tokens, mask):
    each = F.cross_entropy(steps.flatten(0, 1), tokens.flatten(), reduction="none")
    return (each * mask.flatten()).sum() / mask.sum().clamp(min=1)


def smoothed(function):
    return lambda x, y, class_weights: function(x, y, class_weights, label_smoothing=0.1)


PAIRS = {
    "loss": Pair(crossent.softmax_cross_entropy, lambda x, y: F.cross_entropy(x, y)),
    "drop-in": Pair(crossent.torch.cross_entropy, lambda x, y: F.cross_entropy(x, y)),
    "drop-in, weighted and smoothed": Pair(
        smoothed(crossent.torch.cross_entropy), smoothed(F.cross_entropy)
    ),
    "drop-in, channels first": Pair(
        crossent.torch.cross_entropy, lambda image, tokens: F.cross_entropy(image, tokens)
    ),
    "loss, bfloat16": Pair(crossent.softmax_cross_entropy, lambda x, y: F.cross_entropy(x, y)),
    "loss, soft targets": Pair(crossent.softmax_cross_entropy, lambda x, p: F.cross_entropy(x, p)),
    "sequence_loss": Pair(crossent.sequence_loss, sequence_loss),
    "token_stats": Pair(crossent.token_stats, token_stats),
    "softmax": Pair(crossent.softmax, lambda x: x.softmax(-1)),
    "log_softmax": Pair(crossent.log_softmax, lambda x: x.log_softmax(-1)),
    "logsumexp": Pair(crossent.logsumexp, lambda x: x.logsumexp(-1)),
    "softmax_entropy": Pair(crossent.softmax_entropy, entropy),
    "softmax_kl_divergence": Pair(crossent.softmax_kl_divergence, divergence),
    "softmax_js_divergence": Pair(crossent.softmax_js_divergence, jensen_shannon),
    "log_probs_at": Pair(crossent.log_probs_at, log_probs_at),
    "information": Pair(crossent.information, lambda p: -p.log()),
    "entropy": Pair(crossent.entropy, lambda p: -(p * p.log()).sum(-1)),
    "cross_entropy": Pair(crossent.cross_entropy, lambda p, q: -(p * q.log()).sum(-1), 2),
    "kl_divergence": Pair(crossent.kl_divergence, lambda p, q: (p * (p / q).log()).sum(-1), 2),
}


def with_backward(line: Callable, tensors: list[torch.Tensor], by: int) -> Callable[[], object]:
    """The upstream gradient is random, since that of a plain sum is 0 for a softmax."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:by]]

    def first():
        found = line(*leaves, *tensors[by:])
        return found[0] if isinstance(found, tuple) else found

    @cache
    def upstream(shape, dtype):
        torch.manual_seed(0)
        return torch.rand(shape, device=leaves[0].device).to(dtype) if shape else None

    return lambda: torch.autograd.grad(found := first(), leaves, upstream(found.shape, found.dtype))


class Tensors(dict):
    """A shape's arrays on a device, each moved when it is first asked for."""

    def __init__(self, data: Data, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.data, self.device, self.dtype = data, device, dtype

    def __missing__(self, name: str) -> torch.Tensor:
        tensor = torch.from_numpy(self.data[name]).to(self.device)
        return self.setdefault(
            name, tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        )


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for data in draw_shapes(rng):
        yield from cases_on(Tensors(data), "PyTorch")


def cases_on(given: Tensors, interface: str) -> Iterator[Case]:
    shape = given.data.label
    for job, pair in PAIRS.items():
        tensors, tolerance = pair.inputs(given), 1e-3
        if job.endswith("bfloat16"):
            tensors[0], tolerance = tensors[0].bfloat16(), 0.1
        calls = (partial(line, *tensors) for line in pair[:2])
        yield Case(interface, job, shape, *calls, tolerance, 1e-5 * (job == "log_probs_at"))
        calls = (with_backward(line, tensors, pair.by) for line in pair[:2])
        yield Case(interface, f"{job}, backward", shape, *calls, tolerance)
