"""Hands a call to the framework of its arrays. No framework is imported to find that out."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeVar

from crossent.arguments.options import split_option
from crossent.arguments.recipe import Reader
from crossent.arguments.temperature import TemperedCall, with_temperature
from crossent.frameworks.conversion import leaf_types, unwrapped
from crossent.frameworks.engine import Engine
from crossent.frameworks.numpy import NUMPY

Function = TypeVar("Function", bound=Callable[..., Any])

_BY_TYPE: dict[type, Engine | None] = {}


def without_autograph(function: Function) -> Function:
    """Leave the mark of `tf.autograph.experimental.do_not_convert`, without importing TensorFlow.

    Nothing in crossent branches on a tensor, so AutoGraph would only spend seconds rewriting it.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing this code."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


@without_autograph
def evaluate(
    read: Reader, values: Sequence[Any], options: tuple[Any, ...], temperature: Any = None
) -> Any:
    """Run a call of a public function, and return its result.

    `values` are the call's arrays, with None for one that is left out, and `options` are hashable.
    The reader `read` is given both, in that order, the first time that such a call is made.
    """
    if temperature is not None:
        array, number = split_option(temperature)
        options = *options, TemperedCall(read.__module__, read.__name__, len(values), number)
        read = with_temperature
        values = (*values, array)
    if is_compiling():
        from crossent.frameworks.torch import compiled

        return compiled.evaluate(read, values, options, otherwise=_evaluate_eagerly)
    return engine_for(values).evaluate(read, values, options)


def _evaluate_eagerly(read: Reader, values: Sequence[Any], options: tuple[Any, ...]) -> Any:
    return engine_for(values).evaluate(read, values, options)


def evaluate_into(
    out: Any, read: Reader, values: Sequence[Any], options: tuple[Any, ...], temperature: Any
) -> Any:
    """As `evaluate`, for a reader whose last array is `out`.

    That takes the last result, if given.
    """
    if out is None:
        return evaluate(read, (*values, None), options, temperature)
    if not is_compiling():
        engine_for(values).arrays.check_writable(out, values[0])
    found = evaluate(read, (*values, out), options, temperature)
    return (found[0], out) if isinstance(found, tuple) else out


@without_autograph
def engine_for(values: Sequence[Any]) -> Engine:
    """The engine of the first tensor among the values, or else NumPy's."""
    for value in values:
        try:
            engine = _BY_TYPE[type(value)]
        except KeyError:
            engines = map(_engine_of, leaf_types(unwrapped(value)))
            engine = next((engine for engine in engines if engine is not None), None)
        if engine is not None:
            return engine
    return NUMPY


def _engine_of(kind: type) -> Engine | None:
    if kind not in _BY_TYPE:
        name = _framework_of(kind)
        _BY_TYPE[kind] = name and import_module(f"crossent.frameworks.{name}.engine").ENGINE  # type: ignore[assignment]
    return _BY_TYPE[kind]


def _framework_of(kind: type) -> str | None:
    torch, jax, tf = map(sys.modules.get, ("torch", "jax", "tensorflow"))
    if torch and issubclass(kind, torch.Tensor):
        return "torch"
    if jax and (issubclass(kind, jax.Array | jax.core.Tracer) or hasattr(kind, "__jax_array__")):
        return "jax"
    if tf:
        tensors = tf.Tensor, tf.Variable, tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices
        return "tensorflow" if issubclass(kind, tensors) or hasattr(kind, "__tf_tensor__") else None
    return None
