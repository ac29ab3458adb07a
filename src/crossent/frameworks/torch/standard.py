"""Calls made of PyTorch's own operations, which it can differentiate, transform and export."""

from crossent.arrays import leaders
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values
from crossent.frameworks.torch import devices, modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels import portable
from crossent.kernels.linear import whole
from crossent.kernels.linear.tiling import LinearSettings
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
    inputs, dtype = whole.without_stray_rows(ARRAYS, inputs), ARRAYS.working_type(*leaders(inputs))
    parts = {o: value.to(dtype) for o, value in inputs.items() if o.kind is Kind.LAYER}
    found = whole.run(ARRAYS, run, wanted, {**inputs, **parts}, dtype)
    found = {result: found[result] for result in wanted}
    rounded = [r for r in wanted if isinstance(r, Gradient) and r.kind is Kind.LAYER]
    return found | {result: found[result].to(inputs[result.by].dtype) for result in rounded}
