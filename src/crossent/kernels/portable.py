"""The portable back end: the formulas run directly on whole arrays, through the array API.

Everything here is smooth where the mathematics is, so frameworks may differentiate it again.
"""

import math
from collections.abc import Callable
from typing import Any

from crossent.core.framework import Framework
from crossent.core.program import evaluate
from crossent.core.tile import FILL_TYPES, FULL_INPUTS, LEADING_INPUTS, Array, Named, Point, Task


def run(framework: Framework, inputs: Named, task: Task) -> Named:
    """The task's measures by name, and its full-size result as `out`."""
    xp, tile = framework.xp, _WholeArray(framework, inputs)
    measures, formula = evaluate(tile, task)
    results = {name: value[..., 0] for name, value in measures.items()}
    if formula is not None and task.fill is not None:
        results["out"] = xp.astype(formula(tile.point), inputs[FILL_TYPES[task.fill]].dtype)
    return results


class _WholeArray:
    """A tile that is its own single block. Values with one entry a row keep the class axis."""

    lift = 1.0

    def __init__(self, framework: Framework, inputs: Named) -> None:
        xp = self.xp = framework.xp
        leading = [inputs[name] for name in LEADING_INPUTS if name in inputs]
        self.dtype = framework.result_type(*leading)
        # Probabilities are computed in the wide type throughout; logits do not need it.
        self.wide = framework.widest_type(leading[0]) if "p" in inputs else self.dtype
        self.names = list(inputs)
        self.given: Named = {}
        self.point: Named = {"index": framework.class_indices(leading[0])}
        for name, value in inputs.items():
            if isinstance(value, float):
                self.given[name] = value
            elif name == "counted":
                self.given[name] = value[..., None]
            elif name == "labels":
                inside = (value >= 0) & (value <= self.point["index"][-1])
                self.given[name] = xp.where(inside, value, -1)[..., None]
            elif name in FULL_INPUTS or name == "class_weights":
                self.point[name] = xp.astype(value, self.dtype)
            else:
                self.given[name] = xp.astype(value, self.dtype)[..., None]
        # Differentiation would carry NaN back out of a row whose result is only overwritten.
        for name in FULL_INPUTS:
            if name in inputs and "counted" in inputs:
                self.point[name] = xp.where(self.given["counted"], self.point[name], 0.0)

    def fold(self, summarise: Callable[[Any], Named], merge: Callable[..., Named]) -> Named:
        return summarise(self)

    def max(self, name: str) -> Array:
        return self.xp.max(self.point[name], axis=-1, keepdims=True)

    def first(self, test: Callable[[Point], Array]) -> Array:
        xp = self.xp
        return xp.argmax(xp.astype(test(self.point), xp.uint8), axis=-1, keepdims=True)

    def sum(self, terms: Callable[[Point], Named]) -> Named:
        xp = self.xp
        return {
            name: xp.sum(xp.astype(term, self.wide), axis=-1, keepdims=True)
            for name, term in terms(self.point).items()
        }

    def pick(self, name: str, index: Array) -> Array:
        xp = self.xp
        picked = xp.take_along_axis(self.point[name], xp.where(index < 0, 0, index), axis=-1)
        return xp.where(index < 0, -math.inf, picked)

    def exp(self, values: Array, top: Array, scale: Array | None) -> Array:
        xp = self.xp
        absent = xp.abs(values - top) == math.inf
        values = xp.where(absent, top, values)
        gap = values - top
        # Knuth's exact error of a sum. It is tiny, so exp(error) is 1 + error.
        kept = gap + top
        error = (values - kept) - (top + (gap - kept))
        if scale is not None:
            gap, error = gap * scale, error * scale
        rounded = xp.exp(gap)
        return xp.where(absent, 0.0, rounded + rounded * error)

    def tally(self, chosen: Array, ones: Array) -> Array:
        return self.xp.where(chosen, ones, 0.0)
