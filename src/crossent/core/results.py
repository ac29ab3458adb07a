"""Results as users get them."""

from typing import NamedTuple, Self

from crossent.core.framework import Framework
from crossent.core.tile import Array, Named

TOKEN_MEASURES = ("surprisal", "entropy", "logsumexp", "argmax")


def in_unit(framework: Framework, nats: Array, unit: float) -> Array:
    return framework.cast(nats if unit == 1.0 else nats * unit, nats.dtype)


class TokenStats(NamedTuple):
    """One value a row."""

    log_prob: Array
    """The log-probability of the label."""
    entropy: Array
    logsumexp: Array
    argmax: Array
    """The first class with the largest logit."""

    @classmethod
    def of(cls, framework: Framework, measures: Named, unit: float) -> Self:
        surprisal, entropy, logsumexp, argmax = (measures[name] for name in TOKEN_MEASURES)
        amounts = [in_unit(framework, nats, unit) for nats in (0.0 - surprisal, entropy, logsumexp)]
        return cls(amounts[0], amounts[1], amounts[2], in_unit(framework, argmax, 1.0))


class LinearGradients(NamedTuple):
    """Each has the shape and type of its input. None where there is none, or it was not wanted."""

    hidden: Array
    weight: Array
    bias: Array
