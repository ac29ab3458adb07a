"""Calls on JAX arrays, each compiled as a whole."""

from functools import partial

import jax
import numpy as np

from crossent.arguments.recipe import Recipe
from crossent.arrays import primary_inputs
from crossent.formulas.faults import Fault
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values
from crossent.frameworks.engine import Engine
from crossent.frameworks.jax import linear, primitive
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.frameworks.jax.meshes import SCALAR, partitioned, sharding_of, varying_alike
from crossent.kernels.stages import Kernel, Results

_CPU_WORKSPACE, _ACCELERATOR_WORKSPACE = 256 << 20, 2 << 30


class _Jax(Engine):
    arrays = ARRAYS

    def may_raise(self, like: Array, *, wait: bool) -> bool:
        """A tracer may be only for differentiation; `kernel` tells that from the result."""
        if isinstance(like, jax.core.Tracer):
            return wait or jax.default_backend() == "cpu"
        on_cpu = all(device.platform == "cpu" for device in like.devices())
        return bool(like.is_fully_addressable and (wait or on_cpu))

    def kernel(
        self, recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, out: Array
    ) -> Kernel:
        workspace = None
        if recipe.linear is not None:
            on_cpu = jax.default_backend() == "cpu"
            workspace = recipe.linear.workspace or (
                _CPU_WORKSPACE if on_cpu else _ACCELERATOR_WORKSPACE
            )

        def run(inputs: Values, out: Array) -> Results:
            # What is still in NumPy are weights that JAX would wrap as integers.
            wide = {o: v.astype(float) for o, v in inputs.items() if isinstance(v, np.ndarray)}
            results: Results = _call(wanted, workspace, {**inputs, **wide})
            # A fault that is still being traced cannot be read, and so is left out.
            return {
                result: value
                for result, value in results.items()
                if not (isinstance(result, Fault) and isinstance(value, jax.core.Tracer))
            }

        return run


# Outside `jit`, JAX would compile each operation of a kernel by itself, for each shape.
@partial(jax.jit, static_argnums=(0, 1))
def _call(wanted: tuple[Operand, ...], workspace: int | None, inputs: Values) -> Array:
    def sharding(result: Operand) -> object:
        if isinstance(result, Gradient) and result.kind is Kind.LAYER:
            return sharding_of(inputs[result.wrt])
        if result.kind is Kind.SCALAR:
            return SCALAR
        return sharding_of(
            primary_inputs(inputs)[0], rows=result.kind in (Kind.PER_ROW, Kind.PICKS)
        )

    def run(given: Values) -> Results:
        given = varying_alike(given)
        if workspace is not None:
            return linear.run(wanted, workspace, given)
        return primitive.run(wanted, given)

    return partitioned(run, inputs, {result: sharding(result) for result in wanted})


ENGINE = _Jax()
