"""What TensorFlow is recording or compiling. Its private names are all here."""

import tensorflow as tf

from crossent.frameworks.versions import warn_of_change

try:
    from tensorflow.python.eager.context import context
    from tensorflow.python.eager.forwardprop_util import pack_tangents
    from tensorflow.python.eager.record import could_possibly_record, should_record_backprop

    _xla_context = tf.__internal__.get_enclosing_xla_context
    _ARE_KNOWN = hasattr(context(), "op_callbacks")
except (ImportError, AttributeError):
    _ARE_KNOWN = False
if not _ARE_KNOWN:  # Each answer below is then the one that is right in any case, if slower.
    warn_of_change(tf, "a private name has changed")


def is_recording() -> bool:
    return not _ARE_KNOWN or bool(could_possibly_record())


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape or a forward accumulator would differentiate by it.

    This misses the tape on which an accumulator runs a gradient function.
    """
    return not _ARE_KNOWN or (
        is_recording() and bool(should_record_backprop([tensor]) or pack_tangents([tensor])[1])
    )


def is_under_xla() -> bool:
    """Whether a function with `jit_compile=True` is being traced, or one that it calls."""
    return not tf.executing_eagerly() and (not _ARE_KNOWN or _xla_context() is not None)


def is_inspecting() -> bool:
    """Whether a debugger sees each operation, as after `enable_check_numerics`."""
    return _ARE_KNOWN and bool(context().op_callbacks)
