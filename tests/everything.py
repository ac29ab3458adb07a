"""Every differentiable function in one call, for the tests of what frameworks do to calls.

Each function has an input of its own, so that one's gradient cannot hide another's.
"""

import numpy as np
import torch

import crossent
import reference

CLASSES = 5
LOWEST = float(np.finfo(np.float32).min)


class Textbook:
    """`reference`, and the functions that it lacks."""

    def __getattr__(self, name):
        return getattr(reference, name)

    def sequence_loss(self, logits, labels, weights):
        return reference.softmax_cross_entropy(logits, labels, weights)

    def information(self, p):
        return -p.log()

    def entropy(self, p):
        return self.cross_entropy(p, p)

    def cross_entropy(self, p, q):
        return -(p * q.log()).sum(-1)

    def kl_divergence(self, p, q):
        return (p * (p / q).log()).sum(-1)


def _joined(log_prob, log_rest):
    return log_prob[..., 0] + 2 * log_rest


# Of a library, logits, labels and probabilities. The masked ones meet large upstream gradients.
MASKED = {
    "softmax": lambda lib, x, y, p: lib.softmax(x, temperature=0.7) * p,
    "logsumexp": lambda lib, x, y, p: lib.logsumexp(x, softcap=3.0),
    "softmax_entropy": lambda lib, x, y, p: lib.softmax_entropy(x, base=2),
    "kl": lambda lib, x, y, p: lib.softmax_kl_divergence(x, p),
    "js": lambda lib, x, y, p: lib.softmax_js_divergence(x, p, beta=0.3),
    "temperatures": lambda lib, x, y, p: lib.softmax_entropy(x, temperature=x[..., 0] ** 2 + 0.5),
    "log_probs_at": lambda lib, x, y, p: _joined(*lib.log_probs_at(x, y[..., None])),
    "token_stats": lambda lib, x, y, p: sum(lib.token_stats(x, y, shift=True)[:3]),
    "loss": lambda lib, x, y, p: lib.softmax_cross_entropy(x, y, label_smoothing=0.1, z_loss=0.1),
    "sequence_loss": lambda lib, x, y, p: lib.sequence_loss(x, y, p[..., 0]),
}
UNMASKED = {
    "log_softmax": lambda lib, x, y, p: lib.log_softmax(x) * p,
    "soft": lambda lib, x, y, p: lib.softmax_cross_entropy(x, p),
    "nothing_ignored": lambda lib, x, y, p: lib.softmax_cross_entropy(
        x, y, ignore_index=None if lib is crossent else -1
    ),
    "information": lambda lib, x, y, p: lib.information(lib.softmax(x)),
    "entropy": lambda lib, x, y, p: lib.entropy(lib.softmax(x)),
    "cross_entropy": lambda lib, x, y, p: lib.cross_entropy(p, lib.softmax(x)),
    "kl_divergence": lambda lib, x, y, p: lib.kl_divergence(lib.softmax(x), p),
    "binary": lambda lib, x, y, p: lib.sigmoid_cross_entropy(
        x, p, weights=p[..., :1], positive_weight=p[0, 0], focal_gamma=1.5
    ),
    "each_binary": lambda lib, x, y, p: lib.sigmoid_cross_entropy(x, p > 0.2, reduction="none"),
}
FUNCTIONS = MASKED | UNMASKED


def inputs(batch, mask=-np.inf):
    """Logits `[batch, function, time, class]`, labels and probabilities."""
    rng = np.random.default_rng(batch)
    logits = rng.standard_normal((batch, len(FUNCTIONS), 3, CLASSES), np.float32)
    logits[:, : len(MASKED), :, -1] = mask
    p = rng.dirichlet(np.ones(CLASSES), (batch, 3)).astype(np.float32)
    return logits, rng.integers(CLASSES - 1, size=(batch, 3), dtype=np.int32), p


def results(logits, labels, p, lib=crossent):
    return [7.0 * f(lib, logits[:, k], labels, p) for k, f in enumerate(FUNCTIONS.values())]


def expected(logits, labels, p):
    """The results, and the gradient of the sum of them all."""
    logits, labels, p = map(reference.wide, (logits, labels.astype(np.int64), p))
    found = results(logits.requires_grad_(), labels, p, Textbook())
    (gradient,) = torch.autograd.grad(sum(result.sum() for result in found), logits)
    return [result.detach().numpy() for result in found], gradient.numpy()


def check(found, gradient, arrays):
    """Either may be None, if a transformation does not give it."""
    values, derivatives = expected(*arrays)
    for k, name in enumerate(FUNCTIONS):
        close = {"rtol": 2e-5, "atol": 2e-5, "err_msg": name}
        if found is not None:
            np.testing.assert_allclose(found[k], values[k], **close)
        if gradient is not None:
            np.testing.assert_allclose(gradient[:, k], derivatives[:, k], **close)
