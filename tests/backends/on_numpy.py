import numpy as np

from backends import Backend


class NumPy(Backend):
    name = "numpy"
    has_autograd = False
    exact_widths = (*range(1, 330), 1000, 2047, 2048, 2049, 4097, 50_257, 151_936, 262_144)

    def array(self, values):
        view = values.view()
        view.flags.writeable = False
        return view

    def numpy(self, array):
        assert isinstance(array, np.ndarray | np.generic)
        return np.asarray(array)


BACKENDS = [NumPy()]
