"""The portable back end, in TensorFlow's own operations.

In a graph of TensorFlow 1, `==` on tensors asks whether they are one object. So the formulas get
each tensor in a wrapper, whose `==` always compares elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from crossent.arrays import Arrays, primary_inputs
from crossent.formulas.operands import Operand, Values
from crossent.frameworks.tensorflow import modes
from crossent.frameworks.tensorflow.arrays import ARRAYS
from crossent.kernels import portable
from crossent.kernels.stages import Results

_FEW_CLASSES = 8
"""Up to this, XLA's fused sums pay more for each row than it costs to store their terms."""


class _Wrapped:
    def __init__(self, tensor: tf.Tensor) -> None:
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape


def _wrapped(value: Any) -> Any:
    return _Wrapped(value) if isinstance(value, tf.Tensor) else value


def _plain(value: Any) -> Any:
    return value.tensor if isinstance(value, _Wrapped) else value


def _on_wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        found = function(*map(_plain, arguments), **options)
        return tuple(map(_wrapped, found)) if isinstance(found, tuple) else _wrapped(found)

    return call


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda right, left: function(left, right)


_OPERATORS: dict[str, Any] = {"eq": tf.equal, "ne": tf.not_equal}
for _name in ("lt", "le", "gt", "ge", "neg", "invert", "getitem", "and", "or"):
    _OPERATORS[_name] = getattr(operator, f"__{_name}__")
for _name in ("add", "sub", "mul", "truediv"):
    _OPERATORS |= {
        _name: getattr(operator, _name),
        f"r{_name}": _reflected(getattr(operator, _name)),
    }
for _name, _function in _OPERATORS.items():
    setattr(_Wrapped, f"__{_name}__", _on_wrapped(_function))


class _WrappedNamespace:
    """`ARRAYS` or its `xp`, with functions that take and give wrapped tensors."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        if name == "xp":
            return _WrappedNamespace(found)
        return _on_wrapped(found) if callable(found) else found


class _Float64XlaTile(portable.XlaTile):
    """Sums are float64 anyway. Rounding them at once can make XLA's fusion six times as slow."""

    def __init__(self, arrays: Arrays, inputs: Values, *, is_wide: bool = False) -> None:
        super().__init__(arrays, inputs, is_wide=True)


def run(wanted: tuple[Operand, ...], inputs: Values, *, smooth: bool = False) -> Results:
    """A `Run`. With `smooth`, TensorFlow may differentiate it."""
    arrays: Any = _WrappedNamespace(ARRAYS)
    given = {operand: _wrapped(value) for operand, value in inputs.items()}
    if smooth:
        found = portable.run_smooth(arrays, wanted, given)
    else:
        classes = primary_inputs(inputs)[0].shape.as_list()[-1]
        is_short = classes is not None and classes <= _FEW_CLASSES
        tile_type = (
            _Float64XlaTile if modes.is_under_xla() and not is_short else portable.ValueOnlyTile
        )
        found = portable.run(arrays, wanted, given, tile_type)
    return {result: _plain(found[result]) for result in wanted}
