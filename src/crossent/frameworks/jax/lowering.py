"""Which back end a program for the CPU gets. What is read of JAX's lowering context is all here."""

from jax.interpreters import mlir

from crossent.frameworks.jax import native, standard
from crossent.kernels.stages import Run


def choose(context: mlir.LoweringRuleContext) -> Run:
    """An export must run without crossent, and XLA can split only its own operations."""
    module = context.module_context
    if module.lowering_parameters.for_export or _may_be_split(module.axis_context):
        return standard.run
    return native.run


def _may_be_split(axes: object) -> bool:
    if isinstance(axes, mlir.SPMDAxisContext):  # Inside `shard_map`.
        return any(
            size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items()
        )
    return not isinstance(axes, mlir.ShardingContext) or axes.num_devices > 1
