"""Array frameworks. One is looked up only if the user has imported it."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from crossent.core.framework import Framework
from crossent.core.tile import Array
from crossent.frameworks.numpy import NUMPY

Function = TypeVar("Function", bound=Callable[..., Any])


def without_autograph(function: Function) -> Function:
    """Leave the mark of `tf.autograph.experimental.do_not_convert`, without importing TensorFlow.

    Nothing in crossent branches on a tensor, so AutoGraph would only spend seconds rewriting it.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


@without_autograph
def adopt(first: Any, *others: Any) -> tuple[Framework, Array]:
    """The framework of a call, and its first argument as an array of that framework.

    Lists and NumPy arrays follow any tensor beside them.
    """
    for value in (first, *others):
        if type(value) is not np.ndarray and (framework := _framework_of(value)) is not None:
            return framework, framework.asarray(unwrapped(first), unwrapped(value))
    return NUMPY, NUMPY.asarray(first)


def _framework_of(value: Any) -> Framework | None:
    value = unwrapped(value)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from crossent.frameworks.torch import TORCH

        return TORCH
    if "jax" in sys.modules and (
        isinstance(value, sys.modules["jax"].Array) or hasattr(value, "__jax_array__")
    ):
        from crossent.frameworks.jax import JAX

        return JAX
    if "tensorflow" in sys.modules and sys.modules["tensorflow"].is_tensor(value):
        from crossent.frameworks.tensorflow import TENSORFLOW

        return TENSORFLOW
    return None


def unwrapped(value: Any) -> Any:
    """The tensor in a Keras variable, which NumPy would read without its gradient."""
    is_variable = "keras" in sys.modules and isinstance(value, sys.modules["keras"].Variable)
    return value.value if is_variable else value
