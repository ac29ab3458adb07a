"""Calls made of PyTorch's own operations, which it can differentiate, transform and export."""

import torch

from crossent.arrays import leaders
from crossent.formulas.layers import as_logits, layers_in
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values
from crossent.frameworks.torch import devices, modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels import portable
from crossent.kernels.linear.tiling import LinearSettings
from crossent.kernels.linear.whole import without_stray_rows
from crossent.kernels.stages import Results


def run(wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
    return devices.written_to(out, portable.run_smooth(ARRAYS, wanted, inputs))


def run_linear(wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings) -> Results:
    """It holds all the logits, which is right only where no operator of ours may be recorded."""
    if not modes.is_exported() or settings.shard.group:
        raise NotImplementedError(
            "crossent's linear_* functions have first derivatives by backward() alone: "
            "no second derivatives, forward mode or torch.func, and no export of a split layer"
        )
    layers, inputs = layers_in(inputs), without_stray_rows(ARRAYS, inputs)
    dtype = ARRAYS.working_type(*leaders(inputs))
    parts = {o: value.to(dtype) for o, value in inputs.items() if o.kind is Kind.LAYER}
    others = {operand: value for operand, value in inputs.items() if operand not in parts}
    logits = {
        side.logits: torch.nn.functional.linear(parts[hidden], parts[weight], parts.get(bias))
        for hidden, weight, bias, side in layers
    }
    found = run(as_logits(wanted), {**logits, **others})
    for hidden, weight, bias, side in layers:
        if (gradient := found.get(side.logits.gradient)) is not None:
            flat, states = (x[None].flatten(0, -2) for x in (gradient, parts[hidden]))
            found[hidden.gradient] = gradient @ parts[weight]
            found[weight.gradient], found[bias.gradient] = flat.T @ states, flat.sum(0)
    rounded = [r for r in wanted if isinstance(r, Gradient) and r.kind is Kind.LAYER]
    return found | {result: found[result].to(inputs[result.by].dtype) for result in rounded}
