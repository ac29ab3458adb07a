"""Textbook formulas in float64, differentiated by PyTorch. They share no code with crossent."""

import math

import numpy as np
import torch


def wide(values):
    """NumPy arrays as tensors, floats in float64."""
    if not isinstance(values, np.ndarray):
        return values
    return torch.tensor(values if values.dtype.kind in "iub" else values.astype(np.float64))


def evaluate(function, arrays, *args, upstream=None, **kwargs):
    """Like `Backend.gradients`."""
    arrays = [wide(array).requires_grad_() for array in arrays]
    results = function(*arrays, *map(wide, args), **{k: wide(v) for k, v in kwargs.items()})
    results = results if isinstance(results, tuple) else (results,)
    weights = [1.0] if upstream is None else map(wide, upstream)
    total = sum((result * weight).sum() for result, weight in zip(results, weights, strict=False))
    gradients = torch.autograd.grad(total, arrays)
    return [r.detach().numpy() for r in results], [g.numpy() for g in gradients]


def transformed(logits, logit_scale=1.0, softcap=None, temperature=1.0):
    masked = logits == -math.inf
    z = logits.masked_fill(masked, 0.0) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    temperature = temperature[..., None] if torch.is_tensor(temperature) else temperature
    return (z / temperature).masked_fill(masked, -math.inf)


def softmax(logits, **transform):
    return transformed(logits, **transform).softmax(-1)


def log_softmax(logits, base=math.e, **transform):
    return transformed(logits, **transform).log_softmax(-1) / math.log(base)


def logsumexp(logits, base=math.e, **transform):
    return transformed(logits, **transform).logsumexp(-1) / math.log(base)


def _finite(log_p):
    return log_p.masked_fill(log_p == -math.inf, 0.0)


def softmax_entropy(logits, base=math.e, **transform):
    return -(softmax(logits, **transform) * _finite(log_softmax(logits, base, **transform))).sum(-1)


def softmax_kl_divergence(p_logits, q_logits, base=math.e, temperature=1.0, **options):
    p, q = ({k[2:]: v for k, v in options.items() if k[0] == side} for side in "pq")
    log_p = log_softmax(p_logits, temperature=temperature, **p)
    log_q = log_softmax(q_logits, temperature=temperature, **q)
    return (log_p.exp() * (_finite(log_p) - _finite(log_q))).sum(-1) / math.log(base)


def softmax_js_divergence(p_logits, q_logits, beta=0.5, base=math.e, temperature=1.0, **options):
    p, q = ({k[2:]: v for k, v in options.items() if k[0] == side} for side in "pq")
    log_p = log_softmax(p_logits, temperature=temperature, **p)
    log_q = log_softmax(q_logits, temperature=temperature, **q)
    mixed = beta * log_p.exp() + (1 - beta) * log_q.exp()
    log_m = mixed.masked_fill(mixed == 0, 1.0).log()
    parts = [(side.exp() * (_finite(side) - log_m)).sum(-1) for side in (log_p, log_q)]
    return (beta * parts[0] + (1 - beta) * parts[1]) / math.log(base)


def log_probs_at(logits, ids, base=math.e, **transform):
    counted = (ids >= 0).any(-1)
    log_p = log_softmax(logits.where(counted[..., None], 0.0), **transform)
    chosen = (ids[..., None] == torch.arange(logits.shape[-1])).any(-2)
    rest = log_p.masked_fill(chosen, -math.inf).logsumexp(-1).where(counted, 0.0)
    picked = log_p.gather(-1, ids.long().clamp(min=0)).where(ids >= 0, -math.inf)
    return picked / math.log(base), rest / math.log(base)


def _shifted(values, fill):
    return torch.cat([values[:, 1:], torch.full_like(values[:, :1], fill)], 1)


def token_stats(logits, targets, ignore_index=-100, shift=False, base=math.e, **transform):
    targets = _shifted(targets, ignore_index) if shift else targets
    counted = targets != ignore_index
    logits = logits.where(counted[..., None], 0.0)
    log_p = log_softmax(logits, base, **transform).gather(-1, (targets * counted)[..., None])[
        ..., 0
    ]
    entropy = softmax_entropy(logits, base, **transform)
    stats = log_p, entropy, logsumexp(logits, base, **transform), logits.argmax(-1)
    return tuple(values.where(counted, 0) for values in stats)


def softmax_cross_entropy(
    logits,
    targets,
    weights=None,
    class_weights=None,
    ignore_index=-100,
    label_smoothing=0.0,
    z_loss=0.0,
    focal_gamma=0.0,
    reduction="mean",
    normalizer=None,
    shift=False,
    base=math.e,
    **transform,
):
    weights = torch.ones(logits.shape[:-1]).double() if weights is None else weights.double()
    if shift:
        targets, weights = _shifted(targets, 0), _shifted(weights, 0)
    if targets.shape != logits.shape:
        weights = weights * (targets != ignore_index)
        targets = torch.nn.functional.one_hot(targets.long() * (weights != 0), logits.shape[-1])
    logits = logits.where((weights != 0)[..., None], 0.0)
    unmasked = (logits > -math.inf).double()
    smoothed = (1 - label_smoothing) * targets.double()
    smoothed = smoothed + label_smoothing * unmasked / unmasked.sum(-1, keepdim=True)
    costs = -_finite(log_softmax(logits, **transform))
    rows = (smoothed * costs * (1.0 if class_weights is None else class_weights)).sum(-1)
    if focal_gamma:
        rows = rows * (softmax(logits, **transform) * (1 - targets)).sum(-1) ** focal_gamma
    rows = weights * (rows + z_loss * logsumexp(logits, **transform) ** 2) / math.log(base)
    if reduction != "mean":
        return rows if reduction == "none" else rows.sum()
    if normalizer is None:
        normalizer = (
            weights if class_weights is None else weights * (targets * class_weights).sum(-1)
        )
        normalizer = normalizer.sum()
    return rows.sum() / normalizer


def sigmoid_cross_entropy(
    logits,
    targets,
    weights=1.0,
    positive_weight=1.0,
    ignore_index=-100,
    label_smoothing=0.0,
    focal_gamma=0.0,
    focal_alpha=None,
    reduction="mean",
    normalizer=None,
    base=math.e,
):
    counts = targets.double() != ignore_index
    t = targets.double().where(counts, 0.0) * (1 - label_smoothing) + label_smoothing / 2
    log_sigmoid, weights = torch.nn.functional.logsigmoid, weights * counts.double()
    losses = -positive_weight * t * log_sigmoid(logits) - (1 - t) * log_sigmoid(-logits)
    losses = losses * (t * (-logits).sigmoid() + (1 - t) * logits.sigmoid()) ** focal_gamma
    if focal_alpha is not None:
        losses = losses * (focal_alpha * t + (1 - focal_alpha) * (1 - t))
    losses = weights * losses / math.log(base)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / (weights.sum() if normalizer is None else normalizer)


def of_linear(function):
    def composed(hidden, weight, bias, *args, **kwargs):
        return function(hidden @ weight.T + bias, *args, **kwargs)

    return composed
