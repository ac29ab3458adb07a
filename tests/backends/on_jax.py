from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from backends import Backend
from crossent.frameworks.jax import lowering

jax.config.update("jax_num_cpu_devices", 4)


class Jax(Backend):
    """Values without `jit` and gradients with it; 64-bit types only for a call that needs them."""

    name = "jax"
    flushes_below = 2.0**-126
    lifts_exponentials = False
    widest = 100

    @property
    def raises_on_bad_labels(self):
        return jax.default_backend() == "cpu"

    def array(self, values):
        # JAX would wrap a wide integer before crossent saw it.
        is_wide = values.dtype == np.int64 and abs(values).max(initial=0) >= 2**31
        return values if is_wide else jnp.asarray(values)

    def numpy(self, array):
        assert isinstance(array, jax.Array)
        return np.asarray(array)

    @contextmanager
    def context(self):
        """Halves the time spent compiling. tests/frameworks runs fully optimised code too."""
        jax.config.update("jax_disable_most_optimizations", True)
        yield
        jax.config.update("jax_disable_most_optimizations", False)

    def call(self, function, *args, **kwargs):
        with precision_of(next(iter([*args, *kwargs.values()]))):
            return super().call(function, *args, **kwargs)

    def gradients(self, function, arrays, *args, **kwargs):
        with precision_of(arrays[0]):
            return super().gradients(function, arrays, *args, **kwargs)

    def differentiate(self, function, arrays, upstream):
        def total(arrays):
            results = function(*arrays)
            pairs = zip(results, upstream or [1.0], strict=False)
            return sum((result * weight).sum() for result, weight in pairs), results

        gradients, results = jax.jit(jax.grad(total, has_aux=True))(arrays)
        return results, gradients


class JaxPortable(Jax):
    """The path of accelerators, meshes and exports, taken by one CPU."""

    name = "jax_portable"

    @contextmanager
    def context(self):
        jax.clear_caches()  # They hold what was lowered before.
        with super().context(), mock.patch.object(lowering, "_may_be_split", return_value=True):
            yield
        jax.clear_caches()


def precision_of(first):
    return jax.enable_x64(first.itemsize == 8)


BACKENDS = [Jax(), JaxPortable()]
