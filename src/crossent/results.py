"""Results that have several parts. Each is a named tuple, so it can also be unpacked."""

from typing import Generic, NamedTuple

from crossent.array_types import ArrayT_co


class TokenStats(NamedTuple, Generic[ArrayT_co]):
    """What `token_stats` gives. Each part has one value for each row, and 0 in an ignored row.

    Attributes:
        log_prob: The log-probability of the row's label.
        entropy: The entropy of the row's softmax.
        logsumexp: The logarithm of the sum of the exponentials of the row's logits.
        argmax: The class with the largest logit, or the first of them if there is a tie.

    Example:
        >>> token_stats([[0.0, 0.0], [0.0, 9.0]], [1, 1]).argmax
        array([0, 1])
    """

    log_prob: ArrayT_co
    entropy: ArrayT_co
    logsumexp: ArrayT_co
    argmax: ArrayT_co


class LinearGradients(NamedTuple, Generic[ArrayT_co]):
    """The gradients from `linear_cross_entropy_and_grad`, each shaped and typed like its input.

    Attributes:
        hidden: The gradient by the hidden states, or None if `wrt` leaves it out.
        weight: The gradient by the layer's weight, or None if `wrt` leaves it out.
        bias: The gradient by the bias, or None if `wrt` leaves it out or there is no bias.

    Example:
        >>> loss, grads = linear_cross_entropy_and_grad([[2.0]], [[0.0], [0.0]], [0])
        >>> print(grads.weight.tolist(), grads.bias)
        [[-1.0], [1.0]] None
    """

    hidden: ArrayT_co
    weight: ArrayT_co
    bias: ArrayT_co


class LogProbs(NamedTuple, Generic[ArrayT_co]):
    """What `log_probs_at` gives.

    Attributes:
        log_prob: The log-probability at each id, `[..., K]`.
        log_rest: The logarithm of the total probability of all the other classes, `[...]`.

    Example:
        >>> found = log_probs_at([0.0, 0.0, 0.0, 0.0], [3, 0], base=2)
        >>> print(found.log_prob, found.log_rest)
        [-2. -2.] -1.0
    """

    log_prob: ArrayT_co
    log_rest: ArrayT_co


class TopK(NamedTuple, Generic[ArrayT_co]):
    """What `linear_top_k` gives. Both parts are `[..., k]`, with the most probable class first.

    Attributes:
        ids: The classes.
        log_prob: Their log-probabilities, in the softmax over all classes.

    Example:
        >>> ids, log_prob = linear_top_k([1.0], [[0.0], [3.0], [1.0]], 2)
        >>> print(ids, log_prob.round(4))
        [1 2] [-0.1698 -2.1698]
    """

    ids: ArrayT_co
    log_prob: ArrayT_co
