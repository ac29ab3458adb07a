"""What `Trainer` knows and does not tell a model: that it smooths labels, or needs no logits.

`Trainer` has no hook for either, so three of its public methods are wrapped. For a model that is
not patched, each only calls the method that it wraps.
"""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from crossent.hf.call import SMOOTHING, Smoothing, at_least_one
from crossent.hf.forward import Patch
from crossent.hf.head import foreign_hooks


@cache
def wrap_trainer() -> None:
    for wrapper in (_compute_loss, _prediction_step, _training_step):
        name = wrapper.__name__.lstrip("_")
        setattr(Trainer, name, _for_patched_models(getattr(Trainer, name), wrapper))


def _for_patched_models(
    method: Callable[..., Any], wrapper: Callable[..., Any]
) -> Callable[..., Any]:
    @wraps(method)
    def wrapped(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(trainer.model, "_orig_mod", trainer.model)  # torch.compile
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
        patch = Patch.of(model) if isinstance(model, PreTrainedModel) else None
        if patch is None:
            return method(trainer, *args, **kwargs)
        return wrapper(partial(method, trainer), trainer, patch, *args, **kwargs)

    return wrapped


def _training_step(
    method: Callable[..., Any], trainer: Any, patch: Patch, *args: Any, **kwargs: Any
) -> Any:
    patch.used = False
    loss = method(*args, **kwargs)
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        patch.warn_if_unused(f"{type(trainer).__name__} does not ask the model for its loss")
    elif not _serves_trl():
        patch.warn_if_unused("TRL computes the loss by itself; call crossent.trl.patch()")
    return loss


def _serves_trl() -> bool:
    places = sys.modules.get("crossent.trl.places")
    return places is not None and bool(places.is_patched())


def _prediction_step(
    method: Callable[..., Any],
    trainer: Any,
    patch: Patch,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    has_own_loss = getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
    if prediction_loss_only and not has_own_loss and not _may_read_logits(trainer, patch):
        inputs = {**inputs, "skip_logits": True}
    return method(model, inputs, prediction_loss_only, *args, **kwargs)


def _may_read_logits(trainer: Any, patch: Patch) -> bool:
    smooths_otherwise = type(trainer.label_smoother) not in (type(None), LabelSmoother)
    hooks = foreign_hooks(trainer.model) + foreign_hooks(patch.model)
    return trainer.compute_loss_func is not None or smooths_otherwise or bool(hooks)


def _compute_loss(
    method: Callable[..., Any],
    trainer: Any,
    patch: Patch,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    smoother = trainer.label_smoother
    wants_logits = return_outputs and not inputs.get("skip_logits")
    if (
        smoother is None
        or "labels" not in inputs
        or wants_logits
        or _may_read_logits(trainer, patch)
    ):
        return method(model, inputs, return_outputs, *args, **kwargs)

    # The sum is formed inside the model's call, where DDP, FSDP and autocast expect the head.
    shift = _is_causal(trainer.accelerator.unwrap_model(model))
    smoothing = Smoothing(inputs["labels"], smoother.epsilon, smoother.ignore_index, shift)
    trainer.label_smoother = partial(_smoothed_mean, smoother, smoothing)
    try:
        return method(model, {**inputs, SMOOTHING: smoothing}, return_outputs, *args, **kwargs)
    finally:
        trainer.label_smoother = smoother


def _is_causal(model: Any) -> bool:
    """By `Trainer`'s rule, which goes by the name of the class."""
    inner = model.base_model.model if hasattr(type(model), "get_base_model") else model
    return type(inner).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _smoothed_mean(
    smoother: LabelSmoother, asked: Smoothing, output: Any, labels: Any, **options: Any
) -> Any:
    """In the place of `LabelSmoother.__call__`."""
    is_named = isinstance(output, dict)
    if "logits" in output if is_named else output[0].ndim > 1:  # the call was not fused
        return smoother(output, labels, **options)
    if options.get("shift_labels", False) != asked.shift:
        raise ValueError(
            "this Trainer shifts smoothed labels in a way that crossent.hf.patch does not know; "
            "crossent.hf.unpatch(model) restores its own loss"
        )
    total = (output["loss"] if is_named else output[0]).sum()  # one a replica of nn.DataParallel
    count = options.get("num_items_in_batch")
    if count is None:
        count = ((labels[..., 1:] if asked.shift else labels) != asked.ignore_index).sum()
    return total / at_least_one(torch.as_tensor(count, device=total.device))
