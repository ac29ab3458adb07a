"""Turns a call into a plan, and runs it. A framework's engine chooses the back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossent.arguments.argument import Argument, arguments_of
from crossent.arguments.recipe import Reader, Recipe
from crossent.arrays import Arrays, leaders
from crossent.formulas.operands import Array, Operand, Values
from crossent.kernels.stages import Kernel, remember


class Engine(ABC):
    arrays: Arrays

    def __init__(self) -> None:
        self.plans: dict[Any, Plan] = {}

    def signature(self, values: Sequence[Any]) -> list[Any] | None:
        """All that a plan depends on, of some arrays. None if their plan is not to be kept."""
        return None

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
            plan = self.plans.get(key := (read, options, *signature))
        except TypeError:  # An option has no hash.
            return self.evaluate_once(read, values, options)
        if plan is None:
            plan = Plan(self, read(*arguments_of(self.arrays, values), *options))
            remember(self.plans, key, plan)
        return plan.run(values)

    def evaluate_once(self, read: Reader, values: Sequence[Array], options: tuple[Any, ...]) -> Any:
        return Plan(self, read(*arguments_of(self.arrays, values), *options)).run(values)


class Plan:
    """A recipe, and the kernel that its first run finds."""

    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        self.engine, self.recipe = engine, recipe
        self.inputs: dict[Operand, Array] = dict(recipe.inputs)
        self.getters = [(o, v.get) for o, v in recipe.inputs.items() if isinstance(v, Argument)]
        self.kernel: Kernel | None = None
        self.checker: Kernel | None = None
        self.fault: Any = recipe.check and recipe.check.fault

    def run(self, values: Sequence[Array]) -> Any:
        recipe, inputs = self.recipe, self.inputs.copy()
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
        return recipe.finish(values, *[results[result] for result in recipe.results])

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
