"""Whether a kernel is called directly, or through an operator that a tracer can record."""

from typing import Any

from torch import Tensor

from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.torch import devices, modes
from crossent.kernels.linear.saved import NOTHING, LinearKernel
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.stages import Kernel


def choose(inputs: Values) -> Any:
    """The module to get kernels from: `devices` to call them directly, or `ops` while tracing.

    Like `standard`, both have a `kernel_for` and a `linear_kernel_for`.
    """
    if not modes.is_traced() and all(
        modes.has_memory(value) for value in inputs.values() if isinstance(value, Tensor)
    ):
        return devices
    from crossent.frameworks.torch import ops  # Registering operators is slow.

    return ops


def kernel_for(
    back_end: Any,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings | None,
    out: Array = None,
) -> Kernel:
    """The kernel of a call that saves nothing for a backward pass."""
    if settings is None:
        kernel: Kernel = back_end.kernel_for(wanted, inputs, out)
        return kernel
    layer: LinearKernel = back_end.linear_kernel_for(wanted, inputs, settings)
    return lambda inputs, out: layer(inputs, NOTHING)[0]


def pass_for(
    back_end: Any, wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings | None
) -> LinearKernel:
    """The kernel of a forward or a backward pass. Only that of a layer has anything to save."""
    if settings is not None:
        layer: LinearKernel = back_end.linear_kernel_for(wanted, inputs, settings)
        return layer
    kernel: Kernel = back_end.kernel_for(wanted, inputs, None)
    return lambda inputs, saved: (kernel(inputs, None), NOTHING)
