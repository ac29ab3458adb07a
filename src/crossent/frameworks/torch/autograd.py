"""Kernels as nodes of autograd's graph."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent.arguments.recipe import Recipe
from crossent.arrays import primary_inputs
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import LOGITS, Array, Kind, Operand, Values
from crossent.formulas.picks import OF_OTHERS
from crossent.frameworks.torch import back_ends, devices, modes, standard
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.layouts import check_storage, describe
from crossent.kernels.cache import remember
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.linear.saved import NOTHING, LinearKernel, Saved, hold
from crossent.kernels.linear.strategy import Strategies, Strategy
from crossent.kernels.stages import Kernel, Results


def differentiable(
    recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, tracked: tuple[Operand, ...]
) -> Kernel:
    """A kernel that records an autograd node. `tracked` are the inputs that require a gradient."""
    back_end = back_ends.choose(inputs)
    if recipe.linear is None:
        # A scalar's gradient is formed in the forward pass, which spares a second read of the
        # logits. float16 lacks the range for a gradient that is scaled afterwards.
        logits = primary_inputs(inputs)[0]
        in_forward = (
            wanted[0].kind is Kind.SCALAR
            and tracked == (LOGITS,)
            and logits.dtype is not torch.float16
            and devices.has_cpu_kernels(logits)
            and back_end is devices
        )
        return _ForwardAndBackward(
            back_end, recipe, wanted, inputs, tracked, Strategy(None, in_forward)
        ).run

    settings = recipe.linear._replace(may_overwrite=back_end is devices)
    gradients = (operand.gradient for operand in tracked if operand.kind is Kind.LAYER)
    plan = devices.plan_for((*wanted, *gradients), inputs, settings)
    strategy_for = Strategies(plan, inputs, tracked).for_rows
    calls: dict[int, _ForwardAndBackward] = {}

    def run(inputs: Values, out: Array) -> Results:
        strategy = strategy_for(math.prod(inputs[LAYER.hidden].shape[:-1]))
        if (call := calls.get(id(strategy))) is None:
            call = calls[id(strategy)] = _ForwardAndBackward(
                back_end, recipe, wanted, inputs, tracked, strategy
            )
        return call.run(inputs, out)

    return run


class _ForwardAndBackward:
    """The kernels of both passes of one kind of call, and what the first saves for the second."""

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
        self.primary = self.tensors.index(next(operand for operand in inputs if operand.is_primary))

        self.seed: Results = {}
        """The upstream gradient of 1 that a forward pass is given, if it forms the gradients."""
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
        self.keeps_logits = bool(settings and settings.saves)
        self.overwrites_logits = bool(settings and settings.saves and settings.may_overwrite)
        self.plain_settings = settings and settings._replace(saves="", keeps_float32_sums=False)
        self.settings = settings if self.keeps_logits else self.plain_settings
        self._given = [*self.saved, *(measure.gradient for measure in self.measures)]
        self.is_one_kernel = all(
            one.is_primary or one.kind is Kind.LAYER or one in OF_OTHERS for one in tracked
        )
        """Whether one kernel gives all the gradients. Those of weights take more."""
        self._kernels: dict[Any, LinearKernel] = {}

    def run(self, inputs: Values, out: Array) -> Results:
        known = {**inputs, **self.seed}
        _apply(self, known, *map(known.get, self.tracked))
        return known

    def backward(
        self, tensors: Sequence[Any], numbers: Values, layer_saved: Saved, upstream: Sequence[Any]
    ) -> list[Any] | None:
        """The usual backward pass, whose kernel is cached.

        It gives None unless all tensors are plain.
        """
        tensors = (*tensors, *upstream)
        # Hooks may have changed what was saved.
        layouts = describe(tensors, tensors[self.primary])
        saved_layouts = (
            [] if layer_saved.logits is None else describe(layer_saved[:-1], layer_saved.logits)
        )
        if layouts is None or saved_layouts is None:
            return None
        inputs = {o: one for o, one in zip(self._given, tensors, strict=True) if one is not None}
        inputs |= numbers
        if (kernel := self._kernels.get(key := (*layouts, *saved_layouts))) is None:
            kernel = back_ends.pass_for(devices, self.gradients, inputs, self.settings)
            remember(self._kernels, key, kernel)
        return [*map(kernel(inputs, layer_saved)[0].get, self.gradients)]

    def general_backward(
        self,
        tensors: Sequence[Any],
        numbers: Values,
        layer_saved: Saved,
        gradients: Sequence[Any],
        *,
        create_graph: bool,
    ) -> list[Any]:
        """The backward pass for any tensors, traced or not, and for any inputs.

        With `create_graph` it will itself be differentiated, so it computes the statistics anew and
        does not take them as saved constants.
        """
        check_storage((*tensors, *layer_saved, *(() if create_graph else gradients)))
        saved = dict(zip(self.saved, map(_dense, tensors), strict=False))
        inputs = {operand: saved.pop(operand) for operand in self.tensors} | {**numbers}
        pairs = zip(self.measures, map(_dense, gradients), strict=True)
        upstream = {measure: one for measure, one in pairs if one is not None}
        back_end = standard if create_graph else back_ends.choose({**inputs, **upstream})
        layer_saved = Saved._make((*map(_dense, layer_saved[:-1]), layer_saved.row_count))

        def run(wanted: tuple[Operand, ...], given: Values) -> Results:
            is_by_layer = any(result.kind is Kind.LAYER for result in wanted)
            has_logits = is_by_layer and layer_saved.logits is not None
            settings = self.settings if has_logits else self.plain_settings
            kernel = back_ends.pass_for(back_end, wanted, given, settings)
            return kernel(given, layer_saved if is_by_layer else NOTHING)[0]

        found = pull_back(
            ARRAYS, run, inputs, {} if create_graph else saved, upstream, self.tracked
        )
        return [*map(found.get, self.tracked)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _ForwardAndBackward, known: Results, *tracked: Tensor) -> Any:
        """It adds the results to `known`, from which the caller takes them."""
        results, layer_saved = call.forward(known, NOTHING)
        known |= results
        tensors = [*map(known.get, call.saved)]
        if call.strategy.is_optional:
            # Activation checkpointing needs the same tensors saved in both its runs. The second
            # may have no room for these logits, so they are kept out of autograd's sight.
            hold(layer_saved)
        elif call.keeps_logits:
            tensors += layer_saved[:-1]
            layer_saved = Saved(row_count=layer_saved.row_count)
        ctx.call, ctx.layer_saved = call, layer_saved
        ctx.numbers = [*map(known.get, call.numbers)]
        ctx.forward_gradients = [*map(known.get, call.gradients)] if call.seed else None
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(map(known.get, call.measures))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        call: _ForwardAndBackward = ctx.call
        given = [one for one in upstream if one is not None]
        if not given:
            return (None,) * (2 + len(call.tracked))
        is_plain = modes.is_ordinary() and all(map(modes.is_plain, given))
        create_graph = torch.is_grad_enabled() or any(map(modes.is_batched, given))
        create_graph = create_graph or (not is_plain and modes.is_transformed())
        if ctx.forward_gradients is not None and not create_graph:
            # They are handed over without a copy; a second backward pass recomputes them.
            forward_gradients, ctx.forward_gradients = ctx.forward_gradients, None
            return None, None, *_times_upstream(forward_gradients, call.types, given[0], is_plain)

        tensors, numbers = ctx.saved_tensors, dict(zip(call.numbers, ctx.numbers, strict=True))
        if (layer_saved := ctx.layer_saved) is None:  # An earlier pass overwrote the logits.
            tensors, layer_saved, is_plain = tensors[: len(call.tensors)], NOTHING, False
        elif len(tensors) > (count := len(call.saved)):
            tensors, layer_saved = (
                tensors[:count],
                Saved._make((*tensors[count:], layer_saved.row_count)),
            )
        if call.overwrites_logits:
            ctx.layer_saved = None
        found = None
        if call.is_one_kernel and is_plain and not create_graph:
            found = call.backward(tensors, numbers, layer_saved, upstream)
        found = found or call.general_backward(
            tensors, numbers, layer_saved, upstream, create_graph=create_graph
        )
        return None, None, *found


_apply = modes.direct_apply(_Function)


def _dense(tensor: Any) -> Any:
    """The tensor with its values in its memory, where it was sparse or lazy."""
    if tensor is None:
        return None
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.clone() if modes.is_lazy(tensor) else tensor


def _times_upstream(
    forward_gradients: list[Tensor], types: list[Any], factor: Tensor, is_plain: bool
) -> list[Tensor]:
    """Scale the gradients that the forward pass formed by the upstream gradient, `factor`.

    Any that are still a layer's float32 sums are then rounded to their `types`.
    """
    if not is_plain:
        return [gradient * _dense(factor) for gradient in forward_gradients]
    is_one, found = factor.is_cpu and factor.item() == 1.0, []
    for gradient, dtype in zip(forward_gradients, types, strict=True):
        if not factor.is_cpu:
            out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            found.append(torch.mul(gradient, factor, out=out))
            continue
        scaled = gradient if is_one else gradient.mul_(factor)
        # Autograd would round it too, but into memory without huge pages, which is slower.
        is_rounded = scaled.dtype == dtype
        found.append(scaled if is_rounded else ARRAYS.empty(scaled.shape, dtype).copy_(scaled))
    return found
