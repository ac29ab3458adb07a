"""The temperature: a number, or an array that may be learned. It becomes part of the scale."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from crossent.arguments.argument import Argument
from crossent.arguments.faults import refuse_temperature
from crossent.arguments.options import FACTOR_LIMIT, read_factor
from crossent.arguments.recipe import Check, Inputs, Recipe, reader_named
from crossent.arguments.variables import fixed
from crossent.arrays import Host
from crossent.formulas.faults import fault, or_bad_temperature
from crossent.formulas.layers import as_logits
from crossent.formulas.operands import Array
from crossent.formulas.sides import P, Q


class TemperedCall(NamedTuple):
    """The last option of `with_temperature`: the call that it wraps, and the temperature."""

    reader_module: str
    reader_name: str
    """The reader goes by name, as `torch.compile` cannot put a function into its graph."""
    array_count: int
    """How many arrays that reader takes. The temperature follows them if it is an array."""
    number: float | None
    """The temperature, if it is a number."""


def with_temperature(*arguments: Any) -> Recipe:
    """A reader that adds a temperature to the recipe of any other reader."""
    *given, call = arguments
    array = given.pop(call.array_count)
    recipe = reader_named(call.reader_module, call.reader_name)(*given)
    inputs = apply_temperature(recipe.inputs, array, call.number)
    return with_temperature_check(recipe._replace(inputs=inputs), array)


def with_temperature_check(recipe: Recipe, temperatures: Argument | None) -> Recipe:
    """Add the check that each counted row's temperature is in range, beside the recipe's own."""
    if temperatures is None or P.row_scale not in recipe.inputs:
        return recipe
    earlier, arrays = recipe.check, temperatures.arrays

    def raise_error(values: Sequence[Array], bad: Host) -> None:
        given = temperatures.get(values)
        found = arrays.host(arrays.xp.astype(given, arrays.working_type(given)))
        found = np.broadcast_to(found if found.size > 1 else found.reshape(()), bad.shape)
        refuse_temperature(found, bad & ~_is_valid(found))
        if earlier is not None:
            earlier.raise_error(values, bad)

    rows, weight = (earlier.fault.rows, earlier.fault.weight) if earlier else (None, None)
    return recipe._replace(check=Check(fault(or_bad_temperature(rows), weight), raise_error))


def _is_valid(temperatures: Array) -> Array:
    return (temperatures >= 1 / FACTOR_LIMIT) & (temperatures <= FACTOR_LIMIT)


def apply_temperature(inputs: Inputs, array: Argument | None, number: float | None) -> Inputs:
    """Divide each side's scale by the temperature, which is `array`, `number` or neither."""
    found = dict(inputs)
    sides = [side for side in (P, Q) if side.logits in as_logits(inputs)]
    for side in sides:
        scale: Any = found.pop(side.scale, 1.0)
        if array is not None:
            found[side.row_scale] = _row_scale(inputs, array, fixed(scale))
            continue
        scale = scale * (1.0 / read_factor("temperature", number))
        if side.inverse_cap in inputs or not isinstance(scale, float) or scale != 1.0:
            found[side.scale] = scale
    return found


def _row_scale(inputs: Inputs, temperature: Argument, scale: float) -> Argument:
    """`scale / temperature` for each row."""
    primary: Any = next(value for operand, value in inputs.items() if operand.is_primary)
    arrays = primary.arrays
    temperature = temperature.as_float("temperature")
    rows = len(primary.shape) - 1
    xp = arrays.xp
    if all(size == 1 for size in temperature.shape):
        temperature = temperature.map(lambda one: xp.reshape(one, ()))
    else:
        temperature = temperature.with_sizes_of("temperature", primary, "an input", range(rows))

    def invert(values: Array, like: Array) -> Array:
        """A temperature out of range gives NaN, which the kernel's check looks for."""
        values = xp.astype(values, arrays.working_type(like))
        is_valid = _is_valid(values)
        found = xp.where(is_valid, scale / xp.where(is_valid, values, 1.0), math.nan)
        return xp.broadcast_to(found, arrays.shape(like)[:-1])

    return temperature.map(invert, primary, shape=primary.shape[:-1])
