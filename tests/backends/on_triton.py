import importlib.util
from contextlib import contextmanager
from unittest import mock

import torch

from backends.on_torch import Torch
from crossent.frameworks.torch.products import CudaDevice


def in_tiles():
    """As if every layer were large. tests/gpu/test_products.py has the route of small ones."""
    return mock.patch.object(CudaDevice, "max_unfiltered_work", 0)


class Interpreted(Torch):
    """The path of CUDA tensors, taken by CPU tensors through Triton's interpreter."""

    name = "triton"
    raises_on_bad_labels = False

    @contextmanager
    def context(self):
        from interpreter import as_gpu

        # The interpreter's time goes by programs, not rows. tests/gpu keeps the usual height.
        with as_gpu(), in_tiles(), mock.patch("crossent.kernels.gpu.blocks._WARPS", 32):
            yield


class Cuda(Torch):
    name = "cuda"
    device = "cuda"
    raises_on_bad_labels = False
    exact_widths = (1, 2, 3, 10, 17, 100, 256, 257, 1000, 4097, 50_257, 151_936, 262_144)

    def context(self):
        return in_tiles()


BACKENDS = [Interpreted()] if importlib.util.find_spec("triton") else []
if torch.cuda.is_available():
    BACKENDS.append(Cuda())
