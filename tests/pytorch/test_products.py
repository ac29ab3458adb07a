"""Each library's matrix products on the CPU, whichever this processor would choose."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import threadpoolctl
import torch
import torch.nn.functional as F

import crossent
import crossent.torch
from crossent.frameworks.numpy import CPU
from crossent.frameworks.torch import devices, products
from crossent.frameworks.torch.engine import ENGINE
from crossent.kernels.cpu import blas


@pytest.fixture(autouse=True)
def no_earlier_plans(monkeypatch):
    """They remember which library multiplies."""
    monkeypatch.setattr(ENGINE, "plans", {})


def make_layer(dtype=torch.float32):
    """256 rows count, so the mean's factor costs plain PyTorch no rounding."""
    torch.manual_seed(0)
    parts = torch.randn(300, 96), torch.randn(5000, 96) / 8, torch.randn(5000)
    labels = torch.randint(5000, (300,)).masked_fill(torch.randperm(300) >= 256, -100)
    return [part.to(dtype).requires_grad_() for part in parts], labels


def plain(hidden, weight, bias, labels):
    return F.cross_entropy(F.linear(hidden, weight, bias), labels)


def fused(hidden, weight, bias, labels):
    return crossent.linear_cross_entropy(hidden, weight, labels, bias=bias, workspace=4 << 20)


def errors(function, layer, labels):
    """Of the loss and of each gradient, relative to float64's."""
    wide = [part.detach().double().requires_grad_() for part in layer]
    found = [(loss := function(*layer, labels)), *torch.autograd.grad(loss, layer)]
    exact = [(loss := plain(*wide, labels)), *torch.autograd.grad(loss, wide)]
    return np.array([((f - e).norm() / e.norm()).item() for f, e in zip(found, exact, strict=True)])


@pytest.mark.parametrize("library", ["PyTorch", "OpenBLAS", "NumPy"])
def test_float32(library):
    found = None if library == "NumPy" else blas.open_blas()
    with (
        mock.patch.object(devices, "prefers_open_blas", return_value=library != "PyTorch"),
        mock.patch.object(blas, "open_blas", return_value=found),
        mock.patch.object(products, "has_bfloat16", return_value=True),
    ):
        assert (errors(fused, *make_layer()) < 1e-6).all()


@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_at_least_as_close_as_plain_pytorch(has_instructions, autocast):
    def cast(function):
        return torch.autocast("cpu", torch.bfloat16, autocast)(function)

    layer, labels = make_layer(torch.float32 if autocast else torch.bfloat16)
    narrow = products.TensorDevice._multiply_narrow
    with (
        mock.patch.object(products, "has_bfloat16", return_value=has_instructions),
        mock.patch.object(
            products.TensorDevice, "_multiply_narrow", autospec=True, side_effect=narrow
        ) as spy,
    ):
        ours = errors(cast(fused), layer, labels)
    assert spy.called == has_instructions
    assert (ours <= np.maximum(errors(cast(plain), layer, labels), 1e-4)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_any_layout(dtype):
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        turned, margin = rng.integers(2, size=2)
        shape = (columns, rows + margin) if turned else (rows, columns + margin)
        values = rng.standard_normal(shape).astype(dtype)
        return (values.T if turned else values)[:rows, :columns]

    for _ in range(100):
        rows, inner, columns = rng.choice([1, 2, 17, 130, 2100], 3, p=[0.25, 0.2, 0.2, 0.25, 0.1])
        left, right, out, add = (
            matrix(rows, inner),
            matrix(inner, columns),
            matrix(rows, columns),
            rng.random() < 0.5,
        )
        expected = left @ right + out * add
        CPU.multiply(left, right, out, add=add)
        np.testing.assert_allclose(out, expected, atol=5000 * np.finfo(dtype).eps)


def test_the_blas_gets_its_threads_back():
    before = threadpoolctl.threadpool_info()
    layer, labels = make_layer()
    arrays = [tensor.detach().numpy() for tensor in (*layer, labels)]
    with ThreadPoolExecutor(3) as callers:
        assert len(set(callers.map(lambda _: fused(*arrays), range(6)))) == 1
    assert threadpoolctl.threadpool_info()[: len(before)] == before


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a later PyTorch")
@pytest.mark.parametrize("kind", ["labels", "one row", "probabilities", "image"])
def test_the_drop_in(kind):
    torch.manual_seed(0)
    hidden, extra = (
        torch.randn(4) if kind == "one row" else torch.randn(6, 4),
        (3,) * (kind == "image"),
    )
    weight, bias = torch.randn(5, *extra, 4, requires_grad=True), torch.randn(5, *extra)
    target = (
        torch.rand(6, 5)
        if kind == "probabilities"
        else torch.randint(5, (*hidden.shape[:-1], *extra))
    )
    options = {"linear_bias": bias, "weight": torch.rand(5), "label_smoothing": 0.1}
    found, expected = (step(lib, hidden, weight, target, options) for lib in (crossent.torch, F))
    torch.testing.assert_close(found, expected)


def step(lib, hidden, weight, target, options):
    loss = lib.linear_cross_entropy(hidden, weight, target, **options)
    return loss, torch.autograd.grad(loss, weight)
