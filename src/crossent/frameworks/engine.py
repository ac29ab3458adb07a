"""Turns a call into a plan, caches that, and runs it. A framework's engine picks the back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossent.arguments.argument import Argument, describe_arguments
from crossent.arguments.recipe import Reader, Recipe
from crossent.arguments.variables import Ranges, Variable, take_floats, with_variables
from crossent.arrays import Arrays, primary_inputs
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import Array, Operand, Values
from crossent.kernels.cache import remember
from crossent.kernels.stages import Kernel, Results

_NO_PLAN: Any = None, None


class Engine(ABC):
    """What all frameworks share: the lookup of a plan by a call's signature."""

    arrays: Arrays

    def __init__(self) -> None:
        self.plans: dict[Any, Any] = {}
        """It has two kinds of entry.

        A call's exact options give a plan and the values of its variables. The *form* of its
        options, which leaves their floats out, gives a plan and the ranges in which those must lie.
        A key ends with the first array's shape if its plan is only for that number of rows.
        """

    def signature(self, values: Sequence[Any]) -> list[Any] | None:
        """All that a plan depends on, of a call's arrays; or None if the plan must not be cached.

        It may leave out the sizes of the rows, which are all the first array's axes but its last,
        for contiguous arrays that start with those sizes. It then has their `rows_pattern`.
        """
        return None

    def may_remember(self, values: Sequence[Array]) -> bool:
        """False if the plan for these arrays depends on a passing state, such as a capture."""
        return True

    @abstractmethod
    def may_raise(self, like: Array, *, wait: bool) -> bool:
        """Whether a kernel's fault can be read, so that the call can raise.

        It cannot while tracing, nor on an accelerator unless the call will `wait` for it.
        """

    @abstractmethod
    def kernel(
        self, recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, out: Array
    ) -> Kernel:
        """A differentiable kernel for the wanted operands, on any inputs with this signature."""

    def evaluate(self, read: Reader, values: Sequence[Any], options: tuple[Any, ...]) -> Any:
        """Run a call by its cached plan, or by a new one."""
        signature = self.signature(values)
        if signature is None:
            values = self.arrays.as_arrays(values)
            if (signature := self.signature(values)) is None:
                return self.evaluate_once(read, values, options)
        try:
            key = (read, options, *signature)
            known = self.plans.get(key) or self.plans.get((key, *values[0].shape))
        except TypeError:  # An option has no hash.
            return self.evaluate_once(read, values, options)
        if known is None:
            return self._evaluate_new(key, values)
        plan, numbers = known
        return plan.run(values, numbers)

    def evaluate_once(self, read: Reader, values: Sequence[Array], options: tuple[Any, ...]) -> Any:
        """Run a call by a plan that is not kept."""
        plan = Plan(self, read(*describe_arguments(self.arrays, values), *options))
        return plan.run(values, {})

    def _evaluate_new(self, key: tuple[Any, ...], values: Sequence[Array]) -> Any:
        """Run a call that has not been seen.

        If only its floats are new, it takes an earlier plan.
        """
        read, options, *signature = key
        shape = values[0].shape
        floats: list[float] = []
        form = take_floats(options, floats)
        family: Any = ("form", read, form, *signature)
        plan, ranges = self.plans.get(family) or self.plans.get((family, *shape)) or _NO_PLAN
        if is_new := plan is None or not ranges.hold_for(floats):
            arguments = describe_arguments(self.arrays, values)
            ranges = Ranges(floats)
            # This first reading has plain numbers, so that an error shows an option as given.
            recipe = read(*arguments, *options)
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
    """What a signature says of its rows: how many axes they have, and which have size 0 or 1."""
    return tuple([min(size, 2) for size in rows]) if 1 in rows or 0 in rows else len(rows)


def _takes_any_rows(recipe: Recipe, values: Sequence[Array]) -> bool:
    """Whether a plan will serve any number of rows.

    The axes that the signature leaves out must be the recipe's rows. And no other axis may have the
    size of one of them, as a reader might then have matched the two.
    """
    shape = tuple(values[0].shape)
    primaries = primary_inputs(recipe.inputs)
    if recipe.depends_on_row_count or not primaries or primaries[0].shape != shape:
        return False
    rows = shape[:-1]
    others = {*primaries[1].shape} if LAYER.weight in recipe.inputs else set()
    for sizes in (tuple(value.shape) for value in values if value is not None):
        others.update(sizes[len(rows) :] if sizes[: len(rows)] == rows else sizes)
    return others.isdisjoint(size for size in rows if size > 1)


class Plan:
    """A recipe, and the kernel that its first run finds for it."""

    takes_any_rows = False

    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        self.engine, self.recipe = engine, recipe
        self.inputs: Results = dict(recipe.inputs)
        self.getters = [(o, v.get) for o, v in recipe.inputs.items() if isinstance(v, Argument)]
        self.variables = [(o, v.get) for o, v in self.inputs.items() if isinstance(v, Variable)]
        self.kernel: Kernel | None = None
        self.checker: Kernel | None = None
        """A kernel that only checks the values, for a call that has an `out`."""
        self.fault: Any = recipe.check and recipe.check.fault

    def run(self, values: Sequence[Array], numbers: Results) -> Any:
        """Run the plan on a call's arrays. `numbers` are the values of its variables."""
        recipe = self.recipe
        inputs = self.inputs | numbers
        for operand, get in self.getters:
            inputs[operand] = get(values)
        if not recipe.results and recipe.finish is not None:
            return recipe.finish(values)
        out = None if recipe.out is None else recipe.out.get(values)
        kernel = self.kernel or self._bind(inputs, out)
        if self.checker is not None and self.checker(inputs, None)[self.fault]:
            self._raise_error(values, inputs)
        results = kernel(inputs, out)
        if results.get(self.fault):
            self._raise_error(values, inputs)
        if recipe.finish is None:
            return results[recipe.results[0]]
        return recipe.finish(values, *map(results.get, recipe.results))

    def _bind(self, inputs: Values, out: Array) -> Kernel:
        """Find the kernel. It also gives the recipe's fault, wherever that can be raised."""
        recipe, wanted = self.recipe, self.recipe.results
        if recipe.check and self.engine.may_raise(
            primary_inputs(inputs)[0], wait=recipe.check.waits
        ):
            if out is None:
                wanted = (*wanted, self.fault)
            else:  # A refused call must have written nothing.
                self.checker = self._flag_kernel(self.fault, inputs)
        self.kernel = self.engine.kernel(recipe, wanted, inputs, out)
        return self.kernel

    def _flag_kernel(self, flag: Operand, inputs: Values) -> Kernel:
        """A kernel that gives only a flag, and records no gradient."""
        return self.engine.kernel(self.recipe._replace(results=()), (flag,), inputs, None)

    def _raise_error(self, values: Sequence[Array], inputs: Values) -> None:
        """Find which rows are at fault, and let the recipe's check say what is wrong with them."""
        assert self.recipe.check is not None
        bad = np.zeros((), bool)
        rows = self.recipe.check.fault.rows
        if rows is not None:
            bad = self.engine.arrays.host(self._flag_kernel(rows, inputs)(inputs, None)[rows])
        self.recipe.check.raise_error(values, bad)
