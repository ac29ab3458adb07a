"""Kernels behind `custom_gradient`.

Higher derivatives come from differentiating that gradient, and forward mode from transposing it.
"""

from collections.abc import Callable

import tensorflow as tf

from crossent.arrays import leaders
from crossent.formulas.operands import Array, Holds, Kind, Operand, Values
from crossent.frameworks.tensorflow.arrays import ARRAYS
from crossent.kernels import portable
from crossent.kernels.derivatives import pull_back
from crossent.kernels.stages import Results


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """TensorFlow differentiates this by itself."""
    return _with_shapes(wanted, inputs, portable.run_smooth(ARRAYS, wanted, inputs))


def measure(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """For results that have slopes."""
    by = [o for o, value in inputs.items() if tf.is_tensor(value) and value.dtype.is_floating]

    def forward(*tensors: Array) -> tuple[list[Array], Callable[..., list[Array]]]:
        given = {**inputs, **dict(zip(by, tensors, strict=True))}
        # Otherwise a tape would keep every intermediate array.
        stopped = given | {operand: tf.stop_gradient(given[operand]) for operand in by}
        results = _with_shapes(wanted, inputs, portable.run(ARRAYS, wanted, stopped))

        def backward(*gradients: Array) -> list[Array]:
            upstream = {
                result: tf.convert_to_tensor(gradient)  # It may be sparse.
                for result, gradient in zip(wanted, gradients, strict=True)
                if gradient is not None and result.holds is Holds.REAL
            }
            # One at a time, so that a graph drops those that it does not use.
            return [pull_back(ARRAYS, run, given, {}, upstream, [o]).get(o) for o in by]

        return [results[result] for result in wanted], backward

    results = tf.custom_gradient(forward)(*[inputs[operand] for operand in by])
    return dict(zip(wanted, results, strict=True))


def _with_shapes(wanted: tuple[Operand, ...], inputs: Values, results: Values) -> Results:
    """`==` on tensors of unknown sizes gives one of unknown rank."""
    shape = leaders(inputs)[0].shape
    shapes = {Kind.SCALAR: (), Kind.PER_ROW: shape[:-1]}
    return {
        result: results[result]
        if results[result].shape.is_fully_defined()
        else tf.ensure_shape(results[result], shapes.get(result.kind, shape))
        for result in wanted
    }
