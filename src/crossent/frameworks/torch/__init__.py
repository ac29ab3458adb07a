"""PyTorch tensors: tuned kernels behind autograd.

Forward mode, `torch.func` and second derivatives take the portable path, which PyTorch can
differentiate by itself.
"""

from collections.abc import Callable
from typing import Any

import torch

from crossent.core.derivatives import check_differentiable
from crossent.core.objective import Objective, kernel_upstream
from crossent.core.tile import Array, Named, Task
from crossent.core.tiling import LinearSettings, Shard
from crossent.frameworks.torch import autograd, devices, ops
from crossent.frameworks.torch.arrays import ARRAYS, TorchArrays, is_traced, is_transformed
from crossent.frameworks.torch.group import find_shard, is_dtensor, unwrap_dtensors, wrap_like
from crossent.kernels.linear.device import LAYER_INPUTS


def _tracked(inputs: Named) -> tuple[str, ...]:
    """The inputs whose gradients autograd will ask for."""
    if not torch.is_grad_enabled():
        return ()
    return tuple(
        [name for name, v in inputs.items() if isinstance(v, torch.Tensor) and v.requires_grad]
    )


class _Torch(TorchArrays):
    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return (ARRAYS if is_transformed() else ops).run(inputs, task, out)

    def measure(self, inputs: Named, measures: tuple[str, ...]) -> Named:
        if is_transformed() or not _tracked(inputs):
            return self.run(inputs, Task(measures))
        if "p" in inputs:
            return ARRAYS.run(inputs, Task(measures))
        return dict(zip(measures, autograd.apply(autograd.Measure, inputs, measures), strict=True))

    def loss(self, inputs: Named, objective: Objective) -> Array:
        # Forming the gradient now spares a second read of the logits. A 16-bit one could not
        # be scaled afterwards without losing digits.
        logits, eager = inputs["logits"], not (is_traced() or is_transformed())
        fusible = eager and devices.has_cpu_kernels(logits) and logits.dtype.itemsize >= 4
        if fusible and objective.axis is None and _tracked(inputs) == ("logits",):
            upstream = kernel_upstream(self, objective.upstream(), inputs)
            if not _tracked(upstream):
                return _loss_with_gradients(inputs, upstream, None, ("logits",), objective.loss)
        return super().loss(inputs, objective)

    def fill(self, inputs: Named, formula: str, out: Array = None) -> Array:
        if is_transformed() or not _tracked(inputs):
            return super().fill(inputs, formula, out)
        if out is not None:
            raise ValueError("out= cannot be differentiated; leave it out, or use torch.no_grad()")
        return autograd.apply(autograd.Fill, inputs, (formula,))

    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        back_end = ARRAYS if is_transformed() else ops
        return back_end.run_linear(inputs, measures, gradients, _autocast(inputs, settings))

    def measure_linear(
        self, inputs: Named, measures: tuple[str, ...], settings: LinearSettings
    ) -> Named:
        if is_transformed() or not _tracked(inputs):
            return self.run_linear(inputs, measures, (), settings)
        check_differentiable(_tracked(inputs), LAYER_INPUTS)
        results = autograd.apply(autograd.Measure, inputs, measures, _autocast(inputs, settings))
        return dict(zip(measures, results, strict=True))

    def linear_loss(
        self,
        inputs: Named,
        upstream: Named,
        settings: LinearSettings,
        loss: Callable[[Named], Array],
    ) -> Array:
        gradients = _tracked(inputs)
        if is_transformed() or not gradients or _tracked(upstream):
            return super().linear_loss(inputs, upstream, settings, loss)
        check_differentiable(gradients, LAYER_INPUTS)
        settings = _autocast(inputs, settings)
        early = gradients if devices.has_room_for_rows(inputs["hidden"], settings) else ()
        return _loss_with_gradients(inputs, upstream, settings, early, loss)

    def shard(self, group: Any, inputs: Named, replicated: tuple[Any, ...]) -> Shard:
        if any(is_dtensor(value) for value in replicated):
            raise ValueError("targets and weights must be plain tensors, the same on every rank")
        if any(is_dtensor(value) for value in inputs.values()):
            group = unwrap_dtensors(inputs, group)
        if group is None:
            return super().shard(None, inputs, replicated)
        batch = [self.asarray(value, inputs["hidden"]) for value in replicated if value is not None]
        shard: Shard = find_shard(group, inputs, batch)
        return shard

    def placed_like(self, gradient: Array, given: Any) -> Array:
        return wrap_like(gradient, given) if is_dtensor(given) else gradient

    def total(self, values: Array, axis: int | None = None) -> Array:
        if not values.is_cpu or is_transformed():
            return super().total(values, axis)
        values = values.float() if values.dtype == torch.bfloat16 else values
        if _tracked({"values": values}):
            return autograd.Total.apply(values, axis)  # type: ignore[no-untyped-call]
        return torch.ops.crossent.total(values.detach(), axis)

    def check_writable(self, out: Array, logits: Array) -> None:
        if not isinstance(out, torch.Tensor) or out.device != logits.device:
            raise ValueError(f"out must be a tensor on {logits.device}, like the logits")
        if any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
            raise ValueError("out is an expanded tensor, whose elements share memory")


def _loss_with_gradients(
    inputs: Named,
    upstream: Named,
    settings: LinearSettings | None,
    early: tuple[str, ...],
    loss: Callable[[Named], Array],
) -> Array:
    measures = tuple([name[2:] for name in upstream])
    zero, *results = autograd.apply(autograd.Loss, inputs | upstream, measures, settings, early)
    return loss(dict(zip(measures, results, strict=True))) + zero


def _autocast(inputs: Named, settings: LinearSettings) -> LinearSettings:
    """Autocast's type is noted now, as it may be off by the backward pass."""
    device = inputs["hidden"].device.type
    if device == "cuda" and torch.is_autocast_enabled(device):
        return LinearSettings(settings.shard, settings.workspace, torch.get_autocast_dtype(device))
    return settings


TORCH = _Torch()
