"""The linear functions with 16-bit factors. Without a GPU, only cuBLAS's product is emulated."""

import itertools
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import crossent
import reference
from crossent.formulas.divergence import DIVERGENCE
from crossent.formulas.layers import LAYER, Q_LAYER
from crossent.formulas.losses import row_loss
from crossent.formulas.measures import ENTROPY, LOGSUMEXP, SURPRISAL
from crossent.formulas.operands import CLASS_WEIGHTS, LABELS, SMOOTHING, Z_LOSS
from crossent.formulas.reductions import reduced
from crossent.frameworks.torch import devices
from crossent.frameworks.torch import products as products_module
from crossent.frameworks.torch.products import CudaDevice, TensorDevice
from crossent.kernels.derivatives import worth_saving
from crossent.kernels.linear.planning import plan_layer
from crossent.kernels.linear.saved import NOTHING, Saved
from crossent.kernels.linear.settings import LinearSettings, Shard
from crossent.kernels.linear.strategy import Strategies
from launches import Launches

MIB = 1 << 20


def make_layer(device, dtype, rows=24, hidden=16, classes=209):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, hidden), (classes, hidden)
    layer = [(0.7 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in shapes]
    return layer, torch.randint(classes, (rows,), generator=generator).to(device)


def gradients(loss, layer, factor=1.0):
    leaves = [array.detach().requires_grad_() for array in layer]
    return torch.autograd.grad((loss(*leaves) * factor).sum(), leaves)


def errors(found, exact):
    return [float((f.cpu() - e).norm() / e.norm()) for f, e in zip(found, exact, strict=True)]


def exact_gradients(layer, labels, factor=1.0, **options):
    def loss(hidden, weight):
        return reference.softmax_cross_entropy(hidden @ weight.T, labels.cpu(), **options)

    return gradients(loss, [array.cpu().double() for array in layer], factor)


@pytest.mark.parametrize("workspace", [None, 20_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_are_no_worse_than_unfused_ones(device, dtype, workspace):
    layer, labels = make_layer(device, dtype)
    exact = exact_gradients(layer, labels)
    unfused = gradients(lambda h, w: cross_entropy((h @ w.T).float(), labels), layer)
    fused = gradients(
        lambda h, w: crossent.linear_cross_entropy(h, w, labels, workspace=workspace), layer
    )
    for ours, theirs in zip(errors(fused, exact), errors(unfused, exact), strict=True):
        assert ours <= theirs


@pytest.mark.parametrize("workspace", [None, 12_000])
@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"normalizer": 1e8}, 2.0**24),  # The mean underflows until the loss is scaled.
        ({"reduction": "none", "z_loss": 0.1, "temperature": 0.25}, 2.0**16),  # It overflows.
    ],
)
def test_float16_tiles_neither_underflow_nor_overflow(device, options, factor, workspace):
    (hidden, weight), labels = make_layer(device, torch.float16)
    layer = [hidden, weight] if "normalizer" in options else [hidden / 512, weight / 512]

    def loss(hidden, weight):
        return crossent.linear_cross_entropy(hidden, weight, labels, workspace=workspace, **options)

    found = gradients(loss, layer, factor)
    assert max(errors(found, exact_gradients(layer, labels, factor, **options))) < 1e-3


def test_float16_tiles_hold_the_steepest_slopes(device):
    """Logits in the thousands make z-loss and the divergence that much steeper."""
    (hidden, weight), labels = make_layer(device, torch.float16)
    layer = [hidden * 20, weight * 20]
    _, found = crossent.linear_cross_entropy_and_grad(*layer, labels, z_loss=0.05)
    assert max(errors(found[:2], exact_gradients(layer, labels, z_loss=0.05))) < 1e-3

    layers = [hidden, weight, *layer]
    found = gradients(crossent.linear_kl_divergence, layers, 0.01)
    exact = gradients(
        lambda ph, pw, qh, qw: reference.softmax_kl_divergence(ph @ pw.T, qh @ qw.T),
        [array.cpu().double() for array in layers],
        0.01,
    )
    assert max(errors(found, exact)) < 1e-3


def test_a_row_with_an_infinite_upstream_gradient_spoils_no_other(device):
    layer, labels = make_layer(device, torch.float16)
    factor = torch.ones(len(labels), device=device)
    factor[0] = torch.inf
    found, _ = gradients(
        lambda h, w: crossent.linear_cross_entropy(h, w, labels, reduction="none"), layer, factor
    )
    exact, _ = exact_gradients(layer, labels, reduction="none")
    assert not found[0].isfinite().any()
    assert errors([found[1:]], [exact[1:]])[0] < 1e-3


def autocast(device, dtype):
    if device == "cuda":
        return torch.autocast(device, dtype)
    return mock.patch("crossent.frameworks.torch.engine._autocast_type", return_value=dtype)


@pytest.mark.parametrize("workspace", [None, 12_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_its_type(device, dtype, workspace):
    layer, labels = make_layer(device, torch.float32)
    leaves = [array.requires_grad_() for array in layer]
    with autocast(device, dtype):
        loss = crossent.linear_cross_entropy(*leaves, labels, workspace=workspace)
    found = torch.autograd.grad(loss, leaves)
    hidden, weight = rounded = [array.detach().to(dtype) for array in layer]
    expected = cross_entropy(hidden.double() @ weight.double().T, labels)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert {gradient.dtype for gradient in found} == {torch.float32}
    assert max(errors(found, exact_gradients(rounded, labels))) < torch.finfo(dtype).eps / 2


def test_float16_accumulation_switch_is_no_error(device, request):
    switch = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
    request.addfinalizer(partial(switch, False))
    switch(True)
    layer, labels = make_layer(device, torch.float16)
    _, found = crossent.linear_cross_entropy_and_grad(*layer, labels)
    assert max(errors(found[:2], exact_gradients(layer, labels))) < 1e-3


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(values):
            tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
            return {id(t.untyped_storage()): t.untyped_storage() for t in tensors}

        given = storages((args, kwargs))
        results = function(*args, **kwargs or {})
        for key, storage in storages(results).items():
            if key not in given:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return results


def dry_run(rows, hidden, classes, workspace, product_type=None, counter=None, is_fused=False):
    """A training step's cuBLAS products, and its bytes beyond the gradients. Nothing runs."""
    pytest.importorskip("triton")
    from interpreter import launching_with

    dtype = torch.bfloat16 if product_type is None else torch.float32
    layer = {
        LAYER.hidden: torch.empty(rows, hidden, dtype=dtype, device="meta"),
        LAYER.weight: torch.empty(classes, hidden, dtype=dtype, device="meta"),
    }
    labels = torch.empty(rows, dtype=torch.int64, device="meta")
    loss = reduced(row_loss(SURPRISAL), None)
    inputs = layer | {LABELS: labels, loss.gradient: 1 / rows}
    settings = LinearSettings(Shard.whole(classes), workspace, product_type, may_pack=True)
    products, counter = [], counter or Launches()

    def multiply(self, left, right, out, add):
        products.append([(m.shape, m.stride(), m.storage_offset()) for m in (left, right, out)])

    def product(left, right, out_dtype=None):
        out = left.new_empty((len(left), right.shape[1]), dtype=out_dtype)
        multiply(None, left, right, out, add=False)
        return out

    addresses = itertools.count(1 << 40, 1 << 40)
    with (
        launching_with(lambda *_: counter.counts.update(["kernel"])),
        # All meta tensors have the address 0.
        mock.patch.multiple("crossent.kernels.gpu.calls", address_of=lambda _: next(addresses)),
        mock.patch.object(products_module, "is_hopper", return_value=is_fused),
        mock.patch.object(CudaDevice, "multiply", multiply),
        mock.patch.object(torch, "mm", product),
        mock.patch.object(torch, "addmm", lambda _, a, b, out, **__: multiply(None, a, b, out, 1)),
        counter,
        PeakMemory() as memory,
    ):
        wanted, saved = (loss, *(part.gradient for part in layer)), Saved(row_count=rows)
        plan = devices.plan_for(wanted, inputs, settings)
        settings = Strategies(plan, inputs, (*layer,)).for_rows(rows).settings
        if settings.saves:
            statistics = worth_saving((loss,), (*inputs,), (*layer,))
            found, saved = devices.linear_kernel_for(statistics, inputs, settings)(inputs, saved)
            inputs, wanted = inputs | {one: found[one] for one in statistics}, wanted[1:]
        found = devices.linear_kernel_for(wanted, inputs, settings)(inputs, saved)[0]
        for part in layer:
            found[part.gradient] = found.pop(part.gradient).to(dtype)
    return products, memory.peak - sum(array.nbytes for array in layer.values())


LAYERS = [(768, 50_257), (896, 151_936), (2304, 256_000), (4096, 128_256), (4096, 32_000)]


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("hidden", "classes"), LAYERS)
def test_memory_is_an_accumulator_and_the_workspace(hidden, classes, is_fused):
    for rows in (8192, 32_768):
        products, extra = dry_run(rows, hidden, classes, None, is_fused=is_fused)
        assert extra <= 4 * classes * hidden + CudaDevice.default_workspace
        work = sum(left[0].numel() * out[0][1] for left, _, out in products)
        assert work == pytest.approx(
            (3 - is_fused) * rows * hidden * classes, abs=8 * rows * hidden
        )


@pytest.mark.parametrize("product_type", [None, torch.bfloat16])
@pytest.mark.parametrize(("hidden", "classes"), LAYERS)
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_small_workspace_needs_under_512_mib(hidden, classes, product_type, is_fused):
    assert dry_run(8192, hidden, classes, 256 * MIB, product_type, is_fused=is_fused)[1] < 512 * MIB


@pytest.mark.parametrize("workspace", [None, 128 * MIB])
@pytest.mark.parametrize("is_fused", [False, True])
def test_products_are_aligned_with_an_odd_vocabulary(workspace, is_fused):
    products, _ = dry_run(4001, 768, 50_257, workspace, is_fused=is_fused)
    for matrices in products:
        for shape, strides, offset in matrices:
            assert max(strides) % 8 == offset % 8 == 0
            assert shape[strides.index(1)] % 8 == 0 or shape[strides.index(1)] == 50_257 % 64


@pytest.mark.parametrize("function", ["loss", "token_stats", "divergence"])
def test_the_portable_path_keeps_to_its_workspace(function):
    (hidden, weight), labels = make_layer("cpu", torch.float32, rows=256, classes=4000)
    inputs = {}
    for layer in (LAYER, Q_LAYER) if function == "divergence" else (LAYER,):
        inputs |= {layer.hidden: hidden, layer.weight: weight}
        inputs |= {layer.side.scale: 9.0, layer.side.inverse_cap: 0.1}
    if function != "divergence":
        inputs |= {LABELS: labels, CLASS_WEIGHTS: torch.ones(4000), SMOOTHING: 0.1, Z_LOSS: 0.1}
    measures = {
        "loss": (row_loss(SURPRISAL, smoothed=True, z_loss=True),),
        "token_stats": (SURPRISAL, ENTROPY, LOGSUMEXP),
        "divergence": (DIVERGENCE,),
    }[function]
    inputs |= {measure.gradient: 1.0 for measure in measures}
    settings = LinearSettings(Shard.whole(4000), 8 * MIB)
    with mock.patch.object(devices, "has_cpu_kernels", return_value=False), PeakMemory() as memory:
        wanted = LAYER.hidden.gradient, LAYER.weight.gradient
        devices.linear_kernel_for(wanted, inputs, settings)(inputs, NOTHING)
    assert 2 * MIB < memory.peak - hidden.nbytes - weight.nbytes <= 8 * MIB


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_large_layer_in_a_small_workspace_takes_under_400_launches(is_fused):
    counter = Launches()
    products, _ = dry_run(8192, 4096, 128_256, 256 * MIB, counter=counter, is_fused=is_fused)
    assert 0 < len(products) < counter.counts.total() + len(products) < 400, counter.counts


@pytest.mark.parametrize("classes", [32_000, 256_000])
def test_without_triton_the_default_workspace_gives_three_products(classes):
    shapes = (8192, 2304), (classes, 2304)
    layer = {
        part: torch.empty(shape, dtype=torch.float16)
        for part, shape in zip(LAYER.parts, shapes, strict=False)
    }
    settings = LinearSettings(Shard.whole(classes), None)
    wanted = tuple(part.gradient for part in layer)
    assert plan_layer(TensorDevice("cpu", None), wanted, layer, settings).has_full_width_tiles(8192)
