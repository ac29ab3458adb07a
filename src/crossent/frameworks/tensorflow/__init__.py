"""TensorFlow tensors: the portable back end, on sizes that may be unknown while tracing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from crossent.core.framework import Framework
from crossent.core.tile import FULL_INPUTS, LEADING_INPUTS, Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks import without_autograph
from crossent.frameworks.tensorflow import namespace
from crossent.frameworks.tensorflow.derivatives import differentiable
from crossent.kernels import portable

_FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


class _TensorFlow(Framework):
    xp = namespace

    def asarray(self, value: Any, like: Array = None) -> Array:
        # NumPy keeps Python floats in float64; TensorFlow would round them to float32.
        is_tensor = any(map(tf.is_tensor, tf.nest.flatten(value))) or hasattr(
            value, "__tf_tensor__"
        )
        return tf.convert_to_tensor(value if is_tensor else np.asarray(value))

    def kind(self, array: Array) -> str:
        if array.dtype in _FLOATS:
            return "f"
        return "b" if array.dtype.is_bool else "i" if array.dtype.is_integer else "other"

    def host(self, array: Array, *, wait: bool = False) -> Any:
        if tf.is_symbolic_tensor(array) or not (wait or "CPU" in array.device):
            return None
        return np.asarray(array)

    @without_autograph
    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return self._run(self._checked(inputs), task)

    @without_autograph
    def measure(self, inputs: Named, measures: tuple[str, ...]) -> Named:
        if "p" in inputs:
            return self.run(inputs, Task(measures))
        return differentiable(self._run, self._checked(inputs), Task(measures))

    @without_autograph
    def fill(self, inputs: Named, formula: str, out: Array = None) -> Array:
        return differentiable(self._run, inputs, Task(fill=formula))["out"]

    def _run(self, inputs: Named, task: Task) -> Named:
        # `==` on tensors of unknown sizes gives one of unknown rank.
        shape = _leading(inputs).shape
        return {
            name: value
            if value.shape.is_fully_defined()
            else tf.ensure_shape(value, shape if name == "out" else shape[:-1])
            for name, value in portable.run(self, inputs, task).items()
        }

    def _checked(self, inputs: Named) -> Named:
        leading = _leading(inputs)
        return inputs | {
            name: self.sized_like(name, value, leading, range(len(value.shape)))
            for name, value in inputs.items()
            if name in (*FULL_INPUTS, "labels") and value is not leading
        }

    def sized_like(self, name: str, array: Array, like: Array, axes: Sequence[int]) -> Array:
        known = [like.shape[axis] for axis in axes]
        if array.shape.is_fully_defined() and None not in known:
            return array
        sizes = tf.shape(like, tf.int64)
        found, needed = tf.shape(array, tf.int64), tf.stack([sizes[axis] for axis in axes])
        matches = tf.reduce_all(tf.equal(found, needed))
        message = [f"shape mismatch: {name} has shape", found, "but needs", needed]
        with tf.control_dependencies([tf.debugging.Assert(matches, message, summarize=8)]):
            # XLA drops assertions, but it does refuse a negative size.
            checked = tf.reshape(array, self.xp.where(matches, found, -2), f"{name}_shape_mismatch")
        return tf.ensure_shape(checked, array.shape.merge_with(known))

    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        raise NotImplementedError(_NO_LINEAR)

    def shard(self, group: Any, inputs: Named, replicated: tuple[Any, ...]) -> Any:
        raise NotImplementedError(_NO_LINEAR)

    def class_indices(self, array: Array) -> Array:
        return tf.range(array.shape[-1] or tf.shape(array, tf.int64)[-1], dtype=tf.int64)

    def count_rows(self, array: Array, axes: int) -> Array | float:
        if array.shape[:axes].is_fully_defined():
            return super().count_rows(array, axes)
        return tf.cast(tf.reduce_prod(tf.shape(array, tf.int64)[:axes]), tf.float64)

    def take(self, table: Array, indices: Array) -> Array:
        # The product keeps the gradient by `table` dense.
        return tf.gather(table * 1.0, indices)

    def spread(self, value: Array, like: Array) -> Array:
        return tf.broadcast_to(value, tf.shape(like))

    def flatten_rows(self, array: Array) -> Array:
        sizes = tf.unstack(tf.shape(array), len(array.shape))
        flat = tf.reshape(array, [sizes[0] * sizes[1], *sizes[2:]])
        return tf.ensure_shape(flat, [None, *array.shape[2:]])

    def reshape_like(self, array: Array, like: Array) -> Array:
        return tf.reshape(array, tf.shape(like))

    def stop_gradient(self, array: Array) -> Array:
        return tf.stop_gradient(array)


_NO_LINEAR = (
    "crossent's linear_* functions take NumPy, PyTorch or JAX arrays; "
    "in TensorFlow, form the logits and use the softmax_* functions"
)


def _leading(inputs: Named) -> Array:
    return next(inputs[name] for name in LEADING_INPUTS if name in inputs)


TENSORFLOW = _TensorFlow()
