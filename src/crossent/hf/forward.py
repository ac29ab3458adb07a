"""The `forward` of a patched model."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from crossent.hf.deferred import DeferredLogits, logits_deferred
from crossent.hf.head import NotFusable
from crossent.hf.loss import check_loss, fused_loss
from crossent.hf.standins import shadowed


class PatchedForward:
    """An object and not a closure, so that a copied or unpickled model gets one of its own."""

    __name__ = "forward"

    def __init__(self, model: Any, previous: Callable[..., Any] | None) -> None:
        self.model, self.active = model, True
        # A `forward` that was set on the instance, as Accelerate's hooks are.
        self.previous = previous
        names = list(inspect.signature(self.__wrapped__).parameters)
        self.labels_position = names.index("labels") if "labels" in names else None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own `forward`. `generate` and `Trainer` find its signature here."""
        return self.previous or partial(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, forward = self.model, self.__wrapped__
        if not (self.active and model.training):
            return forward(*args, **kwargs)
        if model.__dict__.get("_loss_function") is fused_loss:
            raise RuntimeError("a patched model in training mode takes one call at a time")
        if not self._has_labels(args, kwargs):
            return forward(*args, **kwargs)
        try:
            check_loss(model)
            with logits_deferred(model), shadowed(model, "_loss_function", fused_loss):
                return _without_logits(forward(*args, **kwargs))
        except NotFusable as reason:
            raise ValueError(
                f"this patched {type(model).__name__} cannot be trained: {reason}. "
                "crossent.hf.unpatch(model) restores its own loss"
            ) from None

    def _has_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.labels_position is not None and self.labels_position < len(args):
            return args[self.labels_position] is not None
        return kwargs.get("labels") is not None

    def replicate(self) -> Any:
        """`nn.DataParallel` copies attributes, which would send every replica to this model."""
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        if self.previous is not None or replica.forward is not self:
            raise ValueError(
                "nn.DataParallel cannot replicate a patched model whose forward is also wrapped "
                "by something else; use DistributedDataParallel (torchrun)"
            )
        del replica.forward
        self.install(replica)
        return replica

    @classmethod
    def install(cls, model: Any) -> None:
        patched = cls(model, model.__dict__.get("forward"))
        model.forward = model._crossent_forward = patched
        model._replicate_for_data_parallel = patched.replicate

    @staticmethod
    def remove(model: Any) -> None:
        patched = model.__dict__.pop("_crossent_forward", None)
        if patched is None:
            return
        del model._replicate_for_data_parallel
        # If something has wrapped it since, as mixed precision does, it stays and passes calls on.
        patched.active = False
        if model.__dict__.get("forward") is patched:
            del model.forward
            if patched.previous is not None:
                model.forward = patched.previous


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple([None if isinstance(item, DeferredLogits) else item for item in output])
    if not isinstance(output, dict):
        return output
    kept = {name: item for name, item in output.items() if not isinstance(item, DeferredLogits)}
    return type(output)(**kept)
