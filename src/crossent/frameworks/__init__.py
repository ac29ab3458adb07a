"""Array frameworks. One is looked up only if the user has imported it."""

import sys
from typing import Any

import numpy as np

from crossent.core.framework import Framework
from crossent.core.tile import Array
from crossent.frameworks.numpy import NUMPY


def adopt(first: Any, *others: Any) -> tuple[Framework, Array]:
    """The framework of a call, and its first argument as an array of that framework.

    Lists and NumPy arrays follow any tensor beside them.
    """
    for value in (first, *others):
        if type(value) is not np.ndarray and (framework := _framework_of(value)) is not None:
            return framework, framework.asarray(first, value)
    return NUMPY, NUMPY.asarray(first)


def _framework_of(value: Any) -> Framework | None:
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from crossent.frameworks.torch import TORCH

        return TORCH
    return None
