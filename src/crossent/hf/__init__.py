"""Train or distil a Hugging Face language model without storing its logits.

`patch` fuses a model's head, which is its output layer, with its loss. `Reference` and
`DistillationTrainer` train a student from a teacher's saved predictions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from crossent.extras import needs_extra

with needs_extra("hf"):
    import transformers  # noqa: F401
    from torch import nn

from crossent.hf.dry_run import dry_run
from crossent.hf.forward import Patch
from crossent.hf.head import language_model_in

if TYPE_CHECKING:
    from crossent.hf.distillation_trainer import DistillationTrainer
    from crossent.hf.reference import Reference

__all__ = ["DistillationTrainer", "Reference", "patch", "unpatch"]

# These are imported when first used, because they take seconds to load.
_MODULES = {"DistillationTrainer": "distillation_trainer", "Reference": "reference"}

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Fuse a language model's output layer with its loss, so that training stores no logits.

    A call in training mode with `labels` then gives the same loss and gradients, and `logits=None`.
    So does a call in evaluation mode with `labels` and `skip_logits=True`. Any other call is
    unchanged. `from_pretrained` returns a model in evaluation mode, so in a loop of your own, call
    `model.train()`. TRL's trainers compute their own loss, and need `crossent.trl.patch` instead.

    Args:
        model: A causal, masked or encoder-decoder language model of Transformers. It may be inside
            PEFT, DDP, FSDP2 or `torch.compile`.

    Returns:
        The same model, which has been changed in place.

    Raises:
        ValueError: The head is not a linear layer, or the loss is not a cross-entropy of its
            result. The model is left as it was.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24)))
        >>> tokens = torch.tensor([[5, 8, 13]])
        >>> output = model.train()(tokens, labels=tokens)
        >>> output.loss.backward()
        >>> print(output.logits)
        None
    """
    inner = language_model_in(model)
    dry_run(inner)
    Patch.install(inner)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`. A model that is not patched is left as it is.

    Args:
        model: As in `patch`.

    Returns:
        The same model, which has been changed in place.

    Raises:
        ValueError: It neither is nor holds a Transformers model.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = unpatch(patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24))))
        >>> tokens = torch.tensor([[5, 8, 13]])
        >>> model.train()(tokens, labels=tokens).logits.shape
        torch.Size([1, 3, 50257])
    """
    Patch.remove(language_model_in(model))
    return model


def __dir__() -> list[str]:
    """List the names that load on first use too, so that `help` shows them."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
