from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import torch

from backends import Backend
from crossent.frameworks.torch import devices, ops, products
from crossent.frameworks.torch.engine import ENGINE


@contextmanager
def without_plans():
    """They remember the answers that a test makes up."""
    with mock.patch.object(ENGINE, "plans", {}), mock.patch.object(ops, "_layers", {}):
        yield


@contextmanager
def choosing(**answers):
    """Make up the answers by which tensors get their back end."""
    fakes = {name: lambda _, answer=answer: answer for name, answer in answers.items()}
    with mock.patch.multiple(devices, **fakes), without_plans():
        yield


PRODUCT_ROUTES = "PyTorch", "OpenBLAS", "bfloat16"


@contextmanager
def multiplying(route):
    """As on a processor that takes this route, whichever this one would, and at every size."""
    with (
        mock.patch.object(products, "has_bfloat16", return_value=route == "bfloat16"),
        mock.patch.object(products, "prefers_open_blas", return_value=route == "OpenBLAS"),
        mock.patch.object(products.cpu, "SMALL_PRODUCT", 0),
        without_plans(),
    ):
        yield


class Torch(Backend):
    name = "torch"
    device = "cpu"

    def context(self):
        """The same products on every processor. tests/pytorch/test_products.py has the others."""
        return multiplying("PyTorch")

    def array(self, values):
        values = values.copy(order="K")
        if values.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(values.view(np.uint16)).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(values).to(self.device)

    def numpy(self, array):
        assert array.device.type == self.device
        array = array.detach().cpu()
        if array.dtype == torch.bfloat16:
            return array.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
        return array.numpy()

    def differentiate(self, function, arrays, upstream):
        arrays = [array.requires_grad_() for array in arrays]
        results = function(*arrays)
        if upstream is None:
            total = results[0].sum()
        else:
            total = sum((r * self.array(u)).sum() for r, u in zip(results, upstream, strict=False))
        return results, torch.autograd.grad(total, arrays)


class TorchPortable(Torch):
    """The path of devices without a kernel, taken by CPU tensors."""

    name = "portable"
    lifts_exponentials = False

    @contextmanager
    def context(self):
        exact = mock.patch.object(products.TensorDevice, "multiplies", return_value=False)
        with exact, choosing(has_cpu_kernels=False):
            yield


BACKENDS = [Torch(), TorchPortable()]
