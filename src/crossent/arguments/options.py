"""Checks of the options that are plain numbers, and what they become in a kernel."""

import math
from abc import ABC
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias

from crossent.formulas.operands import UNIT, Operand
from crossent.formulas.sides import Side

Reduction: TypeAlias = Literal["mean", "sum", "none"]

FACTOR_LIMIT = 1e18  # Two such factors still multiply within float32's range.


class Transform(NamedTuple):
    """The options that turn each logit x into `softcap * tanh(logit_scale * x / softcap)`."""

    logit_scale: float | None = None
    softcap: float | None = None


class Symbolic(ABC):  # noqa: B024
    """A stand-in for a number that may differ between calls."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Check that an option is a finite number between two bounds, and return it as a float.

    Arrays are refused, as no gradient would reach them.
    """
    if not isinstance(value, float | int) and not isinstance(value, Real | Symbolic):
        raise ValueError(f"{name} must be a Python number; got {type(value).__name__}")
    found: float = value if isinstance(value, Symbolic) else float(value)  # type: ignore[assignment]
    if not (low <= found <= high and -math.inf < found < math.inf):
        raise ValueError(f"{name} must be a finite number from {low:g} to {high:g}; got {value}")
    return found


def unit_of(base: float) -> float:
    """What one nat is in units of `base`."""
    if number("base", base) <= 0 or base == 1:
        raise ValueError(f"base must be positive and not 1, such as 2 for bits; got {base}")
    return 1.0 / math.log(float(base))


def read_base(base: float) -> dict[Operand, float]:
    """The operand of the results' unit; nothing for nats."""
    return {} if (unit := unit_of(base)) == 1.0 else {UNIT: unit}


def read_transform(side: Side, transform: Transform, prefix: str = "") -> dict[Operand, float]:
    """The operands of a side's transform. `prefix` starts the options' names, as in "p_softcap"."""
    scale = read_factor(prefix + "logit_scale", transform.logit_scale)
    if transform.softcap is None:
        return {} if isinstance(scale, float) and scale == 1.0 else {side.scale: scale}
    cap = read_factor(prefix + "softcap", transform.softcap)
    return {side.scale: cap, side.inverse_cap: scale / cap}


def read_factor(name: str, value: float | None) -> float:
    """Check a positive factor, such as a temperature. None stands for 1."""
    return 1.0 if value is None else number(name, value, 1 / FACTOR_LIMIT, FACTOR_LIMIT)


def split_option(value: Any) -> tuple[Any, Any]:
    """Return `(value, None)` for an array, and `(None, value)` for a number or None."""
    is_number = value is None or isinstance(value, int | float | str | Real)
    return (None, value) if is_number else (value, None)
