"""The portable back end: the formulas run directly on whole arrays, through the array API.

Everything here is smooth where the mathematics is, so frameworks may differentiate it again.
"""

import math
from collections.abc import Callable
from typing import Any

from crossent.core.framework import Framework
from crossent.core.program import evaluate
from crossent.core.statistics import spoil
from crossent.core.tile import FILL_TYPES, FULL_INPUTS, LEADING_INPUTS, Array, Named, Point, Task
from crossent.core.transform import Centre


def run(framework: Framework, inputs: Named, task: Task) -> Named:
    """The task's measures by name, and its full-size result as `out`."""
    xp = framework.xp
    tile = (_LabelApart if _is_plain_loss(inputs, task) else _WholeArray)(framework, inputs)
    measures, formula = evaluate(tile, task)
    results = {name: value[..., 0] for name, value in measures.items()}
    if formula is not None and task.fill is not None:
        results["out"] = xp.astype(tile.fill(formula), inputs[FILL_TYPES[task.fill]].dtype)
    return results


def _is_plain_loss(inputs: Named, task: Task) -> bool:
    """Whether all that is wanted is the surprisal of whole rows, a z-loss, and their gradient."""
    measures = {*task.measures, *[name[2:] for name in inputs if name[:2] == "d_"]}
    whole = not task.part and "peak" not in inputs
    return whole and "surprisal" in measures and measures <= {"surprisal", "logsumexp_squared"}


class _WholeArray:
    """A tile that is its own single block. Values with one entry a row keep the class axis."""

    def __init__(self, framework: Framework, inputs: Named) -> None:
        xp = self.xp = framework.xp
        self.stop_gradient = framework.stop_gradient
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
        for name in self.given:
            if name[:2] == "d_" and not isinstance(self.given[name], float):
                self.given[name] = self.if_counted(self.given[name])
        self.prepare()

    def prepare(self) -> None:
        for name in FULL_INPUTS:
            if name in self.point:
                self.point[name] = self.if_counted(self.point[name])

    def if_counted(self, values: Array) -> Array:
        """Differentiation would carry NaN back out of a row whose result is only overwritten."""
        counted = self.given.get("counted")
        return values if counted is None else self.xp.where(counted, values, 0.0)

    def fill(self, formula: Callable[[Point], Array]) -> Array:
        return formula(self.point)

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
        gap = values - top
        # Knuth's exact error of a sum. It is tiny, so exp(error) is 1 + error.
        kept = gap + top
        error = (values - kept) - (top + (gap - kept))
        finite = xp.abs(gap) < math.inf
        error = self.stop_gradient(xp.where(finite, error, 0.0))
        if scale is not None:
            # TensorFlow's forward mode gives -inf * scale a NaN tangent.
            gap, error = xp.where(finite, gap * scale, gap), error * scale
        return xp.exp(gap) * (1.0 + error)

    def tally(self, chosen: Array, ones: Array) -> Array:
        return self.xp.where(chosen, ones, 0.0)


class _LabelApart(_WholeArray):
    """Rows as two points: the label's class, and all the others.

    A loss is tiny only where the label leads, so its term can stand in for the peak's as the one
    kept out of the sum. No ties need counting then, and the sum and the gradient share one array
    of exponentials, which a compiler turns into the gradient in place.
    """

    def prepare(self) -> None:
        xp, labels = self.xp, self.given["labels"]
        target = self.if_counted(self.pick("logits", labels))
        peak = self.if_counted(self.stop_gradient(self.max("logits")))
        # Results do not depend on the peak's slope, except where the label is known to hold it.
        peak = xp.where(target == peak, target, peak)

        self.is_label = absent = self.point["index"] == labels
        if "counted" in self.given:
            absent = absent | ~self.given["counted"]
        # To the formulas the label is class 0 and any other is class 1, which a compiler can fold.
        self.given["labels"] = first = xp.zeros_like(labels)
        self.label = {"logits": target, "index": first}
        self.point = {
            "logits": xp.where(absent, -math.inf, self.point["logits"]),
            "index": first + 1,
        }

        centre = Centre(self, "", peak)
        others = xp.sum(centre.exp(self.point["logits"]), axis=-1, keepdims=True)
        statistics = {"peak": peak, "rest": others + (centre.exp(target) - 1.0), "target": target}
        self.given |= spoil(xp, statistics, labels < 0)
        self.names += statistics

    def fill(self, formula: Callable[[Point], Array]) -> Array:
        return self.xp.where(self.is_label, formula(self.label), formula(self.point))
