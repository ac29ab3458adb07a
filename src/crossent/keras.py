"""`SequenceLoss` of TensorFlow Addons, for Keras 3 on TensorFlow, JAX and PyTorch."""

from collections.abc import Callable
from typing import Any, Self

from crossent.arguments.argument import check_shape
from crossent.arguments.sequences import averaging_of
from crossent.extras import needs_extra
from crossent.frameworks.dispatch import engine_for
from crossent.sequence import sequence_loss

with needs_extra("keras"):
    import keras
    from keras import ops

__all__ = ["SequenceLoss"]


@keras.saving.register_keras_serializable(package="crossent")
class SequenceLoss(keras.losses.Loss):  # type: ignore[misc]
    """`crossent.sequence_loss` as a Keras loss, in place of `tfa.seq2seq.SequenceLoss`.

    By default it is the mean cross-entropy of the positions whose weight is not 0. A position's
    weight is its `sample_weight`, or 1, and it is 0 where the Keras mask of the logits hides it.

    The model must give logits, `[batch, time, classes]`, so its last layer has no softmax. Labels
    are `[batch, time]` or `[batch, time, 1]`, or distributions shaped like the logits.
    `sample_weight` is `[batch, time]`, or `[batch]` for one weight a sequence.

    Args:
        average_across_timesteps, average_across_batch, sum_over_timesteps, sum_over_batch: As in
            `crossent.sequence_loss`. As in Addons, the defaults are the opposite of that
            function's, so turn both `sum_over_*` flags off to use an `average_*` one.
        softmax_loss_function: As in `crossent.sequence_loss`. To save the model, register it with
            `keras.saving.register_keras_serializable`.
        name: The loss's name in Keras.

    Raises:
        ValueError: The flags cannot be combined.

    Example:
        >>> logits = keras.ops.zeros((1, 2, 4))
        >>> loss = SequenceLoss()([[3, 0]], logits, sample_weight=[[1, 0]])
        >>> print(f"{float(loss):.4f}")
        1.3863
    """

    def __init__(
        self,
        average_across_timesteps: bool = False,
        average_across_batch: bool = False,
        sum_over_timesteps: bool = True,
        sum_over_batch: bool = True,
        softmax_loss_function: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, reduction=None)
        self.average_across_timesteps = average_across_timesteps
        self.average_across_batch = average_across_batch
        self.sum_over_timesteps = sum_over_timesteps
        self.sum_over_batch = sum_over_batch
        self.softmax_loss_function = softmax_loss_function
        averaging_of(**self._flags())  # This raises if the flags cannot be combined.

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Compute the loss. Keras's method would cast labels to floats, and reduce another way."""
        logits = ops.convert_to_tensor(y_pred)
        _, y_true = engine_for([logits]).arrays.as_arrays([logits, y_true])
        if len(y_true.shape) == 3 and y_true.shape[-1] == 1 and logits.shape[-1] != 1:
            y_true = y_true[..., 0]
        # Keras multiplies these ones by the mask of `y_pred`, if it has one.
        weights = _PassThrough(reduction=None)(ops.ones_like(logits[..., 0]), y_pred)
        if sample_weight is not None:
            weights = _masked_weights(weights, ops.convert_to_tensor(sample_weight))
        loss = sequence_loss(
            logits,
            _as_labels(y_true) if len(y_true.shape) == 2 else y_true,
            weights,
            **self._flags(),
            softmax_loss_function=self.softmax_loss_function,
        )
        if len(loss.shape):
            return loss
        # Keras's mean of this one value divides it by the number of replicas, if there are any.
        dtype = keras.backend.standardize_dtype(loss.dtype)
        return _PassThrough(dtype=dtype)(loss[None], loss)

    def get_config(self) -> dict[str, Any]:
        """Override Keras's method to give the constructor's arguments, for saving."""
        function = keras.saving.serialize_keras_object(self.softmax_loss_function)
        return self._flags() | {"softmax_loss_function": function, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Override Keras's method to make a loss from what `get_config` gave."""
        function = keras.saving.deserialize_keras_object(config["softmax_loss_function"])
        return cls(**config | {"softmax_loss_function": function})

    def _flags(self) -> dict[str, Any]:
        return {
            "average_across_timesteps": self.average_across_timesteps,
            "average_across_batch": self.average_across_batch,
            "sum_over_timesteps": self.sum_over_timesteps,
            "sum_over_batch": self.sum_over_batch,
        }


class _PassThrough(keras.losses.Loss):  # type: ignore[misc]
    """A loss that returns `y_true`, to get at what Keras does to every loss's values.

    Keras applies the mask of `y_pred`, and shares a mean among the replicas of `tf.distribute`. It
    has no public function for either.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(name="sequence_loss", **options)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return y_true


def _as_labels(labels: Any) -> Any:
    """Turn float labels, which Keras programs often have, into integers.

    One that is no whole number becomes -1, and so is reported as out of range.
    """
    if "float" not in keras.backend.standardize_dtype(labels.dtype):
        return labels
    whole = ops.cast(labels, "int32")
    return ops.where(ops.equal(ops.cast(whole, labels.dtype), labels), whole, -1)


def _masked_weights(mask: Any, sample_weight: Any) -> Any:
    """Each position's `sample_weight`, or 0 where it is masked."""
    by_sequence = len(sample_weight.shape) == 1
    expected = mask.shape[:1] if by_sequence else mask.shape
    check_shape("sample_weight", sample_weight.shape, expected, "a batch", mask.shape)
    weights = sample_weight[:, None] if by_sequence else sample_weight
    return ops.where(ops.not_equal(mask, 0), weights, ops.zeros_like(weights))
