"""Replacements for the two functions through which TRL uses a language model's head.

TRL calls them by position, so their parameters have its names and its order.
"""

import math
from typing import Any

import torch
from torch import Tensor

from crossent.arguments.options import Transform
from crossent.arguments.token_measures import token_measures
from crossent.divergences import linear_js_divergence, linear_kl_divergence
from crossent.frameworks.dispatch import evaluate
from crossent.logits import log_softmax, logsumexp
from crossent.picks import linear_log_probs_at

# TRL's optional outputs, in the order in which it returns them, and the measure behind each.
OUTPUTS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_collision",
    "mean_logits": "mean_logit",
    "is_top1": "argmax",
}


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = tuple(OUTPUTS),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Replaces `ChunkedLogProbFunction`.

    Args:
        hidden, weight, bias, targets: The head's inputs, and each token's label.
        temperature, final_logit_softcapping, logit_scale: The transform of the logits.
        chunk_size: Has no effect, as crossent chooses its own tiles.
        outputs: Which of `OUTPUTS` to compute.
        support_ids: The classes that a sampler could draw for each token, padded with -1. If they
            are given, log-probabilities are normalised over these classes alone.
        score_ids: Further classes whose log-probabilities are wanted, padded with -1.
        vocab_size: How many of the head's classes are real tokens. The others are left out.

    Returns:
        The targets' log-probabilities, then each of `OUTPUTS`, then the log-probabilities at
        `score_ids`. Those that were not asked for are None.
    """
    weight, bias = _first_classes(weight, bias, vocab_size)
    asked = {name: measure for name, measure in OUTPUTS.items() if name in outputs}
    ids = [part for part in (support_ids, score_ids) if part is not None]
    if not ids:
        asked["log_probs"] = "log_prob"
    found: dict[str, Tensor] = {}
    if asked:
        transform = Transform(logit_scale, final_logit_softcapping)
        values = evaluate(
            token_measures,
            (hidden, weight, bias, targets),
            (transform, tuple(asked.values())),
            temperature,
        )
        found = dict(zip(asked, values, strict=True))
    if ids:
        at_ids = linear_log_probs_at(
            hidden,
            weight,
            torch.cat([targets[:, None], *ids], dim=-1),
            bias=bias,
            logit_scale=logit_scale,
            softcap=final_logit_softcapping,
            temperature=temperature,
        )
        found |= _from_ids(at_ids.log_prob, targets, support_ids, score_ids)
    # TRL gives these two no gradient.
    for name in found.keys() & {"log_sum_sq_probs", "mean_logits"}:
        found[name] = found[name].detach()
    if "is_top1" in found:
        found["is_top1"] = found["is_top1"] == targets
    return tuple(found.get(name) for name in ("log_probs", *OUTPUTS, "score_log_probs"))


def _from_ids(
    at_ids: Tensor, targets: Tensor, support_ids: Tensor | None, score_ids: Tensor | None
) -> dict[str, Tensor]:
    """Split `at_ids` into its target, support and scored ids, and normalise over any support."""
    width = 0 if support_ids is None else support_ids.shape[-1]
    target, support, scores = at_ids[:, :1], at_ids[:, 1 : 1 + width], at_ids[:, 1 + width :]
    if support_ids is not None:
        # Padding and repeated ids must not count. Sorting puts each repeat after its first copy.
        ids, order = support_ids.sort(dim=-1)
        is_new = ids != torch.nn.functional.pad(ids, (1, 0), value=-1)[:, :-1]
        support = support.gather(-1, order).masked_fill(~is_new | (ids < 0), -math.inf)
        # The target always counts, once, whether or not the support lists it.
        others = support.masked_fill(ids == targets[:, None], -math.inf)
        target = log_softmax(torch.cat([target, others], dim=-1))
        if score_ids is not None:
            scores = scores - logsumexp(support)[:, None]
    found = {"log_probs": target[:, 0]}
    if score_ids is not None:  # TRL gives 0 for padding, where crossent gives -inf.
        found["score_log_probs"] = scores.masked_fill(score_ids < 0, 0.0)
    return found


def divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Replaces `ChunkedDivergenceFunction`.

    It gives each token's divergence, with a gradient for the student alone, and the student's
    entropy. A `beta` of 0 asks for KL(teacher, student), 1 for KL(student, teacher), and any other
    for the Jensen-Shannon divergence.
    """
    student_weight, student_bias = _first_classes(student_weight, student_bias, vocab_size)
    teacher_weight, teacher_bias = _first_classes(teacher_weight, teacher_bias, vocab_size)
    student = {
        "hidden": student_hidden,
        "weight": student_weight,
        "bias": student_bias,
        "logit_scale": student_logit_scale,
        "softcap": student_final_logit_softcapping,
    }
    teacher = {
        "hidden": teacher_hidden.detach(),
        "weight": teacher_weight.detach(),
        "bias": None if teacher_bias is None else teacher_bias.detach(),
        "logit_scale": teacher_logit_scale,
        "softcap": teacher_final_logit_softcapping,
    }
    p, q = (student, teacher) if beta == 1 else (teacher, student)
    arguments: dict[str, Any] = {f"p_{name}": value for name, value in p.items()}
    arguments |= {f"q_{name}": value for name, value in q.items()}
    if beta in (0, 1):
        value = linear_kl_divergence(**arguments, temperature=temperature)
    else:
        value = linear_js_divergence(**arguments, temperature=temperature, beta=beta)

    with torch.no_grad():
        # The call needs labels, but the entropy does not depend on them.
        labels = student_hidden.new_zeros(len(student_hidden), dtype=torch.long)
        arrays = student_hidden, student_weight, student_bias, labels
        transform = Transform(student_logit_scale, student_final_logit_softcapping)
        (entropy,) = evaluate(token_measures, arrays, (transform, ("entropy",)), temperature)
    return value, entropy


def _first_classes(
    weight: Tensor, bias: Tensor | None, count: int | None
) -> tuple[Tensor, Tensor | None]:
    if count is None or count == len(weight):  # A slice's backward pass would copy the gradient.
        return weight, bias
    return weight[:count], None if bias is None else bias[:count]
