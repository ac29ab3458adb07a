"""JAX arrays through the array API, with no rule for differentiation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossent.core.framework import Framework
from crossent.core.tile import Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.kernels import portable

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def astype(self, array: Array, dtype: Any, copy: bool = False) -> Array:
        """`jnp.astype` would wrap a wide NumPy integer to 32 bits first."""
        return jnp.asarray(array, dtype) if isinstance(array, np.ndarray) else array.astype(dtype)


class JaxArrays(Framework):
    xp = _Namespace()

    def asarray(self, value: Any, like: Array = None) -> Array:
        """Integers that JAX would wrap stay in NumPy, until they become floats or labels."""
        if isinstance(value, jax.Array):
            return value
        if hasattr(value, "__jax_array__") or (
            isinstance(value, list | tuple)
            and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        ):
            return jnp.asarray(value)
        value = np.asarray(value)
        if value.dtype.kind in "iu":
            narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
            if narrow is not value and (narrow != value).any():
                return value
        return jnp.asarray(value)

    def kind(self, array: Array) -> str:
        if array.dtype in _FLOATS:
            return "f"
        return {"b": "b", "i": "i", "u": "i"}.get(array.dtype.kind, "other")

    def host(self, array: Array, *, wait: bool = False) -> Any:
        if isinstance(array, np.ndarray):
            return array
        if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
            return None
        on_cpu = all(device.platform == "cpu" for device in array.devices())
        return np.asarray(array) if wait or on_cpu else None

    def run(self, inputs: Named, task: Task, out: Array = None) -> Named:
        return portable.run(self, inputs, task)

    def run_linear(
        self,
        inputs: Named,
        measures: tuple[str, ...],
        gradients: tuple[str, ...],
        settings: LinearSettings,
    ) -> Named:
        raise NotImplementedError("the scan is built on this class, in its subclass")

    def widest_type(self, like: Array) -> Any:
        return jax.dtypes.canonicalize_dtype(float)

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def labels(self, array: Array) -> Array:
        """A label too large for the index type becomes its largest value: still out of range."""
        index = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        if not np.can_cast(array.dtype, index.dtype):
            lowest = max(index.min, np.iinfo(array.dtype).min)
            array = array.clip(array.dtype.type(lowest), array.dtype.type(index.max))
        return self.xp.astype(array, index.dtype)


ARRAYS = JaxArrays()
