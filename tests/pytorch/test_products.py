"""Each library's matrix products on the CPU, whichever this processor would choose."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import threadpoolctl
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import crossent
import crossent.torch
import reference
from backends.on_torch import choosing, multiplying
from crossent.formulas.layers import LAYER
from crossent.formulas.losses import row_loss
from crossent.formulas.measures import SURPRISAL
from crossent.formulas.reductions import reduced, row_weight
from crossent.frameworks.numpy import CPU
from crossent.frameworks.torch import devices
from crossent.frameworks.torch.products import CpuTensorDevice, TensorDevice
from crossent.kernels.cpu import products
from crossent.kernels.linear import saved
from crossent.kernels.linear.settings import LinearSettings, Shard
from crossent.kernels.linear.strategy import Strategies
from crossent.kernels.linear.tile_products import Products

ONE_MORE_ROUNDING = 2**0.5
"""A plain layer's gradient is rounded at least once, and independent errors add in quadrature."""
WORKSPACES = {"one tile": None, "whole rows": 2 << 20, "cut rows": 300_000}


def make_layer(dtype=torch.float32, rows=300, counted=256):
    """256 rows count, so the mean's factor costs plain PyTorch no rounding."""
    torch.manual_seed(0)
    parts = torch.randn(rows, 48), torch.randn(5000, 48) / 6, torch.randn(5000)
    labels = torch.randint(5000, (rows,)).masked_fill(torch.randperm(rows) >= counted, -100)
    return [part.to(dtype).requires_grad_() for part in parts], labels


def fused(hidden, weight, bias, labels, workspace=4 << 20):
    return crossent.linear_cross_entropy(hidden, weight, labels, bias=bias, workspace=workspace)


def ids_of(labels):
    return torch.stack([labels, labels // 2, labels], -1).clamp(min=0)


# Each has its line on a layer, and the same on logits.
JOBS = {
    "loss": (crossent.linear_cross_entropy, reference.softmax_cross_entropy),
    "token_stats": (
        lambda *layer, **o: sum(crossent.linear_token_stats(*layer, **o)[:3]),
        lambda logits, labels: sum(reference.token_stats(logits, labels)[:3]),
    ),
    "log_probs_at": (
        lambda h, w, labels, **o: crossent.linear_log_probs_at(h, w, ids_of(labels), **o)[0],
        lambda logits, labels: reference.log_probs_at(logits, ids_of(labels))[0],
    ),
    "kl": (
        lambda h, w, labels, bias, **o: crossent.linear_kl_divergence(
            h.detach() / 2, w.detach(), h, w, p_bias=bias.detach() / 2, q_bias=bias, **o
        ),
        lambda logits, labels: reference.softmax_kl_divergence(logits.detach() / 2, logits),
    ),
}


def lines(job, workspace):
    """crossent's, and plain PyTorch's with a loss that loses no digits."""
    ours, on_logits = JOBS[job]
    return (
        lambda h, w, b, labels: ours(h, w, labels, bias=b, workspace=WORKSPACES[workspace]),
        lambda h, w, b, labels: on_logits(F.linear(h, w, b).double(), labels),
    )


def errors(function, plain, layer, labels, factor=1.0, autocast=None):
    """Of the result and of each gradient, relative to float64's."""

    def step(line, parts, dtype):
        with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None):
            found = line(*parts, labels)
        return found, *torch.autograd.grad(found.sum() * factor, parts)

    found = step(function, layer, autocast)
    exact = step(plain, [part.detach().double().requires_grad_() for part in layer], None)
    return np.array([((f - e).norm() / e.norm()).item() for f, e in zip(found, exact, strict=True)])


@pytest.mark.parametrize("workspace", WORKSPACES)
@pytest.mark.parametrize("job", JOBS)
def test_float32_keeps_its_digits(route, job, workspace):
    result, *gradients = errors(*lines(job, workspace), *make_layer())
    assert result < (1e-5 if job == "kl" else 1e-6)  # The bound of KL is absolute.
    assert max(gradients) < 1e-6


def test_each_route_is_taken(route):
    library = products.open_blas()
    with (
        mock.patch.object(library, "multiply", side_effect=library.multiply) as open_blas,
        mock.patch.object(torch, "addmm", side_effect=torch.addmm) as addmm,
    ):
        layer, labels = make_layer(torch.bfloat16)
        fused(*layer, labels, None)
    types = list({call.args[1].dtype for call in addmm.call_args_list})
    expected = {"OpenBLAS": [], "PyTorch": [torch.float32], "bfloat16": [torch.bfloat16]}[route]
    assert (open_blas.call_count, types) == (3 * (route == "OpenBLAS"), expected)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("job", "workspace", "factor"),
    [
        *((job, workspace, 1.0) for job in JOBS for workspace in WORKSPACES),
        ("loss", "one tile", 1 / 3),
        ("loss", "whole rows", 1 / 3),
    ],
)
def test_bfloat16_beside_plain_pytorch(route, job, workspace, factor, autocast):
    """The bounds are those of docs/numerics.md."""
    layer, labels = make_layer(torch.float32 if autocast else torch.bfloat16)
    ours, plain = lines(job, workspace)
    found, theirs = (errors(f, plain, layer, labels, factor, autocast) for f in (ours, plain))
    if route != "bfloat16":
        assert (found <= theirs).all()
    elif workspace == "one tile" and factor == 1.0:
        assert (found <= 1.02 * theirs + 1e-7).all()
    else:
        assert (found <= ONE_MORE_ROUNDING * theirs + 1e-7).all()


@pytest.mark.parametrize(("rows", "heights"), [(160, {80}), (256, {32})])
def test_tiles_borrow_the_room_of_a_float32_sum(rows, heights):
    """That sum is as large as 96 rows of logits, and the default workspace here holds 20."""
    layer, labels = make_layer(torch.bfloat16, rows)
    _, plain = lines("loss", "one tile")
    with (
        multiplying("bfloat16"),
        mock.patch.multiple(CpuTensorDevice, default_workspace=220_000, min_rows=8),
        mock.patch.object(Products, "logits", autospec=True, side_effect=Products.logits) as spy,
    ):
        found, theirs = (errors(f, plain, layer, labels) for f in lines("loss", "one tile"))
    assert {len(call.args[2]) for call in spy.call_args_list} == heights
    assert (found <= ONE_MORE_ROUNDING * theirs + 1e-7).all()


def test_the_example_on_the_architecture_page():
    shapes = {LAYER.hidden: (1, 576), LAYER.weight: (49_152, 576)}
    layer = {part: torch.empty(shape, dtype=torch.bfloat16) for part, shape in shapes.items()}
    wanted = reduced(row_loss(SURPRISAL), row_weight()), *(part.gradient for part in layer)
    with multiplying("bfloat16"):
        plan = devices.plan_for(wanted, layer, LinearSettings(Shard.whole(49_152), None))
    assert (plan.rows.one_tile, plan.rows.full_width) == (1244, 1219)
    strategies = Strategies(plan, layer, (*layer,))
    assert strategies.for_rows(2438) is strategies.in_forward_bfloat16
    assert strategies.for_rows(2439) is strategies.in_forward


@pytest.mark.parametrize("job", ["loss", "token_stats", "log_probs_at"])
def test_one_tile_leaves_out_the_rows_that_do_not_count(route, job):
    (hidden, *rest), labels = make_layer(counted=100)
    layer = [hidden.detach().view(3, 100, -1).requires_grad_(), *rest]
    spy = mock.patch.object(
        CpuTensorDevice, "multiply", autospec=True, side_effect=CpuTensorDevice.multiply
    )
    with mock.patch.object(CpuTensorDevice, "max_unfiltered_work", 0), spy as multiply:
        assert (errors(*lines(job, "one tile"), layer, labels.view(3, 100)) < 1e-6).all()
    rows = 300 if job == "log_probs_at" else 100
    work = [call.args[1].numel() * call.args[2].shape[1] for call in multiply.call_args_list]
    assert work == [rows * 48 * 5000] * 3


def test_per_token_calls_together_keep_one_workspace_of_logits(route, monkeypatch):
    monkeypatch.setattr(saved, "_held", {})
    (hidden, weight, _), labels = make_layer()
    size, found = 100 * 5000 * 4, []
    for rows in torch.arange(300).view(3, 100):
        stats = crossent.linear_token_stats(hidden[rows], weight, labels[rows], workspace=5 << 20)
        found.append(stats.log_prob.sum())
    assert saved.bytes_held() == 2 * size
    expected = reference.token_stats(hidden.double() @ weight.double().T, labels)[0].sum()
    for _ in range(2):  # The first pass overwrites what was kept.
        gradients = (
            torch.autograd.grad(s, weight, retain_graph=True) for s in (sum(found), expected)
        )
        torch.testing.assert_close(*gradients)
        assert saved.bytes_held() == 0


def test_a_checkpoint_may_keep_other_logits_in_its_second_run(route):
    (hidden, weight, _), labels = make_layer()

    def total(hidden, weight):
        return crossent.linear_token_stats(hidden, weight, labels, workspace=8 << 20)[0].sum()

    found = checkpoint(total, hidden, weight, use_reentrant=False)
    gradients = (torch.autograd.grad(one, hidden) for one in (found, total(hidden, weight)))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("workspace", [None, 4 << 20])
@pytest.mark.parametrize("autocast", [None, torch.float16])
@pytest.mark.parametrize("offset", [0, 2000])
def test_float16_without_kernels_neither_underflows_nor_overflows(autocast, workspace, offset):
    """A mean's gradient is tiny until a `GradScaler`'s factor comes. One feature may be huge."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(1024, 8), torch.randn(4000, 8) / 4
    hidden[:, 0], weight[:, 0] = offset, 0
    labels = torch.randint(3 if offset else 4000, (1024,))
    layer = [p.half().to(torch.float32 if autocast else torch.half) for p in (hidden, weight)]
    layer, scale = [part.requires_grad_() for part in layer], 2.0 ** (20 if offset else 30)

    def ours(h, w, labels):
        return crossent.linear_cross_entropy(h, w, labels, normalizer=2.0**24, workspace=workspace)

    def plain(h, w, labels):
        return F.cross_entropy((h @ w.T).double(), labels, reduction="sum") / 2.0**24

    spy = mock.patch.object(
        TensorDevice, "multiply", autospec=True, side_effect=TensorDevice.multiply
    )
    with choosing(has_cpu_kernels=False, has_gpu_kernels=False, is_on_host=False), spy as multiply:
        found = errors(ours, plain, layer, labels, scale, autocast)
    assert {call.args[1].dtype for call in multiply.call_args_list} == {torch.float16}
    assert (found < torch.finfo(torch.float16).eps).all()


@pytest.mark.parametrize("workspace", WORKSPACES)
def test_float16_parts_are_rounded_only_once_the_loss_is_scaled(route, workspace):
    layer, labels = make_layer(torch.float16)
    plain = lines("loss", workspace)[1]

    def ours(h, w, b, labels):
        options = {"bias": b, "normalizer": 2.0**38, "workspace": WORKSPACES[workspace]}
        return crossent.linear_cross_entropy(h, w, labels, **options)

    found = errors(ours, lambda *a: plain(*a) / 2.0**30, layer, labels, 2.0**40)
    assert (found < torch.finfo(torch.float16).eps / 2).all()


def test_numpy_without_open_blas():
    layer, labels = make_layer()
    *arrays, bias, targets = (tensor.detach().numpy() for tensor in (*layer, labels))
    with mock.patch.object(products, "open_blas", return_value=None):
        _, found = crossent.linear_cross_entropy_and_grad(
            *arrays, targets, bias=bias, workspace=2 << 20
        )
    expected = torch.autograd.grad(lines("loss", "one tile")[1](*layer, labels), layer)
    torch.testing.assert_close([*map(torch.from_numpy, found)], [*expected])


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
        with mock.patch.object(products, "SMALL_PRODUCT", 0):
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
