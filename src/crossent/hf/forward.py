"""How a patch is attached to a model, so that every copy of the model gets one of its own.

`model.forward` becomes a bound method, like any other. `copy.deepcopy` and Accelerate bind a
method's function to another model, so the function holds no model: it finds the `Patch` on the one
that it is given.
"""

import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch

from crossent.hf.call import SMOOTHING, fused_call
from crossent.hf.loss import fused_cross_entropy
from crossent.hf.standins import shadowed

_NAME = "_crossent_patch"


class Patch:
    """What a patched model knows of its patch."""

    def __init__(self, model: Any) -> None:
        # Not at the top: `Trainer` takes seconds to import, and `crossent lm` does not need it.
        from crossent.hf.trainer import wrap_trainer

        wrap_trainer()
        self.model = model
        self.beneath: list[Callable[..., Any] | None] = []
        """What each of the patch's functions calls. None is the class's `forward`."""
        self.retired = 0
        """How many of those only pass calls on: they were wrapped, and so could not be removed."""
        self.running = self.used = self.warned = False

    @staticmethod
    def of(model: Any) -> "Patch | None":
        patch: Patch | None = vars(model).get(_NAME)
        return patch if patch is not None and patch.retired < len(patch.beneath) else None

    @classmethod
    def suspended(cls, model: Any) -> AbstractContextManager[None]:
        patch = cls.of(model)
        return nullcontext() if patch is None else shadowed(patch, "retired", len(patch.beneath))

    @classmethod
    def install(cls, model: Any) -> None:
        cls.remove(model)
        attributes, signature = vars(model), inspect.signature(model.forward)
        patch = attributes[_NAME] = attributes.get(_NAME) or cls(model)
        # Accelerate takes off mixed precision by following `__wrapped__` to its end.
        unwrapped = attributes.get("_original_forward")
        last = None if unwrapped is None else patch._function(unwrapped, signature)
        function = patch._function(attributes.pop("forward", None), signature)
        if last is not None:
            function.__wrapped__ = last
        model.forward = MethodType(function, model)
        model._replicate_for_data_parallel = patch.replicate

    @classmethod
    def remove(cls, model: Any) -> None:
        if (pickled := vars(model).get("_crossent_forward")) is not None:
            pickled.detach()
        if (patch := cls.of(model)) is None:
            return
        del model._replicate_for_data_parallel
        if (function := patch._outermost()) is not None:
            del model.forward
            if (previous := patch.beneath[function.index]) is not None:
                model.forward = previous
            del patch.beneath[patch.retired :]
        patch.retired = len(patch.beneath)
        if not patch.beneath:
            delattr(model, _NAME)

    def _function(self, beneath: Callable[..., Any] | None, signature: inspect.Signature) -> Any:
        self.beneath.append(beneath)
        return _Forward(len(self.beneath) - 1, signature)

    def _outermost(self) -> "_Forward | None":
        """The patch's function, unless something has wrapped it since."""
        function = getattr(self.model.forward, "__func__", None)
        is_active = isinstance(function, _Forward) and function.index >= self.retired
        return function if is_active else None

    def replicate(self) -> Any:
        """`nn.DataParallel` copies attributes, which would send every replica to this model."""
        if self.beneath != [None] or self._outermost() is None:
            raise ValueError(
                "nn.DataParallel cannot replicate a patched model whose forward is also wrapped "
                "by something else; use DistributedDataParallel (torchrun)"
            )
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        del replica.forward, vars(replica)[_NAME]
        self.install(replica)
        self.used = vars(replica)[_NAME].warned = True  # Replicas last for one call.
        return replica

    def cross_entropy(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.used = True
        return fused_cross_entropy(*args, **kwargs)

    def warn_if_unused(self, reason: str) -> None:
        if not (self.used or self.warned):
            self.warned = True
            name = type(self.model).__name__
            warnings.warn(f"crossent.hf.patch has no effect on {name}: {reason}", stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.model, self.beneath, self.retired)


def _restored(model: Any, beneath: list[Any], retired: int) -> Patch:
    """Pickle stores a method as a name, which it next looks up on the half-built `model`."""
    patch = vars(model)[_NAME] = Patch(model)  # before `forward`, for the next pickle too
    patch.beneath, patch.retired = beneath, retired
    if retired < len(beneath):
        function = _Forward(retired, inspect.signature(model.forward))
        vars(model)["forward"] = MethodType(function, model)
    return patch


class _Forward:
    """The function of a patched model's `forward`."""

    # In slots, since `functools.wraps` would copy them to wrappers that they do not describe.
    __slots__ = ("__signature__", "__wrapped__", "index", "labels_position")
    __name__ = "forward"

    def __init__(self, index: int, signature: inspect.Signature) -> None:
        self.index, names = index, list(signature.parameters)
        self.labels_position = names.index("labels") if "labels" in names else None
        # `generate` and `Trainer` read the signature.
        model = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = signature.replace(parameters=[model, *signature.parameters.values()])

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch: Patch | None = model.__dict__.get(_NAME)
        known = patch is not None and self.index < len(patch.beneath)
        forward = patch.beneath[self.index] if patch is not None and known else None
        if forward is None:
            forward = partial(type(model).forward, model)
        if patch is None or not known or self.index < patch.retired:
            return forward(*args, **kwargs)
        if patch.running:
            raise RuntimeError("a patched model that skips its logits takes one call at a time")

        skip_logits, smoothing = kwargs.pop("skip_logits", False), kwargs.pop(SMOOTHING, None)
        has_loss = smoothing is not None or self._has_labels(args, kwargs)
        if not (has_loss and (model.training or skip_logits)):
            if not torch.compiler.is_compiling() and model.training and torch.is_grad_enabled():
                patch.warn_if_unused("it is trained without labels=, so its logits are stored")
            return forward(*args, **kwargs)
        patch.running = True
        try:
            return fused_call(model, forward, args, kwargs, smoothing, patch.cross_entropy)
        finally:
            patch.running = False

    def _has_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.labels_position is not None and self.labels_position < len(args):
            return args[self.labels_position] is not None
        return kwargs.get("labels") is not None


class PatchedForward:
    """The patch in a model that version 0.1.0 pickled. A call puts a `Patch` in its place."""

    __name__ = "forward"
    model: Any
    previous: Callable[..., Any] | None
    active: bool

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.previous or partial(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self.__wrapped__(*args, **kwargs)
        Patch.install(self.model)
        return self.model.forward(*args, **kwargs)

    def replicate(self) -> Any:
        Patch.install(self.model)
        return self.model._replicate_for_data_parallel()

    def detach(self) -> None:
        """If something has wrapped it, it stays and passes calls on."""
        attributes, self.active = vars(self.model), False
        del attributes["_crossent_forward"], attributes["_replicate_for_data_parallel"]
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes |= {} if self.previous is None else {"forward": self.previous}
