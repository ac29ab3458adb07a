"""Turns a call into a plan, and runs it. A framework's engine chooses the back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossent.arguments.argument import Argument, arguments_of
from crossent.arguments.recipe import Reader, Recipe
from crossent.arguments.variables import Ranges, Variable, take_floats, with_variables
from crossent.arrays import Arrays, leaders
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import Array, Operand, Values
from crossent.kernels.stages import Kernel, Results, remember

_NO_PLAN: Any = None, None


class Engine(ABC):
    arrays: Arrays

    def __init__(self) -> None:
        self.plans: dict[Any, Any] = {}
        """A plan and its numbers, by a call's options; and a plan and its ranges, by their form."""

    def signature(self, values: Sequence[Any]) -> list[Any] | None:
        """All that a plan depends on, of some arrays. None if their plan is not to be kept.

        It may leave out the sizes of the rows, which are all the first array's axes but its last,
        for contiguous arrays that start with those sizes. It then has their `rows_pattern`.
        """
        return None

    def may_remember(self, values: Sequence[Array]) -> bool:
        """False if a passing state has had a say in the plan for these arrays."""
        return True

    @abstractmethod
    def may_raise(self, like: Array, *, wait: bool) -> bool:
        """Whether values can be read: not while tracing, nor on an accelerator unless `wait`."""

    @abstractmethod
    def kernel(
        self, recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, out: Array
    ) -> Kernel:
        """Gives what is wanted for any arrays with the signature of these, differentiably."""

    def evaluate(self, read: Reader, values: Sequence[Any], options: tuple[Any, ...]) -> Any:
        signature = self.signature(values)
        if signature is None:
            values = self.arrays.adopt(values)
            if (signature := self.signature(values)) is None:
                return self.evaluate_once(read, values, options)
        try:
            key = (read, options, *signature)
            known = self.plans.get(key) or self.plans.get((key, *values[0].shape))
        except TypeError:  # An option has no hash.
            return self.evaluate_once(read, values, options)
        if known is None:
            return self._evaluate_new(key, values)
        return known[0].run(values, known[1])

    def evaluate_once(self, read: Reader, values: Sequence[Array], options: tuple[Any, ...]) -> Any:
        plan = Plan(self, read(*arguments_of(self.arrays, values), *options))
        return plan.run(values, {})

    def _evaluate_new(self, key: tuple[Any, ...], values: Sequence[Array]) -> Any:
        """A call that differs from an earlier one only in its floats takes that one's plan."""
        read, options, floats, shape = key[0], key[1], list[float](), values[0].shape
        form = take_floats(options, floats)
        family: Any = (Variable, read, form, key[2:])
        plan, ranges = self.plans.get(family) or self.plans.get((family, *shape)) or _NO_PLAN
        if is_new := plan is None or not ranges.hold_for(floats):
            arguments, ranges = arguments_of(self.arrays, values), Ranges(floats)
            recipe = read(*arguments, *options)  # Any error names the option as it was given.
            if floats:
                recipe = read(*arguments, *with_variables(form, ranges.variables()))
            plan = Plan(self, recipe)
            plan.takes_any_rows = _takes_any_rows(recipe, values)
        numbers = {operand: get(floats) for operand, get in plan.variables}
        result = plan.run(values, numbers)  # A plan is kept only once it has run.
        if not is_new or self.may_remember(values):
            remember(self.plans, key if plan.takes_any_rows else (key, *shape), (plan, numbers))
            if is_new and floats:
                family = family if plan.takes_any_rows else (family, *shape)
                remember(self.plans, family, (plan, ranges))
        return result


def rows_pattern(rows: Sequence[int]) -> Any:
    """What a signature must say of its rows: how many axes they have, and which hold 0 or 1."""
    return tuple([min(size, 2) for size in rows]) if 1 in rows or 0 in rows else len(rows)


def _takes_any_rows(recipe: Recipe, values: Sequence[Array]) -> bool:
    """Whether a signature's rows are the recipe's, and no other axis has the size of one."""
    shape, leads = tuple(values[0].shape), leaders(recipe.inputs)
    if recipe.is_for_these_rows or not leads or leads[0].shape != shape:
        return False
    rows = shape[:-1]
    others = {*leads[1].shape} if LAYER.weight in recipe.inputs else set()
    for sizes in (tuple(value.shape) for value in values if value is not None):
        others.update(sizes[len(rows) :] if sizes[: len(rows)] == rows else sizes)
    return others.isdisjoint(size for size in rows if size > 1)


class Plan:
    """A recipe, and the kernel that its first run finds."""

    takes_any_rows = False

    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        self.engine, self.recipe = engine, recipe
        self.inputs: Results = dict(recipe.inputs)
        self.getters = [(o, v.get) for o, v in recipe.inputs.items() if isinstance(v, Argument)]
        self.variables = [(o, v.get) for o, v in self.inputs.items() if isinstance(v, Variable)]
        self.kernel: Kernel | None = None
        self.checker: Kernel | None = None
        self.fault: Any = recipe.check and recipe.check.fault

    def run(self, values: Sequence[Array], numbers: Results) -> Any:
        """`numbers` are the values of its variables."""
        recipe, inputs = self.recipe, self.inputs | numbers
        for operand, get in self.getters:
            inputs[operand] = get(values)
        if not recipe.results and recipe.finish is not None:
            return recipe.finish(values)
        out = None if recipe.out is None else recipe.out.get(values)
        kernel = self.kernel or self._bind(inputs, out)
        if self.checker is not None and self.checker(inputs, None)[self.fault]:
            self._explain(values, inputs)
        results = kernel(inputs, out)
        if results.get(self.fault):
            self._explain(values, inputs)
        if recipe.finish is None:
            return results[recipe.results[0]]
        return recipe.finish(values, *map(results.get, recipe.results))

    def _bind(self, inputs: Values, out: Array) -> Kernel:
        recipe, wanted = self.recipe, self.recipe.results
        if recipe.check and self.engine.may_raise(leaders(inputs)[0], wait=recipe.check.waits):
            if out is None:
                wanted = (*wanted, self.fault)
            else:  # A refused call must have written nothing.
                self.checker = self._aside(self.fault, inputs)
        self.kernel = self.engine.kernel(recipe, wanted, inputs, out)
        return self.kernel

    def _aside(self, flag: Operand, inputs: Values) -> Kernel:
        return self.engine.kernel(self.recipe._replace(results=()), (flag,), inputs, None)

    def _explain(self, values: Sequence[Array], inputs: Values) -> None:
        assert self.recipe.check is not None
        bad, rows = np.zeros((), bool), self.recipe.check.fault.rows
        if rows is not None:
            bad = self.engine.arrays.host(self._aside(rows, inputs)(inputs, None)[rows])
        self.recipe.check.explain(values, bad)
