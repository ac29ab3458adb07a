"""Arrays that are sharded over a mesh.

On a mesh's automatic axes the compiler splits a kernel as its inputs are split. On explicit axes
JAX refuses any operation whose sharding is open to choice, so a kernel runs with those axes made
automatic, and only its results' shardings are stated.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from crossent.formulas.operands import Array, Values

SCALAR = PartitionSpec()


def sharding_of(array: Array, *, rows: bool = False) -> PartitionSpec:
    """How `array` is split over explicit axes; with `rows`, leaving out its last axis."""
    spec: PartitionSpec = jax.typeof(array).sharding.spec
    return PartitionSpec(*spec[:-1]) if rows else spec


def partitioned(function: Callable[[Values], Array], inputs: Values, specs: object) -> Array:
    """`function(inputs)`. `specs` are the shardings of its results on explicit axes."""
    for value in inputs.values():
        mesh = jax.typeof(value).sharding.mesh
        if mesh.explicit_axes:
            shardings = jax.tree.map(partial(NamedSharding, mesh), specs)
            return auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(inputs)
    return function(inputs)


def varying_alike(inputs: Values) -> Values:
    """Inside `shard_map`, mark each input as differing between devices wherever any does.

    Otherwise a scan's sums would change type, and gradients be added over devices too early.
    """
    varying = {name: jax.typeof(value).manual_axis_type.varying for name, value in inputs.items()}
    everywhere = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(value, tuple(everywhere - varying[name]), to="varying")
        for name, value in inputs.items()
    }
