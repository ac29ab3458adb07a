"""Calls under `torch.compile`.

Its front end sees a whole call as one node. The back end then traces through it, with no rule of
Python out of bounds, down to crossent's operators.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossent.arguments.argument import Argument, arguments_of
from crossent.arguments.options import Symbolic
from crossent.arguments.recipe import Reader, reader_named
from crossent.formulas.operands import Holds
from crossent.frameworks.engine import Plan
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.engine import ENGINE

Symbolic.register(torch.SymFloat)
Symbolic.register(torch.SymInt)


def evaluate(
    read: Reader, values: Sequence[Any], options: tuple[Any, ...], otherwise: Callable[..., Any]
) -> Any:
    """Add a call to the graph. One that has no tensors is left to `otherwise`, outside it."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        return _outside_the_graph(otherwise, read, values, options)
    adopted = [None if value is None else _tensor(value, tensors[0]) for value in values]
    return _one_node(read.__module__, read.__name__, adopted, options)


def _tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, float):
        return ARRAYS.number(1.0, like) * value  # type: ignore[no-any-return]
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        return torch.stack([_tensor(item, like) for item in value])
    return torch.as_tensor(np.array(value))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _one_node(module: str, name: str, values: list[Any], options: tuple[Any, ...]) -> Any:
    values = ARRAYS.adopt(values)
    recipe = reader_named(module, name)(*arguments_of(ARRAYS, values), *options)

    def as_tensor(value: Any, holds: Holds) -> Argument:
        """An operator's numbers are constants, so each new value would compile anew."""
        dtype = torch.int64 if holds is Holds.INDEX else ARRAYS.widest_type(values[0])
        return Argument(ARRAYS, (), dtype, lambda given: given[0].new_ones((), dtype=dtype) * value)

    varying = {
        o: as_tensor(v, o.holds) for o, v in recipe.inputs.items() if isinstance(v, Symbolic)
    }
    return Plan(ENGINE, recipe._replace(inputs={**recipe.inputs, **varying})).run(values, {})
