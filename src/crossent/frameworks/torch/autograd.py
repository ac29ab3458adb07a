"""Backward passes for the operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from crossent.core.derivatives import Run, pull_back, pull_back_fill
from crossent.core.measures import statistics_for_gradient
from crossent.core.tile import Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks.torch import ops
from crossent.frameworks.torch.arrays import ARRAYS, is_transformed


class Call(NamedTuple):
    """What a `Function` is given besides its tensors."""

    names: tuple[str, ...]
    """Of the tensors."""
    numbers: Named
    results: tuple[str, ...]
    settings: LinearSettings | None = None
    early: tuple[str, ...] = ()
    """The gradients that a loss forms in its forward pass."""

    def inputs(self, tensors: tuple[Tensor, ...]) -> Named:
        return dict(zip(self.names, tensors, strict=False)) | self.numbers


def apply(function: Any, inputs: Named, *details: Any) -> Any:
    tensors: Named = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            # torch.compile cannot trace a Function that is given one tensor twice.
            repeated = any(value is earlier for earlier in tensors.values())
            tensors[name] = value.view_as(value) if repeated else value
    numbers = {name: value for name, value in inputs.items() if name not in tensors}
    return function.apply(Call(tuple(tensors), numbers, *details), *tensors.values())


def _forward(ctx: Any, call: Call, tensors: tuple[Tensor, ...]) -> Named:
    """Run the call. Keep its inputs, and the statistics that spare the backward pass a sweep."""
    inputs, statistics = call.inputs(tensors), statistics_for_gradient(call.results)
    if call.settings is not None:
        measures = (*call.results, *statistics)
        results = ops.run_linear(inputs, measures, call.early, call.settings, unrounded=True)
    elif call.early:
        results, statistics = ops.run(inputs, Task(call.results, "logits_gradient")), ()
        results["logits_gradient"] = results["out"]
    else:
        results = ops.run(inputs, Task((*call.results, *statistics)))
    ctx.call, ctx.statistics = call, statistics
    ctx.save_for_backward(*tensors, *[results[name] for name in statistics])
    ctx.set_materialize_grads(False)
    return results


def _backward(ctx: Any, inputs: Named, statistics: Named, upstream: Named) -> Named:
    wanted, back_end = _wanted(ctx), ARRAYS if _differentiated_again(*upstream.values()) else ops
    if back_end is ops:  # A second derivative has to pass through the statistics.
        inputs = inputs | statistics
    if ctx.call.settings is None:
        return pull_back(back_end.run, inputs, upstream, wanted)
    inputs = inputs | {f"d_{name}": value for name, value in upstream.items()}
    results = back_end.run_linear(inputs, (), wanted, ctx.call.settings)
    return {name: results[f"{name}_gradient"] for name in wanted}


def _restore(ctx: Any) -> tuple[Named, Named]:
    """Once a backward pass: activation checkpointing gives out saved tensors only once."""
    saved = ctx.saved_tensors
    return ctx.call.inputs(saved), dict(
        zip(ctx.statistics, saved[len(ctx.call.names) :], strict=True)
    )


def _wanted(ctx: Any) -> tuple[str, ...]:
    needs = ctx.needs_input_grad[1:]
    return tuple([name for name, needed in zip(ctx.call.names, needs, strict=True) if needed])


def _ordered(ctx: Any, gradients: Named) -> tuple[Tensor | None, ...]:
    return None, *[gradients.get(name) for name in ctx.call.names]


def _differentiated_again(*upstream: Tensor) -> bool:
    """Whether the backward pass must itself be differentiable, or runs under `vmap`."""
    if torch.compiler.is_compiling():
        return False
    batched = any(torch._C._functorch.is_legacy_batchedtensor(value) for value in upstream)
    return torch.is_grad_enabled() or is_transformed() or batched


class Measure(Function):
    """Measures of logits, or of a linear layer's if the call has `settings`."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _forward(ctx, call, tensors)
        return tuple([results[name] for name in call.results])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.call.results, gradients, strict=True)
        upstream = {name: value for name, value in pairs if value is not None and name != "argmax"}
        return _ordered(ctx, _backward(ctx, *_restore(ctx), upstream) if upstream else {})


class Fill(Function):
    """`softmax` or `log_softmax`."""

    @staticmethod
    def forward(ctx: Any, call: Call, logits: Tensor) -> Tensor:
        filled: Tensor = ops.run(call.inputs((logits,)), Task(fill=call.results[0]))["out"]
        ctx.call = call
        ctx.save_for_backward(logits, filled if call.results[0] == "softmax" else None)
        return filled

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        logits, probabilities = ctx.saved_tensors
        run: Run = ARRAYS.run if _differentiated_again(upstream) else ops.run
        return None, pull_back_fill(
            run, ARRAYS.xp, ctx.call.inputs((logits,)), probabilities, upstream
        )


class Loss(Function):
    """As `Measure`, for a loss whose upstream gradients are known up to a factor.

    The first result is a zero that the caller adds to the loss, so its gradient is that factor.
    The measures that follow carry no gradient.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _forward(ctx, call, tensors)
        ctx.early = {name: results[f"{name}_gradient"] for name in call.early}
        measures = [results[name] for name in call.results]
        ctx.mark_non_differentiable(*measures)
        return measures[0].new_zeros(()), *measures

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
        if factor is None:
            return _ordered(ctx, {})
        inputs, statistics = _restore(ctx)
        if not ctx.early or _differentiated_again(factor):
            rows = inputs["logits" if ctx.call.settings is None else "hidden"].shape[:-1]
            upstream = {
                name: (factor * inputs[f"d_{name}"]).expand(rows) for name in ctx.call.results
            }
            return _ordered(ctx, _backward(ctx, inputs, statistics, upstream))
        if torch.compiler.is_compiling():
            scaled = {
                name: (early * factor).to(inputs[name].dtype) for name, early in ctx.early.items()
            }
            return _ordered(ctx, scaled)
        # Hand the gradients over without a copy; a second backward pass recomputes them.
        gradients, ctx.early = ctx.early, {}
        for name, early in gradients.items():
            if not factor.is_cpu or factor != 1:
                early.mul_(factor)
            gradients[name] = early.to(inputs[name].dtype)
        return _ordered(ctx, gradients)


class Total(Function):
    """A float64 sum on the CPU that does not depend on the thread count."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, axis: int | None) -> Tensor:
        ctx.shape, ctx.dtype, ctx.axis = values.shape, values.dtype, axis
        total: Tensor = torch.ops.crossent.total(values.detach(), axis)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        upstream = upstream if ctx.axis is None else upstream.unsqueeze(ctx.axis)
        return upstream.to(ctx.dtype).expand(ctx.shape), None
