"""The back ends that the conformance suite runs on. Each module here gives a `BACKENDS` list."""

import importlib
import math
import os
import pkgutil

import ml_dtypes
import numpy as np

DTYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}


class Backend:
    """Takes and gives NumPy arrays, and runs crossent on its own kind of array in between."""

    name = ""
    has_autograd = True
    has_linear = True
    raises_on_bad_labels = True
    flushes_below = 0.0
    """The float32 results that the framework turns into 0."""
    exact_widths = (1, 2, 17, 1000, 50_257)
    """Where to count ulps. Each new width costs some frameworks a compilation."""
    widest = math.inf
    """The most classes in tests that are run at several widths, for the sake of the layouts."""
    lifts_exponentials = True
    """Whether terms that would be subnormal keep their digits."""

    def array(self, values):
        raise NotImplementedError

    def numpy(self, array):
        raise NotImplementedError

    def differentiate(self, function, arrays, upstream):
        """The results of `function(*arrays)`, a tuple, and the gradients of their weighted sum."""
        raise NotImplementedError

    def context(self):
        """Entered for the length of a test."""
        return np.errstate()

    def call(self, function, *args, **kwargs):
        """Call with each NumPy array converted, and convert the results back."""
        return self._back(function(*map(self._there, args), **self._all_there(kwargs)))

    def gradients(self, function, arrays, *args, upstream=None, **kwargs):
        """Results of `function(*arrays, *args, **kwargs)`, and gradients by `arrays`."""
        args, kwargs = [*map(self._there, args)], self._all_there(kwargs)

        def results(*inputs):
            found = function(*inputs, *args, **kwargs)
            return tuple(found) if isinstance(found, tuple) else (found,)

        found, gradients = self.differentiate(results, [*map(self.array, arrays)], upstream)
        return self._back(tuple(found)), self._back(tuple(gradients))

    def _there(self, value):
        return self.array(value) if isinstance(value, np.ndarray) else value

    def _all_there(self, kwargs):
        return {name: self._there(value) for name, value in kwargs.items()}

    def _back(self, value):
        if isinstance(value, tuple):
            return tuple(map(self._back, value))
        return None if value is None else self.numpy(value)


def all_backends():
    """`TEST_BACKENDS=on_numpy,on_torch` picks modules, and spares the import of the others."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    names = os.environ.get("TEST_BACKENDS", ",".join(names)).split(",")
    return [b for name in names for b in importlib.import_module(f"{__name__}.{name}").BACKENDS]
