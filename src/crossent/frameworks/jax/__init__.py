"""JAX arrays: the portable back end, compiled, with rules for differentiation."""

from collections.abc import Callable
from functools import partial

import jax

from crossent.core.tile import LEADING_INPUTS, Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks.jax import linear
from crossent.frameworks.jax.arrays import ARRAYS, JaxArrays
from crossent.frameworks.jax.derivatives import differentiable
from crossent.frameworks.jax.meshes import SCALAR, partitioned, sharding_of, varying_alike

_CPU_WORKSPACE, _ACCELERATOR_WORKSPACE = 256 << 20, 2 << 30


class _Jax(JaxArrays):
    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        results: Named = _kernel(ARRAYS.run, inputs, task)
        return results

    def measure(self, inputs: Named, measures: tuple[str, ...]) -> Named:
        run = ARRAYS.run if "p" in inputs else differentiable
        results: Named = _kernel(run, inputs, Task(measures))
        return results

    def fill(self, inputs: Named, formula: str, out: Array = None) -> Array:
        return _kernel(differentiable, inputs, Task(fill=formula))["out"]

    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        results: Named = _linear(inputs, measures, gradients, _workspace(settings))
        return results

    def linear_loss(
        self,
        inputs: Named,
        upstream: Named,
        settings: LinearSettings,
        loss: Callable[[Named], Array],
    ) -> Array:
        measures = tuple(name[2:] for name in upstream)
        results, zero = _linear_loss(inputs | upstream, measures, _workspace(settings))
        return loss(results) + zero

    def take(self, table: Array, indices: Array) -> Array:
        arrays = {"indices": indices, "table": table}
        return partitioned(
            lambda given: given["table"][given["indices"]], arrays, sharding_of(indices)
        )


def _workspace(settings: LinearSettings) -> int:
    on_cpu = jax.default_backend() == "cpu"
    return settings.workspace or (_CPU_WORKSPACE if on_cpu else _ACCELERATOR_WORKSPACE)


# Outside `jit`, JAX would compile each operation of a kernel by itself, for each shape.
@partial(jax.jit, static_argnums=(0, 2))
def _kernel(run: Callable[[Named, Task], Named], inputs: Named, task: Task) -> Array:
    leading = next(inputs[name] for name in LEADING_INPUTS if name in inputs)
    specs = dict.fromkeys(task.measures, sharding_of(leading, rows=True))
    specs |= {"out": sharding_of(leading)} if task.fill else {}
    return partitioned(lambda given: run(varying_alike(given), task), inputs, specs)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _linear(
    inputs: Named, measures: tuple[str, ...], gradients: tuple[str, ...], workspace: int
) -> Array:
    specs = dict.fromkeys(measures, sharding_of(inputs["hidden"], rows=True))
    specs |= {f"{name}_gradient": sharding_of(inputs[name]) for name in gradients}
    results = partitioned(
        lambda given: linear.scan(varying_alike(given), measures, gradients, workspace),
        inputs,
        specs,
    )
    return results | {
        f"{name}_gradient": results[f"{name}_gradient"].astype(inputs[name].dtype)
        for name in gradients
    }


@partial(jax.jit, static_argnums=(1, 2))
def _linear_loss(inputs: Named, measures: tuple[str, ...], workspace: int) -> Array:
    specs = dict.fromkeys(measures, sharding_of(inputs["hidden"], rows=True)), SCALAR
    return partitioned(
        lambda given: linear.with_early_gradients(varying_alike(given), measures, workspace),
        inputs,
        specs,
    )


JAX = _Jax()
