"""Calls under `torch.compile`.

Its front end, Dynamo, sees a whole call as one node, so that crossent's Python need not follow
Dynamo's rules. Its back end then traces through that node, down to the operators of `ops.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossent.arguments.argument import Argument, describe_arguments
from crossent.arguments.options import Symbolic
from crossent.arguments.recipe import Reader, reader_named
from crossent.formulas.operands import ValueType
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
    """Convert an argument to a tensor, by operations that Dynamo can trace."""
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
    values = ARRAYS.as_arrays(values)
    recipe = reader_named(module, name)(*describe_arguments(ARRAYS, values), *options)

    def as_tensor(value: Any, value_type: ValueType) -> Argument:
        """Pass a symbolic number as a tensor. As a constant, each new value would compile anew."""
        dtype = torch.int64 if value_type is ValueType.INDEX else ARRAYS.widest_type(values[0])
        return Argument(ARRAYS, (), dtype, lambda given: given[0].new_ones((), dtype=dtype) * value)

    varying = {
        o: as_tensor(v, o.value_type) for o, v in recipe.inputs.items() if isinstance(v, Symbolic)
    }
    return Plan(ENGINE, recipe._replace(inputs={**recipe.inputs, **varying})).run(values, {})
