"""Tells a patched model what only `Trainer` knows: that it smooths labels, or needs no logits.

`Trainer` has no hook for either, so its `compute_loss` and `prediction_step` are wrapped. So is
`training_step`, to warn of a patch that has no effect. For a model that is not patched, each
wrapper only calls the original method.
"""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel, Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from crossent.hf.call import SMOOTHING, Smoothing, at_least_one
from crossent.hf.head import foreign_hooks


class PatchState(Protocol):
    """What the wrappers use of a model's `Patch`."""

    model: Any
    used: bool

    def warn_if_unused(self, reason: str) -> None: ...


@cache
def wrap_trainer(find_patch: Callable[[Any], PatchState | None]) -> None:
    """Wrap `Trainer`'s methods, once for the process. `find_patch` gives a model's patch."""
    wrappers: dict[str, Callable[..., Any]] = {
        "compute_loss": _compute_loss,
        "prediction_step": _prediction_step,
        "training_step": _training_step,
    }
    for name, wrapper in wrappers.items():
        setattr(Trainer, name, _for_patched_models(getattr(Trainer, name), wrapper, find_patch))


def _for_patched_models(
    original: Callable[..., Any],
    wrapper: Callable[..., Any],
    find_patch: Callable[[Any], PatchState | None],
) -> Callable[..., Any]:
    """A method that calls `wrapper` if the trainer's model is patched, and else `original`."""

    @wraps(original)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # The patch is on the model inside any wrappers of `torch.compile` and PEFT.
        model = getattr(trainer.model, "_orig_mod", trainer.model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        patch = find_patch(model) if isinstance(model, PreTrainedModel) else None
        if patch is None:
            return original(trainer, *args, **kwargs)
        return wrapper(partial(original, trainer), trainer, patch, *args, **kwargs)

    return method


def _training_step(
    original: Callable[..., Any], trainer: Any, patch: PatchState, *args: Any, **kwargs: Any
) -> Any:
    """Warn if a step did not use the fused loss."""
    patch.used = False
    loss = original(*args, **kwargs)
    is_from_trl = any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)
    if not is_from_trl:
        patch.warn_if_unused(f"{type(trainer).__name__} does not ask the model for its loss")
    elif not _is_trl_patched():
        patch.warn_if_unused("TRL computes the loss by itself; call crossent.trl.patch()")
    return loss


def _is_trl_patched() -> bool:
    # The module is looked up and not imported, because it may need packages that are missing.
    patching = sys.modules.get("crossent.trl.patching")
    return patching is not None and bool(patching.is_patched())


def _prediction_step(
    original: Callable[..., Any],
    trainer: Any,
    patch: PatchState,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Skip the logits in an evaluation that needs only the loss."""
    has_own_loss = getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
    if prediction_loss_only and not has_own_loss and not _may_read_logits(trainer, patch):
        inputs = {**inputs, "skip_logits": True}
    return original(model, inputs, prediction_loss_only, *args, **kwargs)


def _may_read_logits(trainer: Any, patch: PatchState) -> bool:
    """Whether the user has added code that is given the model's output."""
    has_own_smoother = type(trainer.label_smoother) not in (type(None), LabelSmoother)
    hooks = foreign_hooks(trainer.model) + foreign_hooks(patch.model)
    return trainer.compute_loss_func is not None or has_own_smoother or bool(hooks)


def _compute_loss(
    original: Callable[..., Any],
    trainer: Any,
    patch: PatchState,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Have the model smooth the labels, since `Trainer`'s own smoother needs the logits."""
    smoother = trainer.label_smoother
    wants_logits = return_outputs and not inputs.get("skip_logits")
    if (
        smoother is None
        or "labels" not in inputs
        or wants_logits
        or _may_read_logits(trainer, patch)
    ):
        return original(model, inputs, return_outputs, *args, **kwargs)

    # The sum is formed inside the model's call, where DDP, FSDP and autocast expect the head to
    # be used. All that is left for the smoother is to divide it by the number of tokens.
    shift = _is_causal(trainer.accelerator.unwrap_model(model))
    smoothing = Smoothing(inputs["labels"], smoother.epsilon, smoother.ignore_index, shift)
    trainer.label_smoother = partial(_smoothed_mean, smoother, smoothing)
    try:
        return original(model, {**inputs, SMOOTHING: smoothing}, return_outputs, *args, **kwargs)
    finally:
        trainer.label_smoother = smoother


def _is_causal(model: Any) -> bool:
    """Whether `Trainer` would shift the labels, which it decides by the name of the class."""
    inner = model.base_model.model if hasattr(type(model), "get_base_model") else model
    return type(inner).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _smoothed_mean(
    smoother: LabelSmoother, smoothing: Smoothing, output: Any, labels: Any, **options: Any
) -> Any:
    """Takes the place of `LabelSmoother.__call__`, and turns the model's sum into a mean."""
    is_dict = isinstance(output, dict)
    has_logits = ("logits" in output) if is_dict else (output[0].ndim > 1)
    if has_logits:  # The model could not fuse this call.
        return smoother(output, labels, **options)
    if options.get("shift_labels", False) != smoothing.shift:
        raise ValueError(
            "this Trainer shifts smoothed labels in a way that crossent.hf.patch does not know; "
            "crossent.hf.unpatch(model) restores its own loss"
        )
    # Under `nn.DataParallel` there is one sum for each replica.
    total = (output["loss"] if is_dict else output[0]).sum()
    count = options.get("num_items_in_batch")
    if count is None:
        predicted = labels[..., 1:] if smoothing.shift else labels
        count = (predicted != smoothing.ignore_index).sum()
    return total / at_least_one(torch.as_tensor(count, device=total.device))
