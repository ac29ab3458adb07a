"""What TensorFlow is recording or compiling. Its private names are all here."""

import tensorflow as tf
from tensorflow.python.eager import context, forwardprop_util, record


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape or a forward accumulator would differentiate by it.

    This misses the tape on which an accumulator runs a gradient function.
    """
    return is_recording() and bool(
        record.should_record_backprop([tensor]) or forwardprop_util.pack_tangents([tensor])[1]
    )


def is_under_xla() -> bool:
    """Whether a function with `jit_compile=True` is being traced, or one that it calls."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def is_inspecting() -> bool:
    """Whether a debugger sees each operation, as after `enable_check_numerics`."""
    return bool(context.context().op_callbacks)
