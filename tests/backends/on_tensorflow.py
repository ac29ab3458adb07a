from unittest import mock

import numpy as np
import tensorflow as tf

from backends import Backend
from crossent.frameworks.tensorflow import native, standard


class TensorFlow(Backend):
    name = "tensorflow"
    has_linear = False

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


class TensorFlowPortable(TensorFlow):
    """The path of other devices, taken by CPU tensors."""

    name = "tensorflow_portable"
    flushes_below = 2.0**-126
    lifts_exponentials = False

    def context(self):
        return mock.patch.object(native, "run", lambda *call: standard.run(*call))


BACKENDS = [TensorFlow(), TensorFlowPortable()]
