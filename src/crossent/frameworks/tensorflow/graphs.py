"""Kernels inside `tf.function`.

A graph holds only a call of the portable formulas, so it can be saved, compiled by XLA or placed
on any device. That function names an interface. This process also knows a second function with
that interface, which calls the CPU kernel, and TensorFlow's implementation selector swaps it in
wherever the call is placed on a CPU.
"""

import uuid
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from crossent.arrays import is_number, primary_inputs
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.tensorflow import modes, native, standard
from crossent.kernels.stages import Results

_FEW_VALUES = 1 << 14
"""On fewer, the portable formulas take less time than a call back into Python."""


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """A `Run` for values alone."""
    if not _has_use_for_kernel(primary_inputs(inputs)[0]):
        return standard.run(wanted, inputs)
    given = tuple(
        (operand, value if is_number(value) else tf.TensorSpec(value.shape, value.dtype))
        for operand, value in inputs.items()
    )
    with tf.init_scope():
        portable, _ = _functions(wanted, given)
    found = portable(*[value for value in inputs.values() if not is_number(value)])
    return dict(zip(wanted, found, strict=True))


def _has_use_for_kernel(primary: tf.Tensor) -> bool:
    # The second function would be saved with a graph of TensorFlow 1, and XLA cannot call it.
    if not tf.compat.v1.executing_eagerly_outside_functions() or modes.is_under_xla():
        return False
    size = primary.shape.num_elements()
    # The portable formulas hold infinite constants, at which a check of numerics would stop.
    return size is None or size >= _FEW_VALUES or modes.is_inspecting()


@cache  # It also keeps the second function alive.
def _functions(wanted: tuple[Operand, ...], given: tuple[tuple[Operand, Any], ...]) -> Any:
    specs = {operand: spec for operand, spec in given if not is_number(spec)}
    interface = f"crossent_{uuid.uuid4().hex}"

    def inputs(arrays: tuple[Array, ...]) -> Values:
        return dict(given) | dict(zip(specs, arrays, strict=True))

    def trace(function: Callable[..., list[Array]], **attributes: str) -> Any:
        attributes["api_implements"] = interface
        traced = tf.function(function, autograph=False, experimental_attributes=attributes)
        return traced.get_concrete_function(*specs.values())

    def crossent_portable(*tensors: Array) -> list[Array]:
        return [*standard.run(wanted, inputs(tensors)).values()]

    def callback(*arrays: Array) -> list[Array]:
        found = native.on_arrays(wanted, inputs(arrays))
        return [np.asarray(found[result]) for result in wanted]

    def crossent_native(*tensors: Array) -> list[Array]:
        types = [result.dtype for result in portable.outputs]
        found = tf.numpy_function(callback, tensors, types, stateful=False)
        for result, like in zip(found := tf.nest.flatten(found), portable.outputs, strict=True):
            result.set_shape(like.shape)
        return list(found)

    portable = trace(crossent_portable)
    on_cpu = trace(crossent_native, api_preferred_device="CPU")
    on_cpu.add_to_graph()
    return portable, on_cpu
