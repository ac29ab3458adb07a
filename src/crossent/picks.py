"""Log-probabilities of a few chosen classes in each row, as top-k distillation needs them."""

from __future__ import annotations

import math
from typing import Any

from crossent.arguments import picks as read
from crossent.arguments.axes import Axis
from crossent.arguments.options import Transform, split_option
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.dispatch import evaluate, without_autograph
from crossent.frameworks.shards import local_parts
from crossent.results import LogProbs, TopK


@without_autograph
def log_probs_at(
    logits: ArrayLike[ArrayT],
    ids: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
) -> LogProbs[ArrayT]:
    """Each row's log-probabilities at some classes, and the log-probability of all the others.

    The first is `log_softmax(logits)` taken at `ids`. The second is computed from the other classes
    themselves, so it stays exact where `1 - sum(p)` would round to 0.

    Args:
        logits, axis, logit_scale, softcap, temperature: As in `softmax`.
        ids: Integer class indices, `[..., K]`: the shape of `logits` without `axis`, and then K for
            each row. An id of -1 is padding, and not the last class: it gives -inf and no gradient.
            An id that is repeated is taken out of the remainder once.
        base: The base of the logarithm. The softmax itself always uses e.

    Returns:
        A `LogProbs`, with `log_prob` shaped like `ids` and one `log_rest` for each row.

    Raises:
        ValueError: A shape or option is wrong, or an id is out of range. On a GPU or in traced
            code, such an id gives NaN for its row instead.

    Example:
        >>> log_prob, log_rest = log_probs_at([0.0, 0.0, 0.0, 0.0], [2, -1, 0], base=2)
        >>> print(log_prob, log_rest)
        [ -2. -inf  -2.] -1.0
    """
    temperatures, number = split_option(temperature)
    options = number, Transform(logit_scale, softcap)
    # The chosen logits are taken out, the other classes are summed, and then the two are joined.
    picked, masked, once, padding, label = evaluate(read.split, (logits, ids), (axis,))
    others = evaluate(read.others, (masked, ids, label, temperatures), options)
    values = picked, once, padding, label, temperatures, *others
    return evaluate(read.log_probs, values, (*options, base))


@without_autograph
def linear_log_probs_at(
    hidden: ArrayLike[ArrayT],
    weight: ArrayLike[ArrayT],
    ids: ArrayLike[ArrayT],
    *,
    bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> LogProbs[ArrayT]:
    """`log_probs_at(hidden @ weight.T + bias, ids)`, without storing the logits.

    Args:
        hidden, weight, bias, workspace, group: As in `linear_cross_entropy`.
        ids, base: As in `log_probs_at`. A row whose ids are all padding is left out of the matrix
            products, as an ignored row is.
        logit_scale, softcap, temperature: As in `softmax`.

    Returns:
        A `LogProbs`, with `log_prob` shaped like `ids` and one `log_rest` for each row.

    Raises:
        ValueError: As in `log_probs_at`, or the layer's shapes do not fit.
        NotImplementedError: As in `linear_cross_entropy`.

    Example:
        >>> linear_log_probs_at([[1.0]], [[0.0]] * 4, [[3]], base=2).log_prob
        array([[-2.]])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (ids, temperature))
    temperatures, number = split_option(temperature)
    options = number, Transform(logit_scale, softcap)
    # These are the steps of `log_probs_at`, but the layer picks the logits as it makes each tile.
    classes, once, padding, label = evaluate(read.layer_ids, (*layer[:2], ids), (shard,))
    given = *layer, classes, ids, label, temperatures
    picked, *others = evaluate(read.layer_others, given, (*options, workspace, shard))
    values = picked, once, padding, label, temperatures, *others
    return evaluate(read.log_probs, values, (*options, base))


@without_autograph
def linear_top_k(
    hidden: ArrayLike[ArrayT],
    weight: ArrayLike[ArrayT],
    k: int,
    *,
    bias: ArrayLike[ArrayT] | None = None,
    base: float = math.e,
    logit_scale: float | None = None,
    softcap: float | None = None,
    temperature: ArrayLike[ArrayT] | None = None,
    workspace: int | None = None,
    group: Any = None,
) -> TopK[ArrayT]:
    """The k most probable classes of `softmax(hidden @ weight.T + bias)`, with no logits stored.

    It records no gradient. For one, pass the ids that it finds to `linear_log_probs_at`.

    Args:
        hidden, weight, bias, workspace, group: As in `linear_cross_entropy`.
        k: How many classes to give for each row.
        base: The base of the logarithm. The softmax itself always uses e.
        logit_scale, softcap, temperature: As in `softmax`.

    Returns:
        A `TopK`, whose `ids` and `log_prob` are `[..., k]`. The most probable class comes first,
        and ties come in any order.

    Raises:
        ValueError: `k` is not from 1 to the number of classes, or a shape or option is wrong.
        NotImplementedError: The arrays are TensorFlow's.

    Example:
        >>> linear_top_k([[1.0]], [[0.0], [3.0], [1.0]], 2).ids
        array([[1, 2]])
    """
    layer, shard = local_parts((hidden, weight, bias), group, (temperature,))
    temperatures, number = split_option(temperature)
    options = number, Transform(logit_scale, softcap)
    ids, *parts = evaluate(read.top_k, (*layer, temperatures), (*options, k, workspace, shard))
    return TopK(ids, evaluate(read.top_log_probs, (*parts, temperatures), (*options, base)))
