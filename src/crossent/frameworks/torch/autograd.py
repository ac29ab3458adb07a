"""Kernels as nodes of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent.arguments.recipe import Recipe
from crossent.arrays import leaders
from crossent.formulas.layers import PACKED, ROW_COUNT, USED_ONCE
from crossent.formulas.operands import LOGITS, Array, Kind, Operand, Values
from crossent.formulas.picks import OF_OTHERS
from crossent.frameworks.torch import back_ends, devices, modes, standard
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.stages import Kernel, Results


class Differentiable:
    """A `Kernel` whose results have derivatives by the inputs `tracked`."""

    def __init__(
        self,
        recipe: Recipe,
        wanted: tuple[Operand, ...],
        inputs: Values,
        tracked: tuple[Operand, ...],
    ) -> None:
        self.tracked, self.settings = tracked, recipe.linear
        self.gradients = tuple(operand.gradient for operand in tracked)
        self.measures = recipe.measures
        self.tensors = [operand for operand, value in inputs.items() if isinstance(value, Tensor)]
        self.numbers = {o: value for o, value in inputs.items() if o not in self.tensors}
        kept = _kept(recipe, inputs, tracked)
        has_logits = any(one is not ROW_COUNT for one in kept)
        self.is_early = not has_logits and _forms_gradients_early(recipe, inputs, tracked)
        self.spends = PACKED in kept and not modes.is_traced()
        self.seed: Results = {wanted[0].gradient: 1.0} if self.is_early else {}
        if self.spends:
            self.seed[USED_ONCE] = self.numbers[USED_ONCE] = 1
        self.types = [inputs[operand].dtype for operand in tracked]
        extra: tuple[Operand, ...] = self.gradients
        if not self.is_early:
            extra = *worth_saving(self.measures, (*inputs,), tracked), *kept
        self.saved = self.tensors if self.is_early else [*self.tensors, *extra]
        settings = recipe.linear and recipe.linear._replace(unrounded=self.is_early)
        asked = tuple(dict.fromkeys((*wanted, *extra)))
        self.forward = back_ends.kernel_for(asked, {**inputs, **self.seed}, settings)

        self._given = [*self.saved, *(measure.gradient for measure in self.measures)]
        self.is_one_kernel = all(
            one.leads or one.kind is Kind.LAYER or one in OF_OTHERS for one in tracked
        )
        self._kernels: dict[Any, Kernel] = {}

    def __call__(self, inputs: Values, out: Array) -> Results:
        known = {**inputs, **self.seed}
        _apply(self, known, *map(known.get, self.tracked))
        return known

    def backward(self, saved: Sequence[Tensor], upstream: Sequence[Any]) -> list[Any]:
        """A pass that just runs, on plain tensors. Like the forward one, it is planned once."""
        tensors = (*saved, *upstream)
        inputs = {o: one for o, one in zip(self._given, tensors, strict=True) if one is not None}
        inputs |= self.numbers
        # Hooks may have changed what was saved.
        key = tuple(
            [one if one is None else (one.dtype, one.shape, one.stride()) for one in tensors]
        )
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = back_ends.kernel_for(self.gradients, inputs, self.settings)
            self._kernels[key] = kernel
        return [*map(kernel(inputs, None).get, self.gradients)]

    def any_backward(
        self, tensors: Sequence[Tensor], gradients: Sequence[Any], again: bool
    ) -> list[Any]:
        """With `again`, it will be differentiated, which must pass through the statistics."""
        saved = dict(zip(self.saved, tensors, strict=False))
        inputs = {operand: saved.pop(operand) for operand in self.tensors} | self.numbers
        upstream = {
            m: _dense(one)
            for m, one in zip(self.measures, gradients, strict=True)
            if one is not None
        }
        back_end = standard if again else back_ends.choose({**inputs, **upstream})

        def run(wanted: tuple[Operand, ...], given: Values) -> Results:
            return back_ends.kernel_for(wanted, given, self.settings, back_end=back_end)(
                given, None
            )

        found = pull_back(ARRAYS, run, inputs, {} if again else saved, upstream, self.tracked)
        return [*map(found.get, self.tracked)]


def _kept(recipe: Recipe, inputs: Values, tracked: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """Per-token results keep no logits: a loop over slices of a batch would hold them all."""
    if recipe.linear is None:
        return ()
    is_scalar = recipe.results[0].kind is Kind.SCALAR
    by_layer = any(operand.kind is Kind.LAYER for operand in tracked)
    if not modes.is_traced():  # An operator that is recorded may not change its inputs.
        inputs = {**inputs, USED_ONCE: 1}
    return devices.worth_keeping(inputs, recipe.linear, with_logits=is_scalar and by_layer)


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
    # float16 lacks the range for a gradient that is scaled afterwards.
    is_useful = tracked == (LOGITS,) and lead.dtype is not torch.float16
    return is_useful and devices.has_cpu_kernels(lead) and not modes.is_traced()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiable, known: Results, *tracked: Tensor) -> Any:
        """The results are added to `known`."""
        known |= call.forward(known, None)
        ctx.call, ctx.is_spent = call, False
        ctx.early = [*map(known.get, call.gradients)] if call.is_early else None
        ctx.save_for_backward(*map(known.get, call.saved))
        ctx.set_materialize_grads(False)
        return tuple(map(known.get, call.measures))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        call: Differentiable = ctx.call
        given = [one for one in upstream if one is not None]
        if not given:
            return (None,) * (2 + len(call.tracked))
        is_plain = modes.is_ordinary() and all(map(modes.is_plain, given))
        again = torch.is_grad_enabled() or any(map(modes.is_batched, given))
        again = again or (not is_plain and modes.is_transformed())
        if ctx.early is not None and not again:
            # They are handed over without a copy; a second backward pass recomputes them.
            early, ctx.early = ctx.early, None
            return None, None, *_scaled(early, call.types, _dense(given[0]), is_plain)
        saved = ctx.saved_tensors
        if ctx.is_spent:  # The first backward pass overwrote what was kept, so all is found again.
            return None, None, *call.any_backward(saved[: len(call.tensors)], upstream, again)
        ctx.is_spent = call.spends
        if call.is_one_kernel and is_plain and not again and all(map(modes.has_memory, saved)):
            return None, None, *call.backward(saved, upstream)
        return None, None, *call.any_backward(saved, upstream, again)


_apply = modes.direct_apply(_Function)


def _dense(gradient: Tensor) -> Tensor:
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if modes.is_lazy(gradient) else gradient


def _scaled(early: list[Tensor], types: list[Any], factor: Tensor, is_plain: bool) -> list[Tensor]:
    """Autograd rounds what is left of a layer's float32 sums to the types of its parts."""
    if not is_plain:
        return [gradient * factor for gradient in early]
    if factor.is_cpu:
        return early if factor.item() == 1.0 else [gradient.mul_(factor) for gradient in early]
    return [
        torch.mul(
            one, factor, out=one if one.dtype == dtype else torch.empty_like(one, dtype=dtype)
        )
        for one, dtype in zip(early, types, strict=True)
    ]
