"""Results that have several parts."""

from typing import NamedTuple

from crossent.formulas.operands import Array


class TokenStats(NamedTuple):
    """One value a row."""

    log_prob: Array
    """The log-probability of the label."""
    entropy: Array
    logsumexp: Array
    argmax: Array
    """The first class with the largest logit."""


class LinearGradients(NamedTuple):
    """Each has the shape and type of its input. None where there is none, or it was not wanted."""

    hidden: Array
    weight: Array
    bias: Array


class LogProbs(NamedTuple):
    log_prob: Array
    """At each id, `[..., K]`."""
    log_rest: Array
    """The log of the probability of all the other classes, `[...]`."""


class TopK(NamedTuple):
    """Both are `[..., k]`, most probable first."""

    ids: Array
    log_prob: Array
