"""Tensors through the array API, on sizes that may be unknown while tracing."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from crossent.arrays import Arrays
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import not_dense, to_numpy, unwrapped
from crossent.frameworks.tensorflow import namespace

_FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


class TensorFlowArrays(Arrays):
    xp = namespace
    index_types = (tf.int64, tf.int32)

    def as_arrays(self, values: Sequence[Any]) -> list[Array]:
        return [None if value is None else _tensor(unwrapped(value)) for value in values]

    def kind(self, dtype: Any) -> str:
        if dtype in _FLOATS:
            return "f"
        return "b" if dtype.is_bool else "i" if dtype.is_integer else "other"

    def static_shape(self, array: Array) -> tuple[Any, ...]:
        return tuple(array.shape.as_list())

    def shape(self, array: Array) -> Sequence[Any]:
        known = self.static_shape(array)
        if None not in known:
            return known
        sizes = tf.shape(array, tf.int64)
        return tuple(sizes[axis] if size is None else size for axis, size in enumerate(known))

    def sized_like(self, name: str, array: Array, like: Array, axes: Sequence[int]) -> Array:
        known = self.static_shape(like)
        sizes = tf.shape(like, tf.int64)
        found = tf.shape(array, tf.int64)
        needed = tf.stack([sizes[axis] for axis in axes])
        matches = tf.reduce_all(tf.equal(found, needed))
        message = [f"shape mismatch: {name} has shape", found, "but needs", needed]
        with tf.control_dependencies([tf.debugging.Assert(matches, message, summarize=8)]):
            # XLA drops assertions, but it does refuse a negative size.
            checked = tf.reshape(array, self.xp.where(matches, found, -2), f"{name}_shape_mismatch")
        return tf.ensure_shape(checked, array.shape.merge_with([known[axis] for axis in axes]))

    def class_indices(self, array: Array) -> Array:
        return tf.range(self.shape(array)[-1], dtype=tf.int64)

    def number(self, value: float, like: Array) -> Array:
        return tf.constant(value, tf.float64)

    def take(self, table: Array, indices: Array) -> Array:
        # The product keeps the gradient of `table` dense.
        return tf.gather(table * 1.0, indices)

    def pick(self, array: Array, indices: Array) -> Array:
        return tf.gather(array, indices, axis=-1, batch_dims=len(indices.shape) - 1)

    def add_at(self, array: Array, indices: Array, values: Array, *, in_place: bool) -> Array:
        sizes = tf.shape(array, tf.int64)
        starts = tf.range(0, tf.reduce_prod(sizes), sizes[-1])[:, None]
        flat = tf.reshape(indices, [-1, tf.shape(indices)[-1]]) + starts
        found = tf.tensor_scatter_nd_add(
            tf.reshape(array, [-1]), flat[..., None], tf.reshape(values, tf.shape(flat))
        )
        return tf.ensure_shape(tf.reshape(found, sizes), array.shape)

    def stop_gradient(self, array: Array) -> Array:
        return tf.stop_gradient(array)


def _tensor(value: Any) -> Array:
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise not_dense("ragged" if isinstance(value, tf.RaggedTensor) else "sparse")
    # NumPy keeps Python floats in float64; TensorFlow would round them to float32.
    is_tensor = any(map(tf.is_tensor, tf.nest.flatten(value))) or hasattr(value, "__tf_tensor__")
    return tf.convert_to_tensor(value if is_tensor else to_numpy(value))


ARRAYS = TensorFlowArrays()
