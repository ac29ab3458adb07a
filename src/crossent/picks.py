"""Log-probabilities at a few classes a row, with the exact remainder: for top-k distillation.

The `linear_*` functions here never hold all the logits; see `crossent.linear`.
"""

import math
from typing import Any

from crossent.arguments import picks as read
from crossent.arguments.axes import Axis
from crossent.arguments.options import Transform, split_option
from crossent.frameworks.dispatch import evaluate, without_autograph
from crossent.frameworks.shards import local_parts
from crossent.results import LogProbs, TopK


@without_autograph
def log_probs_at(
    logits: Any,
    ids: Any,
    *,
    axis: Axis = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
) -> LogProbs:
    """Each row's log-probabilities at its `ids`, `[..., K]`, and that of all its other classes.

    An id of -1 is padding, and gives -inf like a masked class. One that is repeated counts once
    in the remainder.

    >>> log_prob, log_rest = log_probs_at([0.0, 0.0, 0.0, 0.0], [2, -1, 0], base=2)
    >>> print(log_prob, log_rest)
    [ -2. -inf  -2.] -1.0
    """
    array, number = split_option(temperature)
    options = number, Transform(logit_scale, softcap)
    picked, masked, once, padding, label = evaluate(read.split, (logits, ids), (axis,))
    others = evaluate(read.others, (masked, ids, label, array), options)
    values = picked, once, padding, label, array, *others
    found: LogProbs = evaluate(read.log_probs, values, (*options, base))
    return found


@without_autograph
def linear_log_probs_at(
    hidden: Any,
    weight: Any,
    ids: Any,
    *,
    bias: Any = None,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> LogProbs:
    """`log_probs_at(hidden @ weight.T + bias, ids)`. A row of padding alone costs no product.

    >>> linear_log_probs_at([[1.0]], [[0.0]] * 4, [[3]], base=2).log_prob
    array([[-2.]])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (ids, temperature))
    array, number = split_option(temperature)
    options = number, Transform(logit_scale, softcap)
    classes, once, padding, label = evaluate(read.layer_ids, (*layer[:2], ids), (shard,))
    given = *layer, classes, ids, label, array
    picked, *others = evaluate(read.layer_others, given, (*options, workspace, shard))
    values = picked, once, padding, label, array, *others
    found: LogProbs = evaluate(read.log_probs, values, (*options, base))
    return found


@without_autograph
def linear_top_k(
    hidden: Any,
    weight: Any,
    k: int,
    *,
    bias: Any = None,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: Any = None,
    workspace: int | None = None,
    group: Any = None,
) -> TopK:
    """Each row's k most probable classes, most probable first. It records no gradient.

    >>> linear_top_k([[1.0]], [[0.0], [3.0], [1.0]], 2).ids
    array([[1, 2]])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (temperature,))
    array, number = split_option(temperature)
    options = number, Transform(logit_scale, softcap)
    ids, *parts = evaluate(read.top_k, (*layer, array), (*options, k, workspace, shard))
    return TopK(ids, evaluate(read.top_log_probs, (*parts, array), (*options, base)))
