"""Back ends that trace the whole call, with every array as an argument."""

import jax
import numpy as np
import tensorflow as tf

from backends.on_jax import Jax
from backends.on_tensorflow import TensorFlow


class Traced:
    raises_on_bad_labels = False
    exact_widths = (1000,)

    def context(self):
        return np.errstate()

    def trace(self, function, arrays):
        raise NotImplementedError

    def call(self, function, *args, **kwargs):
        return super().call(self.traced(function), *args, **kwargs)

    def gradients(self, function, arrays, *args, upstream=None, **kwargs):
        def both(*args, **kwargs):
            def results(*inputs):
                found = function(*inputs, *args[len(arrays) :], **kwargs)
                return tuple(found) if isinstance(found, tuple) else (found,)

            found, gradients = self.differentiate(results, list(args[: len(arrays)]), upstream)
            return tuple(found), tuple(gradients)

        return self.call(both, *arrays, *args, **kwargs)

    def traced(self, function):
        def run(*args, **kwargs):
            given = dict(enumerate(args)) | kwargs
            keys = [key for key, value in given.items() if hasattr(value, "shape")]

            def of_arrays(*arrays):
                values = given | dict(zip(keys, arrays, strict=True))
                return function(*[values.pop(index) for index in range(len(args))], **values)

            return self.trace(of_arrays, [given[key] for key in keys])

        return run


class Jit(Traced, Jax):
    name = "jit"

    def trace(self, function, arrays):
        return jax.jit(function)(*arrays)


class Graph(Traced, TensorFlow):
    """No size is known while tracing."""

    name = "graph"
    flushes_below = Jax.flushes_below
    options = {}  # noqa: RUF012

    def trace(self, function, arrays):
        signature = [tf.TensorSpec([None] * array.ndim, array.dtype) for array in arrays]
        return tf.function(function, signature, autograph=False, **self.options)(*arrays)


class KnownGraph(Graph):
    """With known sizes, TensorFlow's optimiser rewrites more arithmetic."""

    name = "known_graph"

    def trace(self, function, arrays):
        return tf.function(function, autograph=False)(*arrays)


class Xla(Graph):
    name = "xla"
    options = {"jit_compile": True}  # noqa: RUF012
