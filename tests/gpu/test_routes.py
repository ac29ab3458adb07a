"""A bfloat16 layer by each route of a GPU, with every option, against float64."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import crossent
import reference
from backends.on_torch import without_plans
from crossent.frameworks.torch import engine, products
from crossent.frameworks.torch.products import CudaDevice
from crossent.kernels.linear import fused
from launches import Launches

ROWS, HIDDEN, CLASSES = 132, 72, 600
"""Each is a little over a whole number of the product's blocks."""
SMALL = CudaDevice.max_unfiltered_work
ROUTES = {
    "whole": {"max_unfiltered_work": SMALL},
    "by count": {},
    "kept": {},
    "early": {"default_workspace": 200_000, "min_rows": 16},
    "recomputed": {"default_workspace": 100_000},
    "unfused, whole": {"max_unfiltered_work": SMALL},
    "unfused": {},
}
ROUNDING = torch.finfo(torch.bfloat16).eps / 2 * 2**0.5
"""Of a gradient's norm, from rounding first the logits' gradient and then the layer's."""

pytest.importorskip("triton")


@contextmanager
def taking(route, device):
    """Gives the names of the arguments of each kernel that is planned."""
    from crossent.kernels.gpu import blocks, calls

    if device == "cuda" and not products.is_hopper(torch.device("cuda", 0)):
        pytest.skip("only an H100 and its kin take every route")
    planned, launcher = [], calls.launcher

    def note(launch, device):
        planned.append({argument.slot.name for argument in launch.variant.arguments})
        return launcher(launch, device)

    with (
        mock.patch.multiple(CudaDevice, **{"max_unfiltered_work": 0} | ROUTES[route]),
        mock.patch.object(products, "is_hopper", return_value="unfused" not in route),
        mock.patch.object(blocks, "_WARPS", 4 if device == "cuda" else 32),  # For speed.
        mock.patch.object(
            fused,
            "MIN_SHARE_TO_SKIP_GATHER",
            2 if route == "kept" else fused.MIN_SHARE_TO_SKIP_GATHER,
        ),
        without_plans(),
        mock.patch.object(calls, "launcher", note),
        mock.patch("crossent.kernels.cache._kernels", {}),
    ):
        yield planned


@pytest.fixture(params=ROUTES)
def planned(request, device):
    with taking(request.param, device) as planned:
        yield planned


def make_layer(device, classes=CLASSES):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, ROWS // 2, HIDDEN), (classes, HIDDEN), (classes,)
    layer = [(0.6 * torch.randn(s, generator=generator)).to(device, torch.bfloat16) for s in shapes]
    return layer, torch.randint(classes, shapes[0][:-1], generator=generator).to(device)


def on_host(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().cpu().double() if value.is_floating_point() else value.cpu()


def loss_of(hidden, weight, *bias, labels, **options):
    return crossent.linear_cross_entropy(hidden, weight, labels, bias=[*bias, None][0], **options)


def exact_loss(hidden, weight, *bias, labels, **options):
    return reference.softmax_cross_entropy(sum(bias, hidden @ weight.T), labels, **options)


def differentiate(function, layer, **options):
    leaves = [part.detach().requires_grad_() for part in layer]
    loss = function(*leaves, **options)
    return loss.detach(), torch.autograd.grad(loss.sum() / 3, leaves)


def relative_errors(found, exact):
    pairs = zip(map(on_host, found), exact, strict=True)
    return torch.stack([(ours - gradient).norm() / gradient.norm() for ours, gradient in pairs])


def check(layer, function=loss_of, **options):
    loss, found = differentiate(function, layer, **options)
    options = {name: on_host(value) for name, value in options.items()}
    expected, exact = differentiate(exact_loss, map(on_host, layer), **options)
    torch.testing.assert_close(on_host(loss), expected, rtol=1e-5, atol=0)
    assert [gradient.dtype for gradient in found] == [part.dtype for part in layer]
    errors = relative_errors(found, exact)
    assert errors.max() <= ROUNDING
    return errors


@pytest.mark.parametrize(
    ("route", "ignored", "expected"),
    [
        ("whole", 20, {"given_hidden", "result_logits"}),
        ("by count", 1, {"given_hidden", "result_logits"}),
        ("by count", 20, {"given_hidden", "result_logits", "result_out_of_range"}),
        ("kept", 1, {"given_hidden", "result_logits", "result_out_of_range"}),
        ("early", 0, {"given_hidden", "result_logits", "result_out_of_range"}),
        ("recomputed", 0, {"given_hidden", "result_out_of_range"}),
        ("unfused, whole", 20, set()),
        ("unfused", 0, {"result_out_of_range"}),
    ],
)
def test_the_plain_loss_takes_its_route(device, route, ignored, expected):
    """These arguments show a kernel that multiplies, one that packs, and one before tiles."""
    layer, labels = make_layer(device, classes=768 if ignored == 1 else 601)
    labels[0, :ignored] = -100
    with taking(route, device) as planned:
        check(layer[:2], labels=labels)
    assert (
        set().union(*planned) & {"given_hidden", "result_logits", "result_out_of_range"} == expected
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_loss_with_its_gradients_in_one_call(device, dtype):
    """Float32 parts are multiplied in bfloat16, as under autocast."""
    layer, labels = make_layer(device, classes=601)
    hidden, weight, bias = (part.to(dtype) for part in layer)
    _, exact = differentiate(exact_loss, map(on_host, layer), labels=labels.cpu())
    narrow = mock.patch.object(engine, "_autocast_type", return_value=torch.bfloat16)
    with taking("whole", device), narrow:
        _, found = crossent.linear_cross_entropy_and_grad(hidden, weight, labels, bias=bias)
    assert {gradient.dtype for gradient in found} == {dtype}
    assert relative_errors(found, [3 * gradient for gradient in exact]).max() <= ROUNDING


def test_every_option_with_masked_and_far_classes(device, planned):
    """One block of classes is wholly masked, and one class is further than float16 reaches."""
    layer, labels = make_layer(device)
    layer[2][256:512], layer[2][7] = -torch.inf, -1e6
    labels[(labels == 7) | (labels // 256 == 1)] = -100
    weights, class_weights = torch.rand(labels.shape), torch.rand(CLASSES)
    check(
        layer,
        labels=labels,
        weights=weights.to(device),
        class_weights=class_weights.to(device),
        label_smoothing=0.5,
        z_loss=1e-3,
        temperature=0.7,
        shift=True,
    )


@pytest.mark.parametrize("offset", [0, -100])
def test_packed_logits_give_gradients_as_good_as_float32_ones(device, offset):
    layer, labels = make_layer(device)
    layer[2] += offset
    with taking("kept", device):
        packed = check(layer, labels=labels)
    with taking("unfused, whole", device):
        assert (packed[:2] <= 1.05 * check(layer, labels=labels)[:2]).all()


def test_a_confident_prediction_keeps_its_tiny_loss_and_gradient(device, planned):
    (hidden, weight, _), labels = make_layer(device)
    # Products of these are exact, as they must be for a loss of exp(-gap) to keep five digits.
    weight = weight.sign() / 2
    check([2 * weight[labels].view_as(hidden), weight], labels=labels)


@pytest.mark.parametrize("route", ["whole", "recomputed"])
def test_token_statistics(device, route):
    layer, labels = make_layer(device)
    labels[0, :9] = -100
    hidden, weight, bias = map(on_host, layer)
    with taking(route, device):
        found = crossent.linear_token_stats(*layer[:2], labels, bias=layer[2])
        check(layer, labels=labels, reduction="none")
    expected = reference.token_stats(hidden @ weight.T + bias, labels.cpu())
    torch.testing.assert_close([*map(on_host, found)], [*expected], rtol=1e-5, atol=0)


def test_rows_that_do_not_count_may_hold_anything(device, planned):
    layer, labels = make_layer(device)
    labels[1] = -100
    clean = differentiate(loss_of, layer, labels=labels)
    layer[0][1] = torch.nan
    torch.testing.assert_close(differentiate(loss_of, layer, labels=labels), clean, rtol=0, atol=0)
    loss, gradients = differentiate(loss_of, layer, labels=torch.full_like(labels, -100))
    assert not any(values.any() for values in (loss, *gradients))


@pytest.mark.parametrize("rows", [(0,), (), (1,)])
def test_no_rows_or_one(device, rows):
    (hidden, *layer), labels = make_layer(device, classes=601)
    index = (0, slice(*rows) if rows else 0)
    with taking("whole", device):
        if rows == (0,):
            loss, gradients = differentiate(loss_of, [hidden[index], *layer], labels=labels[index])
            assert not any(values.any() for values in (loss, *gradients))
        else:
            check([hidden[index], *layer], labels=labels[index])


def test_a_label_out_of_range_gives_nan(device, planned):
    layer, labels = make_layer(device)
    labels[0, 3] = CLASSES
    loss, (by_hidden, *_) = differentiate(loss_of, layer, labels=labels)
    assert loss.isnan()
    assert by_hidden.isnan().any(-1).nonzero().tolist() == [[0, 3]]


def test_factors_off_the_alignment(device):
    layer, labels = make_layer(device)
    moved = [torch.cat([part.new_zeros(1), part.flatten()])[1:].view_as(part) for part in layer]
    with taking("kept", device):
        check(moved, labels=labels)


@pytest.mark.parametrize("route", ["whole", "by count", "unfused, whole", "kept"])
def test_a_second_backward_pass_and_a_checkpoint_give_the_same_bits(device, route):
    layer, labels = make_layer(device)
    labels[0, :9] = -100
    leaves = [part.requires_grad_() for part in layer]
    with taking(route, device):
        loss = loss_of(*leaves, labels=labels)
        first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
        loss = checkpoint(loss_of, *leaves, labels=labels, use_reentrant=False)
        third = torch.autograd.grad(loss, leaves)
    torch.testing.assert_close([second, third], [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("traced", [False, True])
def test_the_gradient_overwrites_kept_logits_unless_the_call_was_traced(device, traced):
    (layer, labels), saved = make_layer(device), []
    leaves = [part.requires_grad_() for part in layer]
    torch.compiler.reset()
    function = torch.compile(loss_of, backend="aot_eager") if traced else loss_of
    with taking("whole", device):
        with saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            loss = function(*leaves, labels=labels)
        (packed,) = (one.view(torch.int16) for one in saved if one.dtype == torch.float16)
        before = packed.clone()
        loss.backward()
    assert torch.equal(packed, before) == traced


def test_a_backward_pass_that_alone_is_traced_follows_the_forward_one(device):
    """The packed logits fit this workspace once, but not twice."""
    layer, labels = make_layer(device)
    labels[0, :5] = -100
    leaves = [part.requires_grad_() for part in layer]
    with taking("whole", device):
        plain, traced = (loss_of(*leaves, labels=labels, workspace=300_000) for _ in range(2))
        expected = torch.autograd.grad(plain, leaves)
        with Launches():
            found = torch.autograd.grad(traced, leaves)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("route", ["whole", "unfused, whole", "kept", "early"])
def test_under_torch_compile(device, route):
    layer, labels = make_layer(device)
    labels[0, :9] = -100
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    with taking(route, device):
        check(layer, torch.compile(loss_of, backend=backend, fullgraph=True), labels=labels)


@pytest.mark.parametrize("route", ["whole", "kept"])
def test_derivatives_by_the_weights_of_rows_and_classes(device, route):
    layer, labels = make_layer(device)
    parts = [*layer, torch.rand(labels.shape).to(device), torch.rand(CLASSES).to(device)]

    def weighing(function, labels):
        return lambda *parts: function(
            *parts[:3], labels=labels, weights=parts[3], class_weights=parts[4]
        )

    with taking(route, device):
        _, found = differentiate(weighing(loss_of, labels), parts)
    _, exact = differentiate(weighing(exact_loss, labels.cpu()), map(on_host, parts))
    assert relative_errors(found, exact).max() <= ROUNDING


def test_a_whole_layer_runs_in_a_cuda_graph():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    (layer, labels), graph = make_layer("cuda"), torch.cuda.CUDAGraph()
    fresh = torch.where(labels % 3 == 0, -100, labels.flip(1))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = differentiate(loss_of, layer, labels=fresh)
    with torch.cuda.graph(graph):
        found = differentiate(loss_of, layer, labels=labels)
    labels.copy_(fresh)
    graph.replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
