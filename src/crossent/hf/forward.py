"""Attaches the patch to a model, in such a way that every copy of the model gets its own.

`model.forward` becomes an ordinary bound method, whose function is a `_Forward`. `copy.deepcopy`
and Accelerate bind that same function to other models, so it holds no model itself. It looks up
the `Patch` of whichever model it is called on.

Stored models name this module, `_restored`, `PatchedForward` and both `replicate` methods in their
pickles, so none of those may be renamed or moved.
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
from crossent.hf.overrides import attribute_replaced

_PATCH_ATTRIBUTE = "_crossent_patch"


class Patch:
    """The state of one model's patch.

    A model can hold several of the patch's `_Forward` functions. If another library wraps one,
    `unpatch` cannot take it out, so it stays behind, disabled, and the next `patch` adds another.

    Attributes:
        model: The patched model.
        inner_forwards: For each `_Forward`, oldest first, the `forward` that it calls. None stands
            for that of the model's class.
        disabled_count: How many of the oldest `_Forward` functions only pass calls on.
        running: Whether a call that skips the logits is under way.
        used: Whether the fused loss has run since this was last cleared.
        warned: Whether the user has been told that the patch has no effect.
    """

    def __init__(self, model: Any) -> None:
        # This import is late because `Trainer` takes seconds to load, and `crossent lm`, which
        # imports this package, does not need it.
        from crossent.hf.trainer import wrap_trainer

        wrap_trainer(Patch.of)
        self.model = model
        self.inner_forwards: list[Callable[..., Any] | None] = []
        self.disabled_count = 0
        self.running = self.used = self.warned = False

    @staticmethod
    def of(model: Any) -> "Patch | None":
        """The model's patch, or None if it has none that is in force."""
        patch: Patch | None = vars(model).get(_PATCH_ATTRIBUTE)
        if patch is None or patch.disabled_count >= len(patch.inner_forwards):
            return None
        return patch

    @classmethod
    def suspended(cls, model: Any) -> AbstractContextManager[None]:
        """Make the model act as if it were not patched, inside the block."""
        patch = cls.of(model)
        if patch is None:
            return nullcontext()
        return attribute_replaced(patch, "disabled_count", len(patch.inner_forwards))

    @classmethod
    def install(cls, model: Any) -> None:
        cls.remove(model)
        attributes = vars(model)
        signature = inspect.signature(model.forward)
        patch = attributes[_PATCH_ATTRIBUTE] = attributes.get(_PATCH_ATTRIBUTE) or cls(model)

        # Accelerate takes off mixed precision by following `__wrapped__` to its end. So a second
        # function waits there, which patches the `forward` that has no mixed precision.
        full_precision = attributes.get("_original_forward")
        unwrapped = None if full_precision is None else patch._wrap(full_precision, signature)
        function = patch._wrap(attributes.pop("forward", None), signature)
        if unwrapped is not None:
            function.__wrapped__ = unwrapped
        model.forward = MethodType(function, model)
        model._replicate_for_data_parallel = patch.replicate

    @classmethod
    def remove(cls, model: Any) -> None:
        if (old_patch := vars(model).get("_crossent_forward")) is not None:
            old_patch.detach()  # It is a `PatchedForward`, from a pickle of version 0.1.0.
        if (patch := cls.of(model)) is None:
            return
        del model._replicate_for_data_parallel
        if (function := patch._outermost()) is not None:
            del model.forward
            if (previous := patch.inner_forwards[function.index]) is not None:
                model.forward = previous
            del patch.inner_forwards[patch.disabled_count :]
        # Any functions that are left lie inside other wrappers, and can only be disabled.
        patch.disabled_count = len(patch.inner_forwards)
        if not patch.inner_forwards:
            delattr(model, _PATCH_ATTRIBUTE)

    def _wrap(self, inner: Callable[..., Any] | None, signature: inspect.Signature) -> Any:
        """Make a new `_Forward`, which calls `inner`."""
        self.inner_forwards.append(inner)
        return _Forward(len(self.inner_forwards) - 1, signature)

    def _outermost(self) -> "_Forward | None":
        """The patch's function if it is still `model.forward`, or None if it has been wrapped."""
        function = getattr(self.model.forward, "__func__", None)
        is_enabled = isinstance(function, _Forward) and function.index >= self.disabled_count
        return function if is_enabled else None

    def replicate(self) -> Any:
        """Make a replica with a patch of its own, for `nn.DataParallel`.

        PyTorch would copy the bound `forward`, which would send every replica to this model.
        """
        if self.inner_forwards != [None] or self._outermost() is None:
            raise ValueError(
                "nn.DataParallel cannot replicate a patched model whose forward is also wrapped "
                "by something else; use DistributedDataParallel (torchrun)"
            )
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        del replica.forward, vars(replica)[_PATCH_ATTRIBUTE]
        self.install(replica)
        # A replica lasts for one call, so it can neither report its use nor warn only once.
        self.used = True
        vars(replica)[_PATCH_ATTRIBUTE].warned = True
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
        return _restored, (self.model, self.inner_forwards, self.disabled_count)


def _restored(model: Any, inner_forwards: list[Any], disabled_count: int) -> Patch:
    """Rebuild a pickled or copied patch, on a model whose attributes are not yet restored.

    Pickle stores the bound `forward` as a name, and looks that up on `model` after this call. So
    the patched method must be in place by then. For the same reason the patch is set before
    `forward`: attributes are pickled in their order, and the model may be pickled again.
    """
    patch = vars(model)[_PATCH_ATTRIBUTE] = Patch(model)
    patch.inner_forwards, patch.disabled_count = inner_forwards, disabled_count
    if disabled_count < len(inner_forwards):
        function = _Forward(disabled_count, inspect.signature(model.forward))
        vars(model)["forward"] = MethodType(function, model)
    return patch


class _Forward:
    """The function of a patched model's `forward`. `index` is its place in `inner_forwards`."""

    # `functools.wraps` copies an object's `__dict__` to its wrapper. Slots keep these attributes
    # off other libraries' wrappers, which they would not describe.
    __slots__ = ("__signature__", "__wrapped__", "index", "labels_position")
    __name__ = "forward"

    def __init__(self, index: int, signature: inspect.Signature) -> None:
        self.index = index
        names = list(signature.parameters)
        self.labels_position = names.index("labels") if "labels" in names else None
        # `generate` and `Trainer` read the signature, so it must be that of the model's own method.
        model = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = signature.replace(parameters=[model, *signature.parameters.values()])

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch: Patch | None = model.__dict__.get(_PATCH_ATTRIBUTE)
        if patch is None or self.index >= len(patch.inner_forwards):
            # The caller has kept this method from before `unpatch`.
            return type(model).forward(model, *args, **kwargs)
        forward = patch.inner_forwards[self.index]
        if forward is None:
            forward = partial(type(model).forward, model)
        if self.index < patch.disabled_count:
            return forward(*args, **kwargs)
        if patch.running:
            raise RuntimeError("a patched model that skips its logits takes one call at a time")

        skip_logits = kwargs.pop("skip_logits", False)
        smoothing = kwargs.pop(SMOOTHING, None)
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
    """The patch in a model that version 0.1.0 pickled. Its first call installs a `Patch`.

    Only unpickling makes one, and sets these attributes.
    """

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
        """Take this off the model. If something has wrapped it, it stays and passes calls on."""
        self.active = False
        attributes = vars(self.model)
        del attributes["_crossent_forward"], attributes["_replicate_for_data_parallel"]
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.previous is not None:
                attributes["forward"] = self.previous
