"""`SequenceLoss` of TensorFlow Addons, for Keras 3 on TensorFlow, JAX and PyTorch."""

from collections.abc import Callable
from typing import Any, Self

from crossent.arguments.argument import check_shape
from crossent.arguments.sequences import averaging_of
from crossent.extras import needs_extra
from crossent.formulas.operands import Array
from crossent.frameworks.dispatch import engine_for
from crossent.sequence import sequence_loss

with needs_extra("keras"):
    import keras
    from keras import ops


@keras.saving.register_keras_serializable(package="crossent")
class SequenceLoss(keras.losses.Loss):  # type: ignore[misc]
    """`crossent.sequence_loss` of a model's logits, which explains the arguments.

    By default it is the mean over the positions whose weight is not 0. A position's weight is its
    `sample_weight`, or 1, and 0 where the logits' Keras mask hides it. `sample_weight` is
    `[batch, time]`, or `[batch]` for one weight a sequence. Labels may be `[batch, time, 1]`.
    """

    def __init__(
        self,
        average_across_timesteps: bool = False,
        average_across_batch: bool = False,
        sum_over_timesteps: bool = True,
        sum_over_batch: bool = True,
        softmax_loss_function: Callable[..., Array] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, reduction=None)
        self.average_across_timesteps = average_across_timesteps
        self.average_across_batch = average_across_batch
        self.sum_over_timesteps = sum_over_timesteps
        self.sum_over_batch = sum_over_batch
        self.softmax_loss_function = softmax_loss_function
        averaging_of(**self._flags())

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Array:
        """Keras's own `__call__` would round labels to floats, and reduce in another way."""
        logits = ops.convert_to_tensor(y_pred)
        y_true = engine_for([logits]).arrays.as_arrays([logits, y_true])[1]
        if len(y_true.shape) == 3 and y_true.shape[-1] == 1 and logits.shape[-1] != 1:
            y_true = y_true[..., 0]
        weights = _AsGiven(reduction=None)(ops.ones_like(logits[..., 0]), y_pred)
        if sample_weight is not None:
            weights = _weigh(weights, ops.convert_to_tensor(sample_weight))
        loss = sequence_loss(
            logits,
            _as_labels(y_true) if len(y_true.shape) == 2 else y_true,
            weights,
            **self._flags(),
            softmax_loss_function=self.softmax_loss_function,
        )
        if len(loss.shape):
            return loss
        return _AsGiven(dtype=keras.backend.standardize_dtype(loss.dtype))(loss[None], loss)

    def get_config(self) -> dict[str, Any]:
        function = keras.saving.serialize_keras_object(self.softmax_loss_function)
        return self._flags() | {"softmax_loss_function": function, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        function = keras.saving.deserialize_keras_object(config["softmax_loss_function"])
        return cls(**config | {"softmax_loss_function": function})

    def _flags(self) -> dict[str, Any]:
        return {
            "average_across_timesteps": self.average_across_timesteps,
            "average_across_batch": self.average_across_batch,
            "sum_over_timesteps": self.sum_over_timesteps,
            "sum_over_batch": self.sum_over_batch,
        }


class _AsGiven(keras.losses.Loss):  # type: ignore[misc]
    """Returns `y_true`, after what Keras does to any loss and has no public function for.

    That is to apply `y_pred`'s mask, and to share a mean among `tf.distribute`'s replicas.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(name="sequence_loss", **options)

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return y_true


def _as_labels(labels: Array) -> Array:
    """Keras programs often hold labels as floats. One that is no whole number is out of range."""
    if "float" not in keras.backend.standardize_dtype(labels.dtype):
        return labels
    whole = ops.cast(labels, "int32")
    return ops.where(ops.equal(ops.cast(whole, labels.dtype), labels), whole, -1)


def _weigh(mask: Array, sample_weight: Array) -> Array:
    by_sequence = len(sample_weight.shape) == 1
    expected = mask.shape[:1] if by_sequence else mask.shape
    check_shape("sample_weight", sample_weight.shape, expected, "a batch", mask.shape)
    weights = sample_weight[:, None] if by_sequence else sample_weight
    return ops.where(ops.not_equal(mask, 0), weights, ops.zeros_like(weights))
