"""Kernels as nodes of autograd's graph. `passes.py` has what a node runs."""

import math
from typing import Any

import torch
from torch import Tensor

from crossent.arguments.recipe import Recipe
from crossent.arrays import primary_inputs
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import LOGITS, Array, Kind, Operand, Values
from crossent.frameworks.torch import back_ends, devices, modes
from crossent.frameworks.torch.arrays import ARRAYS, dense
from crossent.frameworks.torch.passes import ForwardAndBackward
from crossent.kernels.linear.saved import NOTHING, Saved, hold
from crossent.kernels.linear.strategy import Strategies, Strategy
from crossent.kernels.stages import Kernel, Results


def differentiable(
    recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, tracked: tuple[Operand, ...]
) -> Kernel:
    """A kernel that records an autograd node. `tracked` are the inputs that require a gradient."""
    back_end = back_ends.choose(inputs)
    is_eager = back_end is devices  # Otherwise it is `ops`, whose calls a tracer records.

    def kernel_with(strategy: Strategy) -> Kernel:
        return _recording(ForwardAndBackward(back_end, recipe, wanted, inputs, tracked, strategy))

    if recipe.linear is None:
        # A scalar's gradient is formed in the forward pass, which spares a second read of the
        # logits. float16 lacks the range for a gradient that is scaled afterwards.
        logits = primary_inputs(inputs)[0]
        in_forward = (
            wanted[0].kind is Kind.SCALAR
            and tracked == (LOGITS,)
            and logits.dtype is not torch.float16
            and devices.has_cpu_kernels(logits)
            and is_eager
        )
        return kernel_with(Strategy(None, gradients_in_forward=in_forward))

    # A layer's strategy depends on the number of rows, and so is picked at each call.
    settings = recipe.linear._replace(may_overwrite=is_eager)
    gradients = (operand.gradient for operand in tracked if operand.kind is Kind.LAYER)
    plan = devices.plan_for((*wanted, *gradients), inputs, settings)
    strategies = Strategies(plan, inputs, tracked)
    kernels: dict[int, Kernel] = {}

    def run(inputs: Values, out: Array) -> Results:
        strategy = strategies.for_rows(math.prod(inputs[LAYER.hidden].shape[:-1]))
        if (kernel := kernels.get(id(strategy))) is None:
            kernel = kernels[id(strategy)] = kernel_with(strategy)
        return kernel(inputs, out)

    return run


def _recording(passes: ForwardAndBackward) -> Kernel:
    def run(inputs: Values, out: Array) -> Results:
        known = {**inputs, **passes.seed}
        _apply(passes, known, *map(known.get, passes.tracked))
        return known

    return run


class _Function(torch.autograd.Function):
    """Its first two arguments are no tensors, and so each backward pass starts with two Nones."""

    @staticmethod
    def forward(ctx: Any, passes: ForwardAndBackward, known: Results, *tracked: Tensor) -> Any:
        """It adds the results to `known`, from which the caller takes them."""
        results, layer_saved = passes.forward(known, NOTHING)
        known |= results
        tensors = [*map(known.get, passes.saved)]
        if passes.strategy.is_optional:
            # Activation checkpointing needs the same tensors saved in both its runs. The second
            # may have no room for these logits, so they are kept out of autograd's sight.
            hold(layer_saved)
        elif passes.saves_logits:
            *layer_tensors, row_count = layer_saved
            tensors += layer_tensors
            layer_saved = Saved(row_count=row_count)
        ctx.save_for_backward(*tensors)
        ctx.passes, ctx.layer_saved = passes, layer_saved
        ctx.numbers = [*map(known.get, passes.numbers)]
        ctx.forward_gradients = [*map(known.get, passes.gradients)] if passes.seed else None
        ctx.set_materialize_grads(False)
        return tuple(map(known.get, passes.measures))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        passes: ForwardAndBackward = ctx.passes
        given = [one for one in upstream if one is not None]
        if not given:
            return (None,) * (2 + len(passes.tracked))
        is_plain = modes.is_ordinary() and all(map(modes.is_plain, given))
        # Whether PyTorch will differentiate or batch this pass, which our kernels do not allow.
        is_transformed = (
            torch.is_grad_enabled()
            or any(map(modes.is_batched, given))
            or (not is_plain and modes.is_transformed())
        )
        if ctx.forward_gradients is not None and not is_transformed:
            # They are handed over without a copy; a second backward pass recomputes them.
            gradients, ctx.forward_gradients = ctx.forward_gradients, None
            return None, None, *_times_upstream(gradients, passes.types, given[0], is_plain)

        tensors, layer_saved = ctx.saved_tensors, ctx.layer_saved
        logits_are_gone = layer_saved is None
        if logits_are_gone:  # An earlier pass overwrote them, so this one starts afresh.
            tensors = tensors[: len(passes.tensors)]
            layer_saved = NOTHING
        elif len(tensors) > (count := len(passes.saved)):  # The layer's tensors come last.
            layer_saved = Saved._make((*tensors[count:], layer_saved.row_count))
            tensors = tensors[:count]
        if passes.overwrites_logits:
            ctx.layer_saved = None

        numbers = dict(zip(passes.numbers, ctx.numbers, strict=True))
        found = None
        if passes.is_one_kernel and is_plain and not (is_transformed or logits_are_gone):
            found = passes.backward(tensors, numbers, layer_saved, upstream)
        if found is None:
            found = passes.general_backward(
                tensors, numbers, layer_saved, upstream, is_transformed=is_transformed
            )
        return None, None, *found


_apply = modes.direct_apply(_Function)


def _times_upstream(
    gradients: list[Tensor], types: list[Any], upstream: Tensor, is_plain: bool
) -> list[Tensor]:
    """Scale the gradients that the forward pass formed by the upstream gradient, `upstream`.

    Any that are still a layer's float32 sums are then rounded to their `types`.
    """
    if not is_plain:
        return [gradient * dense(upstream) for gradient in gradients]
    is_one = upstream.is_cpu and upstream.item() == 1.0
    found = []
    for gradient, dtype in zip(gradients, types, strict=True):
        if not upstream.is_cpu:  # On a GPU, one kernel both scales and rounds.
            out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            found.append(torch.mul(gradient, upstream, out=out))
            continue
        scaled = gradient if is_one else gradient.mul_(upstream)
        if scaled.dtype != dtype:
            # Autograd would round it too, but into memory without huge pages, which is slower.
            scaled = ARRAYS.empty(scaled.shape, dtype).copy_(scaled)
        found.append(scaled)
    return found
