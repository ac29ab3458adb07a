"""The reader of any choice of measures for each token, from one pass over a linear layer."""

import math

from crossent.arguments import layers
from crossent.arguments.argument import Argument
from crossent.arguments.options import Transform
from crossent.arguments.recipe import Recipe
from crossent.formulas.diagnostics import LOG_COLLISION, MEAN_LOGIT
from crossent.formulas.measures import ARGMAX, ENTROPY, LOG_PROB

_MEASURES = {m.name: m for m in (LOG_PROB, ENTROPY, LOG_COLLISION, MEAN_LOGIT, ARGMAX)}


def token_measures(
    hidden: Argument,
    weight: Argument,
    bias: Argument | None,
    targets: Argument,
    transform: Transform,
    names: tuple[str, ...],
) -> Recipe:
    """Gives a tuple with the measure of each name, in nats. No target is ignored."""
    recipe = layers.token_stats(
        hidden, weight, bias, targets, None, None, transform, math.e, None, False
    )
    results = tuple(_MEASURES[name] for name in names)
    return recipe._replace(results=results, finish=lambda _, *found: found)
