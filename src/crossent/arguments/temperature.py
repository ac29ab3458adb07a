"""The temperature: a number, or an array that may be learned. It joins each side's scale."""

import math
from importlib import import_module
from typing import Any

from crossent.arguments.argument import Argument
from crossent.arguments.options import FACTOR_LIMIT, read_factor
from crossent.arguments.recipe import Inputs, Recipe
from crossent.arguments.variables import fixed
from crossent.formulas.layers import as_logits
from crossent.formulas.operands import Array
from crossent.formulas.sides import P, Q


def with_temperature(*arguments: Any) -> Recipe:
    """Another reader's arguments, with the temperature's array after its `count` arrays."""
    *given, (count, number, module, name) = arguments
    array = given.pop(count)
    recipe: Recipe = getattr(import_module(module), name)(*given)
    return recipe._replace(inputs=tempered(recipe.inputs, array, number))


def tempered(inputs: Inputs, array: Argument | None, number: float | None) -> Inputs:
    """At most one of `array` and `number` is given."""
    found = dict(inputs)
    for side in (side for side in (P, Q) if side.logits in as_logits(inputs)):
        scale: Any = found.pop(side.scale, 1.0)
        if array is not None:
            found[side.row_scale] = _row_scale(inputs, array, fixed(scale))
            continue
        scale = scale * (1.0 / read_factor("temperature", number))
        if side.squeeze in inputs or not isinstance(scale, float) or scale != 1.0:
            found[side.scale] = scale
    return found


def _row_scale(inputs: Inputs, temperature: Argument, scale: float) -> Argument:
    lead: Any = next(value for operand, value in inputs.items() if operand.leads)
    arrays, temperature, rows = lead.arrays, temperature.real("temperature"), len(lead.shape) - 1
    xp = arrays.xp
    if all(size == 1 for size in temperature.shape):
        temperature = temperature.then(lambda one: xp.reshape(one, ()))
    else:
        temperature = temperature.sized("temperature", lead, "an input", range(rows))

    def invert(values: Array, like: Array) -> Array:
        """NaN where it is no temperature."""
        values = xp.astype(values, arrays.working_type(like))
        is_valid = (values >= 1 / FACTOR_LIMIT) & (values <= FACTOR_LIMIT)
        found = xp.where(is_valid, scale / xp.where(is_valid, values, 1.0), math.nan)
        return xp.broadcast_to(found, arrays.shape(like)[:-1])

    return temperature.then(invert, lead, shape=lead.shape[:-1])
