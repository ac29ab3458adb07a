"""Train or distil a Hugging Face language model without storing its logits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from crossent.extras import needs_extra

with needs_extra("hf"):
    import transformers  # noqa: F401
    from torch import nn

from crossent.hf.forward import Patch
from crossent.hf.head import language_model_in
from crossent.hf.rehearsal import rehearse

if TYPE_CHECKING:
    from crossent.hf.distillation_trainer import DistillationTrainer
    from crossent.hf.reference import Reference

__all__ = ["DistillationTrainer", "Reference", "patch", "unpatch"]

# These are imported when first used, as `Trainer` takes seconds and `patch` does without them.
_MODULES = {"DistillationTrainer": "distillation_trainer", "Reference": "reference"}

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Fuse the model's output layer with its loss, in place, and return the model.

    In training mode with labels it then gives the same loss and gradients, and `logits=None`.
    So it does in evaluation with `skip_logits=True`. Any other call is unchanged. `model` may be
    inside PEFT, DDP, FSDP2 or `torch.compile`.

    Raises `ValueError`, and changes nothing, if the head or the loss cannot be reproduced.
    """
    inner = language_model_in(model)
    rehearse(inner)
    Patch.install(inner)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model. One that is not patched is left as it is."""
    Patch.remove(language_model_in(model))
    return model


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
