"""Kernels as nodes of autograd's graph."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent.arguments.recipe import Recipe
from crossent.arrays import leaders
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import LOGITS, Array, Kind, Operand, Values
from crossent.formulas.picks import OF_OTHERS
from crossent.frameworks.torch import back_ends, devices, modes, standard
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.layouts import check_storage, describe
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.linear.saved import NOTHING, LinearKernel, Saved, hold
from crossent.kernels.linear.strategy import Strategies, Strategy
from crossent.kernels.stages import Kernel, Results, remember


def differentiable(
    recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, tracked: tuple[Operand, ...]
) -> Kernel:
    """A kernel whose results have derivatives by the inputs `tracked`."""
    back_end = back_ends.choose(inputs)
    if recipe.linear is None:
        # A scalar's gradient is formed in the forward pass, which spares a second read of the
        # logits. float16 lacks the range for a gradient that is scaled afterwards.
        lead, is_scalar = leaders(inputs)[0], wanted[0].kind is Kind.SCALAR
        is_early = is_scalar and tracked == (LOGITS,) and lead.dtype is not torch.float16
        is_early = is_early and devices.has_cpu_kernels(lead) and back_end is devices
        return _Call(back_end, recipe, wanted, inputs, tracked, Strategy(None, is_early)).run

    settings = recipe.linear._replace(may_overwrite=back_end is devices)
    gradients = (operand.gradient for operand in tracked if operand.kind is Kind.LAYER)
    plan = devices.plan_for((*wanted, *gradients), inputs, settings)
    strategy_for, calls = Strategies(plan, inputs, tracked).for_rows, dict[int, _Call]()

    def run(inputs: Values, out: Array) -> Results:
        strategy = strategy_for(math.prod(inputs[LAYER.hidden].shape[:-1]))
        if (call := calls.get(id(strategy))) is None:
            call = calls[id(strategy)] = _Call(back_end, recipe, wanted, inputs, tracked, strategy)
        return call.run(inputs, out)

    return run


class _Call:
    """The two passes of one kind of call."""

    def __init__(
        self,
        back_end: Any,
        recipe: Recipe,
        wanted: tuple[Operand, ...],
        inputs: Values,
        tracked: tuple[Operand, ...],
        strategy: Strategy,
    ) -> None:
        self.tracked, self.strategy, self.measures = tracked, strategy, recipe.measures
        self.gradients: tuple[Operand, ...] = tuple(operand.gradient for operand in tracked)
        self.types = [inputs[operand].dtype for operand in tracked]
        self.tensors = [operand for operand, value in inputs.items() if isinstance(value, Tensor)]
        self.numbers = [operand for operand in inputs if operand not in self.tensors]
        self.lead = self.tensors.index(next(operand for operand in inputs if operand.leads))

        self.seed: Results = {}
        if strategy.gradients_in_forward:
            self.seed[wanted[0].gradient], extra, self.saved = 1.0, self.gradients, self.tensors
        else:
            extra = worth_saving(self.measures, (*inputs,), tracked)
            self.saved = [*self.tensors, *extra]
        asked = tuple(dict.fromkeys((*wanted, *extra)))
        self.forward = back_ends.pass_for(
            back_end, asked, {**inputs, **self.seed}, strategy.settings
        )

        settings = strategy.settings
        self.keeps_logits = bool(settings and settings.keeps)
        self.overwrites_logits = bool(settings and settings.keeps and settings.may_overwrite)
        self.plain_settings = settings and settings._replace(keeps="", unrounded=False)
        self.settings = settings if self.keeps_logits else self.plain_settings
        self._given = [*self.saved, *(measure.gradient for measure in self.measures)]
        self.is_one_kernel = all(
            one.leads or one.kind is Kind.LAYER or one in OF_OTHERS for one in tracked
        )
        self._kernels: dict[Any, LinearKernel] = {}

    def run(self, inputs: Values, out: Array) -> Results:
        known = {**inputs, **self.seed}
        _apply(self, known, *map(known.get, self.tracked))
        return known

    def backward(
        self, tensors: Sequence[Any], numbers: Values, kept: Saved, upstream: Sequence[Any]
    ) -> list[Any] | None:
        """A pass that just runs, planned once. None unless all its tensors are plain."""
        tensors = (*tensors, *upstream)
        # Hooks may have changed what was saved.
        layouts = describe(tensors, tensors[self.lead])
        of_kept = [] if kept.logits is None else describe(kept[:-1], kept.logits)
        if layouts is None or of_kept is None:
            return None
        inputs = {o: one for o, one in zip(self._given, tensors, strict=True) if one is not None}
        inputs |= numbers
        if (kernel := self._kernels.get(key := (*layouts, *of_kept))) is None:
            kernel = back_ends.pass_for(devices, self.gradients, inputs, self.settings)
            remember(self._kernels, key, kernel)
        return [*map(kernel(inputs, kept)[0].get, self.gradients)]

    def any_backward(
        self,
        tensors: Sequence[Any],
        numbers: Values,
        kept: Saved,
        gradients: Sequence[Any],
        *,
        again: bool,
    ) -> list[Any]:
        """With `again`, it will be differentiated, which must pass through the statistics."""
        check_storage((*tensors, *kept, *(() if again else gradients)))
        saved = dict(zip(self.saved, map(_dense, tensors), strict=False))
        inputs = {operand: saved.pop(operand) for operand in self.tensors} | {**numbers}
        pairs = zip(self.measures, map(_dense, gradients), strict=True)
        upstream = {measure: one for measure, one in pairs if one is not None}
        back_end = standard if again else back_ends.choose({**inputs, **upstream})
        kept = Saved._make((*map(_dense, kept[:-1]), kept.row_count))

        def run(wanted: tuple[Operand, ...], given: Values) -> Results:
            is_by_layer = any(result.kind is Kind.LAYER for result in wanted)
            has_logits = is_by_layer and kept.logits is not None
            settings = self.settings if has_logits else self.plain_settings
            kernel = back_ends.pass_for(back_end, wanted, given, settings)
            return kernel(given, kept if is_by_layer else NOTHING)[0]

        found = pull_back(ARRAYS, run, inputs, {} if again else saved, upstream, self.tracked)
        return [*map(found.get, self.tracked)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, known: Results, *tracked: Tensor) -> Any:
        """The results are added to `known`."""
        results, kept = call.forward(known, NOTHING)
        known |= results
        tensors = [*map(known.get, call.saved)]
        if call.strategy.is_optional:
            # A checkpoint's second run may keep none, and so autograd must not see these.
            hold(kept)
        elif call.keeps_logits:
            tensors += kept[:-1]
            kept = Saved(row_count=kept.row_count)
        ctx.call, ctx.kept = call, kept
        ctx.numbers = [*map(known.get, call.numbers)]
        ctx.early = [*map(known.get, call.gradients)] if call.seed else None
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(map(known.get, call.measures))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        given = [one for one in upstream if one is not None]
        if not given:
            return (None,) * (2 + len(call.tracked))
        is_plain = modes.is_ordinary() and all(map(modes.is_plain, given))
        again = torch.is_grad_enabled() or any(map(modes.is_batched, given))
        again = again or (not is_plain and modes.is_transformed())
        if ctx.early is not None and not again:
            # They are handed over without a copy; a second backward pass recomputes them.
            early, ctx.early = ctx.early, None
            return None, None, *_scaled(early, call.types, given[0], is_plain)

        tensors, numbers = ctx.saved_tensors, dict(zip(call.numbers, ctx.numbers, strict=True))
        if (kept := ctx.kept) is None:  # An earlier pass overwrote the logits. All is found anew.
            tensors, kept, is_plain = tensors[: len(call.tensors)], NOTHING, False
        elif len(tensors) > (count := len(call.saved)):
            tensors, kept = tensors[:count], Saved._make((*tensors[count:], kept.row_count))
        if call.overwrites_logits:
            ctx.kept = None
        found = None
        if call.is_one_kernel and is_plain and not again:
            found = call.backward(tensors, numbers, kept, upstream)
        found = found or call.any_backward(tensors, numbers, kept, upstream, again=again)
        return None, None, *found


_apply = modes.direct_apply(_Function)


def _dense(tensor: Any) -> Any:
    """With its values in its memory."""
    if tensor is None:
        return None
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.clone() if modes.is_lazy(tensor) else tensor


def _scaled(early: list[Tensor], types: list[Any], factor: Tensor, is_plain: bool) -> list[Tensor]:
    """What is left of a layer's float32 sums is rounded to the types of its parts."""
    if not is_plain:
        return [gradient * _dense(factor) for gradient in early]
    is_one, found = factor.is_cpu and factor.item() == 1.0, []
    for gradient, dtype in zip(early, types, strict=True):
        if not factor.is_cpu:
            out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            found.append(torch.mul(gradient, factor, out=out))
            continue
        scaled = gradient if is_one else gradient.mul_(factor)
        # Autograd would round it too, but into small pages.
        is_rounded = scaled.dtype == dtype
        found.append(scaled if is_rounded else ARRAYS.empty(scaled.shape, dtype).copy_(scaled))
    return found
