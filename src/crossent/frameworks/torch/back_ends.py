"""Whether a kernel is called directly, or through an operator that a tracer can record."""

from typing import Any

from torch import Tensor

from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.torch import devices, modes
from crossent.kernels.linear.tiling import LinearSettings
from crossent.kernels.stages import Kernel


def choose(inputs: Values) -> Any:
    """A module with `run` and `run_linear`."""
    if not modes.is_traced() and all(
        modes.has_memory(value) for value in inputs.values() if isinstance(value, Tensor)
    ):
        return devices
    from crossent.frameworks.torch import ops  # Registering operators is slow.

    return ops


def kernel_for(
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings | None,
    out: Array = None,
    back_end: Any = None,
) -> Kernel:
    back_end = back_end or choose(inputs)
    if settings is not None and back_end is devices:
        return devices.linear_kernel_for(wanted, inputs, settings)
    if settings is not None:
        return lambda inputs, out: back_end.run_linear(wanted, inputs, settings)
    if back_end is devices:
        return devices.kernel_for(wanted, inputs, out)
    return lambda inputs, out: back_end.run(wanted, inputs, out)
