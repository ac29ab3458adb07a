"""Calls on TensorFlow tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from crossent.arguments.recipe import Recipe
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.engine import Engine
from crossent.frameworks.tensorflow import derivatives
from crossent.frameworks.tensorflow.arrays import ARRAYS
from crossent.kernels.stages import Kernel


class _TensorFlow(Engine):
    arrays = ARRAYS

    def signature(self, values: Sequence[Any]) -> list[Any] | None:
        if not tf.executing_eagerly() or not all(
            v is None or isinstance(v, tf.Tensor) for v in values
        ):
            return None
        return [v if v is None else (v.dtype, v.device, *v.shape.as_list()) for v in values]

    def may_raise(self, like: Array, *, wait: bool) -> bool:
        return bool(tf.executing_eagerly() and (wait or "CPU" in like.device))

    def kernel(
        self, recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, out: Array
    ) -> Kernel:
        if recipe.linear is not None:
            raise NotImplementedError(
                "crossent's linear_* functions take NumPy, PyTorch or JAX arrays; "
                "in TensorFlow, form the logits and use the softmax_* functions"
            )
        return lambda inputs, out: derivatives.run(wanted, inputs)


ENGINE = _TensorFlow()
