"""Calls on TensorFlow tensors."""

import tensorflow as tf

from crossent.arguments.recipe import Recipe
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.engine import Engine
from crossent.frameworks.tensorflow import derivatives
from crossent.frameworks.tensorflow.arrays import ARRAYS
from crossent.kernels.stages import Kernel


class _TensorFlow(Engine):
    arrays = ARRAYS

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
        run = derivatives.measure if recipe.is_differentiable else derivatives.run
        return lambda inputs, out: run(wanted, inputs)


ENGINE = _TensorFlow()
