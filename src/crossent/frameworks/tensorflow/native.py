"""The CPU kernels on tensors, with no copy either way."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from crossent.arrays import is_number
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.numpy import NumPyArrays
from crossent.kernels.cpu import calls
from crossent.kernels.stages import Results

_ALIGNMENT = 64


class _Aligned(NumPyArrays):
    """Allocates as TensorFlow needs, if it is to take an array over."""

    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: Any
    ) -> Callable[[], Array]:
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT

        def allocate() -> Array:
            memory = np.empty(size, np.uint8)
            return np.ndarray(shape, dtype, memory, -self.address(memory) % _ALIGNMENT)

        return allocate


_MEMORY = _Aligned()


def on_arrays(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """Run a kernel on anything that NumPy can view.

    It gives NumPy arrays, and a number for a fault.
    """
    arrays = {o: value if is_number(value) else np.asarray(value) for o, value in inputs.items()}
    return calls.run(_MEMORY, wanted, arrays)


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """A `Run` for eager tensors."""
    return {r: v if is_number(v) else _tensor(v) for r, v in on_arrays(wanted, inputs).items()}


def _tensor(array: Array) -> tf.Tensor:
    if not array.size:
        return tf.constant(array)
    if array.dtype.kind == "V":  # NumPy cannot describe bfloat16.
        return tf.bitcast(_tensor(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
