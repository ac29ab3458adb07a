"""A linear map whose transpose is given, and stays given under `vmap`.

JAX differentiates in forward mode, and transposes the result for `grad`. With this map as the
forward rule, `grad` ends up calling crossent's backward kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from crossent.formulas.operands import Array

Shapes = Sequence[tuple[tuple[int, ...], Any]]
"""Each result's shape and type."""


def new_primitive(name: str, shapes_of: Callable[..., Shapes]) -> Primitive:
    """A primitive with several results, which vary over a mesh as its first operand does."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def abstract(*avals: Any, **parameters: Any) -> Any:
        shapes = shapes_of(avals, **parameters)
        zeros = jax.make_jaxpr(lambda x: [jnp.zeros_like(x, t, shape) for shape, t in shapes])
        return zeros(avals[0]).out_avals

    def eager(*arrays: Array, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(lambda: primitive.bind(*arrays, **parameters))()

    primitive.def_abstract_eval(abstract)
    primitive.def_impl(eager)
    return primitive


def differentiate(
    function: Callable[..., Any], arrays: Sequence[Array], tangents: Sequence[Array]
) -> Any:
    """`jax.jvp` for the rule of a primitive, some of whose tangents are known to be zero."""
    moved = {k: tangent for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moved(changed: dict[int, Array]) -> Any:
        return function(*[changed.get(k, array) for k, array in enumerate(arrays)])

    return jax.jvp(of_moved, ({k: arrays[k] for k in moved},), (moved,))


@dataclass(frozen=True)
class LinearMap:
    """Both functions take some constants, and then a list of vectors. None is a zero vector."""

    forward: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    transpose: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    constants: int
    shapes: Shapes

    def __call__(self, *arrays: Array) -> list[Array]:
        found: list[Array] = _MAP.bind(*arrays, map=self)
        return found

    def expanded(self, *arrays: Array) -> list[Array]:
        return self.forward(arrays[: self.constants], arrays[self.constants :])


def _transpose(cotangents: Sequence[Array], *arrays: Array, map: LinearMap) -> list[Array]:
    upstream = [None if isinstance(one, ad.Zero) else one for one in cotangents]
    found = map.transpose(arrays[: map.constants], upstream)
    pairs = zip(arrays, [None] * map.constants + found, strict=True)
    return [gradient if ad.is_undefined_primal(array) else None for array, gradient in pairs]


def _batch(arrays: Sequence[Array], axes: tuple[Any, ...], *, map: LinearMap) -> Any:
    pairs = [*zip(arrays, axes, strict=True)]
    count = map.constants
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    batched = LinearMap(
        jax.vmap(map.forward, (tuple(axes[:count]), 0)),
        jax.vmap(map.transpose, (tuple(axes[:count]), 0), axis_size=size),
        count,
        tuple(((size, *shape), dtype) for shape, dtype in map.shapes),
    )
    vectors = [in_front(array, axis, size) for array, axis in pairs[count:]]
    return batched(*arrays[:count], *vectors), [0] * len(map.shapes)


def in_front(array: Array, axis: int | None, size: int) -> Array:
    """Make the batch the first axis of an array, broadcasting one that has none."""
    return (
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
    )


_MAP = new_primitive("crossent_linear_map", lambda avals, map: map.shapes)
mlir.register_lowering(_MAP, mlir.lower_fun(lambda *arrays, map: map.expanded(*arrays)))
ad.primitive_jvps[_MAP] = lambda arrays, tangents, map: differentiate(
    map.expanded, arrays, tangents
)
ad.primitive_transposes[_MAP] = _transpose
batching.primitive_batchers[_MAP] = _batch
