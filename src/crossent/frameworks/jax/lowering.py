"""Which back end a program for the CPU gets. What is read of JAX's lowering context is all here."""

from functools import cache

import jax
from jax.interpreters import mlir

from crossent.formulas.operands import Operand, Values
from crossent.frameworks.jax import native, standard
from crossent.frameworks.versions import warn_of_change
from crossent.kernels.stages import Results


def run(context: mlir.LoweringRuleContext, wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """Use the CPU kernels where possible, and otherwise JAX's own operations.

    An export must run without crossent, and XLA can split only its own operations over devices.
    """
    try:
        module = context.module_context
        is_portable = module.lowering_parameters.for_export or _may_be_split(module.axis_context)
    except AttributeError as error:
        is_portable = _warn_once(str(error))
    if not is_portable:
        try:
            return native.run(wanted, inputs)
        except native.UnknownInterface as error:
            _warn_once(str(error))
    return standard.run(wanted, inputs)


@cache
def _warn_once(cause: str) -> bool:
    warn_of_change(jax, cause)
    return True


def _may_be_split(axes: object) -> bool:
    if isinstance(axes, mlir.SPMDAxisContext):  # Inside `shard_map`.
        return any(
            size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items()
        )
    return not isinstance(axes, mlir.ShardingContext) or axes.num_devices > 1
