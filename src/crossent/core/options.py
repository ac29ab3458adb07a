"""Checks of the options that are plain numbers, and what they become in a kernel."""

import math
from numbers import Real
from typing import Any, Literal, TypeAlias

from crossent.core.tile import Named

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_FACTOR_LIMIT = 1e18  # Two such factors still multiply within float32's range.


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite option between two bounds. Arrays are refused: no gradient would reach them."""
    if not isinstance(value, float | int) and not isinstance(value, Real):
        raise ValueError(f"{name} must be a Python number; got {type(value).__name__}")
    if not (low <= float(value) <= high and abs(float(value)) < math.inf):
        raise ValueError(f"{name} must be a finite number from {low:g} to {high:g}; got {value}")
    return float(value)


def unit_of(base: float) -> float:
    """What one nat is in units of `base`."""
    if base is math.e:
        return 1.0
    if number("base", base) <= 0 or base == 1:
        raise ValueError(f"base must be positive and not 1, such as 2 for bits; got {base}")
    return 1.0 / math.log(base)


def transform_inputs(
    logit_scale: float | None, softcap: float | None, temperature: float | None, prefix: str = ""
) -> Named:
    """The kernel inputs of `core.transform`. `prefix` is "", "p_" or "q_"."""
    if logit_scale is None and softcap is None and temperature is None:
        return {}
    side = "q_" if prefix == "q_" else ""
    before = _factor(prefix + "logit_scale", logit_scale)
    after = 1.0 / _factor("temperature", temperature)
    if softcap is None:
        return {} if before * after == 1.0 else {side + "scale": before * after}
    cap = _factor(prefix + "softcap", softcap)
    return {side + "scale": cap * after, side + "squeeze": before / cap}


def _factor(name: str, value: float | None) -> float:
    return 1.0 if value is None else number(name, value, 1 / _FACTOR_LIMIT, _FACTOR_LIMIT)
