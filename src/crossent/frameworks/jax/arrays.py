"""JAX arrays through the array API, with no rule for differentiation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossent.arrays import Arrays
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import leaf_types, to_numpy, unwrapped

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def astype(self, array: Array, dtype: Any, copy: bool = False) -> Array:
        """`jnp.astype` would wrap a wide NumPy integer to 32 bits first."""
        return jnp.asarray(array, dtype) if isinstance(array, np.ndarray) else array.astype(dtype)


class JaxArrays(Arrays):
    xp = _Namespace()

    def as_arrays(self, values: Sequence[Any]) -> list[Array]:
        return [None if value is None else self._array(unwrapped(value)) for value in values]

    def _array(self, value: Any) -> Array:
        """Convert one value.

        Integers that JAX would wrap stay in NumPy until they are converted.
        """
        if isinstance(value, jax.Array):
            return value
        if any(
            issubclass(kind, jax.core.Tracer) or hasattr(kind, "__jax_array__")
            for kind in leaf_types(value)
        ):
            return jnp.asarray(value)
        value = to_numpy(value)
        if value.dtype.kind in "iu":
            narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
            if narrow is not value and (narrow != value).any():
                return value
        return jnp.asarray(value)

    def kind(self, dtype: Any) -> str:
        if dtype in _FLOATS:
            return "f"
        return {"b": "b", "i": "i", "u": "i"}.get(dtype.kind, "other")

    def host(self, array: Array) -> Any:
        return np.asarray(jax.lax.stop_gradient(array) if isinstance(array, jax.Array) else array)

    def widest_type(self, like: Array) -> Any:
        return jax.dtypes.canonicalize_dtype(float)

    def add_at(self, array: Array, indices: Array, values: Array, *, in_place: bool) -> Array:
        rows = (jax.lax.broadcasted_iota(int, indices.shape, k) for k in range(indices.ndim - 1))
        return array.at[*rows, indices].add(values)

    def largest(self, array: Array, count: int) -> Array:
        return jax.lax.top_k(array, count)[1]

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def labels(self, array: Array) -> Array:
        """A label too large for the index type becomes its largest value, still no class."""
        index = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        if not np.can_cast(array.dtype, index.dtype):
            lowest = max(index.min, np.iinfo(array.dtype).min)
            array = array.clip(array.dtype.type(lowest), array.dtype.type(index.max))
        return self.xp.astype(array, index.dtype)


ARRAYS = JaxArrays()
