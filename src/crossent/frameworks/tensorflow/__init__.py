"""TensorFlow tensors: the portable back end behind `custom_gradient`.

Higher derivatives come from differentiating that gradient, and forward mode from transposing it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from crossent.core.derivatives import DIFFERENTIABLE_INPUTS, pull_back, pull_back_fill
from crossent.core.framework import Framework
from crossent.core.tile import FULL_INPUTS, LEADING_INPUTS, Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks.tensorflow import namespace
from crossent.kernels import portable

_FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
# Nothing here branches on a tensor, so AutoGraph would only spend seconds rewriting it.
_as_written: Callable[[Any], Any] = tf.autograph.experimental.do_not_convert


class _TensorFlow(Framework):
    xp = namespace

    def asarray(self, value: Any, like: Array = None) -> Array:
        # NumPy keeps Python floats in float64; TensorFlow would round them to float32.
        is_tensor = any(hasattr(leaf, "__tf_tensor__") for leaf in tf.nest.flatten(value))
        return tf.convert_to_tensor(value if is_tensor else np.asarray(value))

    def kind(self, array: Array) -> str:
        if array.dtype in _FLOATS:
            return "f"
        return "b" if array.dtype.is_bool else "i" if array.dtype.is_integer else "other"

    def host(self, array: Array, *, wait: bool = False) -> Any:
        if tf.is_symbolic_tensor(array) or not (wait or "CPU" in array.device):
            return None
        return np.asarray(array)

    @_as_written
    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return self._run(self._checked(inputs), task)

    @_as_written
    def measure(self, inputs: Named, measures: tuple[str, ...]) -> Named:
        if "p" in inputs:
            return self.run(inputs, Task(measures))
        return self._differentiable(inputs, Task(measures), self._pull_back)

    @_as_written
    def fill(self, inputs: Named, formula: str, out: Array = None) -> Array:
        def gradients(inputs: Named, upstream: Named) -> Named:
            p = self._run(inputs, Task(fill=formula))["out"] if formula == "softmax" else None
            return {"logits": pull_back_fill(self._run, self.xp, inputs, p, upstream["out"])}

        return self._differentiable(inputs, Task(fill=formula), gradients)["out"]

    def _differentiable(
        self, inputs: Named, task: Task, gradients: Callable[[Named, Named], Named]
    ) -> Named:
        inputs = self._checked(inputs)
        names = [name for name in (*DIFFERENTIABLE_INPUTS, "class_weights") if name in inputs]
        names = [name for name in names if inputs[name].dtype.is_floating]
        outputs = ("out",) if task.fill else task.measures

        def kernel(*tensors: Array) -> tuple[list[Array], Callable[..., list[Array]]]:
            given = inputs | dict(zip(names, tensors, strict=True))
            results = self._run(given, task)

            def backward(*upstream: Array) -> list[Array]:
                dense = {
                    name: tf.convert_to_tensor(value)
                    for name, value in zip(outputs, upstream, strict=True)
                    if value is not None and name != "argmax"
                }
                found = gradients(given, dense) if dense else {}
                return [found.get(name) for name in names]

            return [results[name] for name in outputs], backward

        results = tf.custom_gradient(kernel)(*[inputs[name] for name in names])
        return dict(zip(outputs, results, strict=True))

    def _pull_back(self, inputs: Named, upstream: Named) -> Named:
        """TensorFlow does not say which gradients it needs, so none may be refused."""
        by = [name for name in DIFFERENTIABLE_INPUTS if name in inputs]
        found = pull_back(
            self._run, inputs, upstream, [n for n in by if inputs[n].dtype.is_floating]
        )
        if "class_weights" in inputs:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(inputs["class_weights"])
                results = self._run(inputs, Task(tuple(upstream)))
            found["class_weights"] = tape.gradient(
                [results[name] for name in upstream], inputs["class_weights"], [*upstream.values()]
            )
        return found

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
