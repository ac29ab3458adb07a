"""What TensorFlow is recording while it runs eagerly. Its private names are all here."""

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape or a forward accumulator would differentiate by it.

    This misses the tape on which an accumulator runs a gradient function.
    """
    return is_recording() and bool(
        record.should_record_backprop([tensor]) or forwardprop_util.pack_tangents([tensor])[1]
    )
