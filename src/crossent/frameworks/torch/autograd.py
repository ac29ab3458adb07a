"""Kernels as nodes of autograd's graph."""

from typing import Any

import torch
from torch import Tensor

from crossent.arguments.recipe import Recipe
from crossent.arrays import leaders
from crossent.formulas.operands import LOGITS, Array, Holds, Kind, Operand, Values
from crossent.frameworks.torch import back_ends, devices, modes, standard
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.linear.tiling import LinearSettings
from crossent.kernels.stages import Results


class Differentiable:
    """A `Kernel` whose results have derivatives by the inputs `tracked`."""

    def __init__(
        self,
        recipe: Recipe,
        wanted: tuple[Operand, ...],
        inputs: Values,
        tracked: tuple[Operand, ...],
    ) -> None:
        self.wanted, self.tracked = wanted, tracked
        self.tensors = [operand for operand, value in inputs.items() if isinstance(value, Tensor)]
        self.numbers = {o: value for o, value in inputs.items() if o not in self.tensors}
        self.settings = settings = recipe.linear
        self.is_early = _forms_gradients_early(recipe, inputs, tracked)
        self.seed: Results = {}
        self.saved: tuple[Operand, ...] = ()
        if self.is_early:
            self.seed[wanted[0].gradient] = 1.0
            extra: tuple[Operand, ...] = tuple(operand.gradient for operand in tracked)
            settings = settings and settings._replace(unrounded=True)
        else:
            measures = tuple(result for result in wanted if result.holds is Holds.REAL)
            self.saved = worth_saving(measures, tuple(inputs), tracked)
            extra = tuple(operand for operand in self.saved if operand not in wanted)
        self.forward = back_ends.kernel_for((*wanted, *extra), {**inputs, **self.seed}, settings)

    def __call__(self, inputs: Values, out: Array) -> Results:
        found = _Function.apply(self, inputs, *[inputs[operand] for operand in self.tracked])  # type: ignore[no-untyped-call]
        return dict(zip(self.wanted, found, strict=True))


def _forms_gradients_early(recipe: Recipe, inputs: Values, tracked: tuple[Operand, ...]) -> bool:
    """A scalar's gradients are known up to a factor, so the forward pass can form them.

    That spares a second read of the logits, or a fourth matrix product.
    """
    lead = leaders(inputs)[0]
    if recipe.results[0].kind is not Kind.SCALAR:
        return False
    if recipe.linear is not None:
        by_layer = all(operand.kind is Kind.LAYER for operand in tracked)
        return by_layer and devices.has_room_for_rows(lead, recipe.linear)
    # A 16-bit gradient could not be scaled afterwards without losing digits.
    is_wide = lead.itemsize >= 4
    return (
        tracked == (LOGITS,) and is_wide and devices.has_cpu_kernels(lead) and not modes.is_traced()
    )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiable, inputs: Values, *tracked: Tensor) -> Any:
        results = call.forward({**inputs, **call.seed}, None)
        ctx.call, ctx.early = call, None
        if call.is_early:
            ctx.early = [(results[o.gradient], inputs[o].dtype) for o in call.tracked]
        ctx.save_for_backward(*[inputs[o] for o in call.tensors], *[results[o] for o in call.saved])
        ctx.set_materialize_grads(False)
        return tuple([results[result] for result in call.wanted])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Differentiable = ctx.call
        upstream = {
            result: _dense(gradient)
            for result, gradient in zip(call.wanted, gradients, strict=True)
            if gradient is not None and result.holds is Holds.REAL
        }
        if not upstream:
            return (None,) * (2 + len(call.tracked))
        again = torch.is_grad_enabled() or modes.is_transformed()
        again = again or any(map(modes.is_batched, upstream.values()))
        if ctx.early is not None and not again:
            # They are handed over without a copy; a second backward pass recomputes them.
            early, ctx.early = ctx.early, None
            return None, None, *_scaled(early, upstream[call.wanted[0]])

        tensors = iter(ctx.saved_tensors)
        inputs = {operand: next(tensors) for operand in call.tensors} | call.numbers
        # A second derivative has to pass through the statistics.
        saved = {} if again else dict(zip(call.saved, tensors, strict=True))
        back_end = standard if again else back_ends.choose({**inputs, **upstream})
        found = pull_back(
            ARRAYS, _run(back_end, call.settings), inputs, saved, upstream, call.tracked
        )
        return None, None, *map(found.get, call.tracked)


def _run(back_end: Any, settings: LinearSettings | None) -> Any:
    if settings is None:
        return back_end.run
    return lambda wanted, inputs: back_end.run_linear(wanted, inputs, settings)


def _dense(gradient: Tensor) -> Tensor:
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if modes.is_lazy(gradient) else gradient


def _scaled(early: list[tuple[Tensor, torch.dtype]], factor: Tensor) -> list[Tensor]:
    if modes.is_traced() or not modes.has_memory(factor):
        return [(gradient * factor).to(dtype) for gradient, dtype in early]
    if not factor.is_cpu or factor.item() != 1.0:
        for gradient, _ in early:
            gradient.mul_(factor)
    return [
        gradient if gradient.dtype == dtype else gradient.to(dtype) for gradient, dtype in early
    ]
