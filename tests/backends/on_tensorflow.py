import numpy as np
import tensorflow as tf

from backends import Backend
from backends.on_jax import Jax


class TensorFlow(Backend):
    name = "tensorflow"
    has_linear = False
    flushes_below = Jax.flushes_below
    lifts_exponentials = False

    def array(self, values):
        return tf.constant(values)

    def numpy(self, array):
        assert isinstance(array, tf.Tensor)
        return np.asarray(array)

    def differentiate(self, function, arrays, upstream):
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            results = function(*arrays)
            pairs = zip(results, upstream or [1.0], strict=False)
            total = sum(tf.reduce_sum(result * weight) for result, weight in pairs)
        return results, tape.gradient(total, arrays)


BACKENDS = [TensorFlow()]
