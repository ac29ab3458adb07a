"""NumPy arrays, beside SciPy or the one-line formula."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import special

import crossent
from benchmarks.breadth.cases import Case, Pair, draw_shapes


def picked(x, y):
    return np.take_along_axis(special.log_softmax(x, -1), y[..., None], -1)[..., 0]


def loss_and_gradient(x, y):
    gradient, rows = special.softmax(x, -1), np.arange(len(y))
    loss = -np.log(gradient[rows, y]).mean()
    gradient[rows, y] -= 1
    gradient /= len(y)
    return loss, gradient


def sequence_loss_and_gradient(steps, tokens, mask):
    shares = mask / max(mask.sum(), 1)
    gradient = special.softmax(steps, -1)
    at_label = np.take_along_axis(gradient, tokens[..., None], -1)
    np.put_along_axis(gradient, tokens[..., None], at_label - 1, -1)
    return -(np.log(at_label[..., 0]) * shares).sum(), gradient * shares[..., None]


def token_stats(x, y):
    logsumexp = special.logsumexp(x, -1)
    log_p = x - logsumexp[:, None]
    return log_p[np.arange(len(y)), y], -(np.exp(log_p) * log_p).sum(-1), logsumexp, x.argmax(-1)


def divergence(x, other):
    log_p = special.log_softmax(x, -1)
    return (np.exp(log_p) * (log_p - special.log_softmax(other, -1))).sum(-1)


PAIRS = {
    "loss": Pair(crossent.softmax_cross_entropy, lambda x, y: -picked(x, y).mean()),
    "loss and gradient": Pair(crossent.softmax_cross_entropy_and_grad, loss_and_gradient),
    "loss, soft targets": Pair(
        crossent.softmax_cross_entropy,
        lambda x, p: -(p * special.log_softmax(x, -1)).sum(-1).mean(),
    ),
    "sequence_loss": Pair(
        crossent.sequence_loss,
        lambda steps, tokens, mask: -(picked(steps, tokens) * mask).sum() / max(mask.sum(), 1),
    ),
    "sequence_loss and gradient": Pair(crossent.sequence_loss_and_grad, sequence_loss_and_gradient),
    "token_stats": Pair(crossent.token_stats, token_stats),
    "softmax": Pair(crossent.softmax, lambda x: special.softmax(x, -1)),
    "log_softmax": Pair(crossent.log_softmax, lambda x: special.log_softmax(x, -1)),
    "logsumexp": Pair(crossent.logsumexp, lambda x: special.logsumexp(x, -1)),
    "softmax_entropy": Pair(
        crossent.softmax_entropy, lambda x: special.entr(special.softmax(x, -1)).sum(-1)
    ),
    "softmax_kl_divergence": Pair(crossent.softmax_kl_divergence, divergence),
    "information": Pair(crossent.information, lambda p: -np.log(p)),
    "entropy": Pair(crossent.entropy, lambda p: -(p * np.log(p)).sum(-1)),
    "cross_entropy": Pair(crossent.cross_entropy, lambda p, q: -(p * np.log(q)).sum(-1)),
    "kl_divergence": Pair(crossent.kl_divergence, lambda p, q: (p * np.log(p / q)).sum(-1)),
}


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for data in draw_shapes(rng):
        for job, pair in PAIRS.items():
            calls = (partial(line, *pair.inputs(data)) for line in pair[:2])
            yield Case("NumPy", job, data.label, *calls)
