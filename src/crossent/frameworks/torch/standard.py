"""Calls made of PyTorch's own operations, which it can differentiate, transform and export."""

from typing import Any

from crossent.arrays import primary_inputs
from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.torch import devices, modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.products import TensorDevice
from crossent.kernels import portable
from crossent.kernels.linear.one_tile import OneTileRoute
from crossent.kernels.linear.planning import plan_layer
from crossent.kernels.linear.rows import mask_non_finite_rows
from crossent.kernels.linear.saved import LinearKernel
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.stages import Kernel


def kernel_for(wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
    return lambda inputs, out: devices.written_to(out, portable.run_smooth(ARRAYS, wanted, inputs))


class _Exported(TensorDevice):
    """Multiplies in float32 and writes to no existing tensor, which suits any exported program."""

    def multiplies(self, dtype: Any) -> bool:
        return False

    def convert(self, source: Array, out: Array) -> Array:
        return source.to(out.dtype)


def linear_kernel_for(
    wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings
) -> LinearKernel:
    """A layer that holds all its logits.

    It is only for exports, which cannot hold our operators.
    """
    if not modes.is_exported() or settings.shard.group:
        raise NotImplementedError(
            "crossent's linear_* functions have first derivatives by backward() alone: "
            "no second derivatives, forward mode or torch.func, and no export of a split layer"
        )
    device = _Exported(primary_inputs(inputs)[0].device, kernel_for)
    whole = OneTileRoute(plan_layer(device, wanted, inputs, settings._replace(may_overwrite=False)))
    return lambda inputs, saved: whole.all_rows(mask_non_finite_rows(ARRAYS, inputs), saved)
