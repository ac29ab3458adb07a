"""Lets float options that change at every call, such as a temperature, share one plan.

A reader is given a `Variable` in place of such a float. Arithmetic on it records a formula for a
kernel's input. Each comparison records the range of values for which it comes out the same. A later
call can use the plan if its floats lie within all those ranges.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from crossent.arguments.options import Symbolic

_SPECIAL = frozenset((0.0, 1.0, 2.0, math.e))
"""These switch an option off or choose a formula, so each has a plan of its own."""


def take_floats(options: tuple[Any, ...], floats: list[float]) -> tuple[Any, ...]:
    """Move the floats of nested options to `floats`, and leave the type `float` in their places.

    What is left is the options' *form*, which calls share if they differ only in their floats.
    """
    form = list(options)
    for place, option in enumerate(options):
        if isinstance(option, tuple):
            form[place] = take_floats(option, floats)
        elif isinstance(option, float) and option not in _SPECIAL:
            floats.append(float(option))
            form[place] = float
    return tuple.__new__(type(options), form)  # This keeps the type of a named tuple.


def with_variables(form: tuple[Any, ...], variables: Iterator["Variable"]) -> tuple[Any, ...]:
    """Undo `take_floats`, with a variable in the place of each float."""
    options = list(form)
    for place, option in enumerate(form):
        if isinstance(option, tuple):
            options[place] = with_variables(option, variables)
        elif option is float:
            options[place] = next(variables)
    return tuple.__new__(type(form), options)


def _arithmetic(combine: Callable[[float, float], float], *, swap: bool = False) -> Any:
    def method(self: "Variable", other: Any) -> Any:
        if not isinstance(other, Variable | float | int):
            return NotImplemented
        get_other = other.get if isinstance(other, Variable) else lambda floats: other
        left, right = (get_other, self.get) if swap else (self.get, get_other)
        return Variable(self.ranges, lambda floats: combine(left(floats), right(floats)))

    return method


def _comparison(compare: Callable[[float, float], bool]) -> Any:
    def method(self: "Variable", bound: float) -> bool:
        value = self.value
        low, high = self.ranges.of.get(self, (-math.inf, math.inf))
        if value == bound:
            float(self)  # This narrows the range to the one value.
        else:
            narrowed = (low, min(high, bound)) if value < bound else (max(low, bound), high)
            self.ranges.of[self] = narrowed
        return compare(value, bound)

    return method


class Ranges:
    """The open intervals in which some variables must stay, for a recipe to hold."""

    def __init__(self, floats: Sequence[float]) -> None:
        self.floats = floats
        """The floats of the call that is being read."""
        self.of: dict[Variable, tuple[float, float]] = {}

    def variables(self) -> Iterator["Variable"]:
        """One variable for each of those floats."""
        return (Variable(self, operator.itemgetter(place)) for place in range(len(self.floats)))

    def hold_for(self, floats: Sequence[float]) -> bool:
        """Whether the recipe is right for a call with these floats."""
        for variable, (low, high) in self.of.items():  # noqa: SIM110 (A generator is slower.)
            if not low < variable.get(floats) < high:
                return False
        return True


@Symbolic.register
class Variable:
    """A float that `get` computes from a call's floats. `value` is its value in the first call."""

    def __init__(self, ranges: Ranges, get: Callable[[Sequence[float]], float]) -> None:
        self.ranges = ranges
        self.get = get
        self.value = get(ranges.floats)

    def __float__(self) -> float:
        """Give the value itself. The recipe then holds for that value alone."""
        value = self.value
        self.ranges.of[self] = math.nextafter(value, -math.inf), math.nextafter(value, math.inf)
        return value

    def __bool__(self) -> bool:
        return bool(self != 0.0)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swap=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swap=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swap=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, swap=True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __hash__ = object.__hash__


def fixed(number: Any) -> Any:
    """A plain number, for a recipe that uses it outside its kernel."""
    return float(number) if isinstance(number, Variable) else number
