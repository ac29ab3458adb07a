"""The trial of Triton, the path without it, and how much a call asks of the device."""

import ctypes
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import crossent
from backends.on_torch import choosing
from crossent.formulas.operands import named
from crossent.formulas.reductions import row_weight
from crossent.frameworks.torch import devices, modes, ops, triton_trial  # noqa: F401
from crossent.frameworks.torch.products import TensorDevice
from launches import Launches

pytest.importorskip("triton")
from crossent.kernels.gpu import calls
from interpreter import as_gpu, launching_with


@pytest.fixture
def untried():
    """CPU tensors stand for those of a GPU that Triton supports."""
    with (
        as_gpu(),
        mock.patch.object(devices, "has_gpu_kernels", triton_trial.has_gpu_kernels),
        mock.patch.object(devices, "has_fused_kernels", triton_trial.has_fused_kernels),
        mock.patch.object(triton_trial, "_is_supported", return_value=True),
        mock.patch.dict(triton_trial._verdicts, clear=True),
    ):
        yield


def check_a_loss(rows):
    logits, labels = torch.randn(rows, 9), torch.arange(rows)
    torch.testing.assert_close(
        crossent.softmax_cross_entropy(logits, labels), F.cross_entropy(logits, labels)
    )


def write_zeros(launch, device):
    def run(addresses):
        for argument, buffer, at in zip(
            launch.variant.arguments, launch.values, addresses, strict=True
        ):
            if argument.slot.name.startswith("result"):
                ctypes.memset(at, 0, buffer.span)

    return run


@pytest.mark.parametrize(
    ("launch", "cause"),
    [(RuntimeError("Failed to find C compiler"), "C compiler"), (write_zeros, "came out wrong")],
)
def test_a_triton_that_does_not_work_is_left_with_one_warning(untried, launch, cause):
    with (
        mock.patch.object(calls, "launcher", side_effect=launch),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        # The garbage of any earlier test may be collected now, and warn of its open files.
        warnings.simplefilter("ignore", ResourceWarning)
        for rows in 2, 3:
            check_a_loss(rows)
    assert [cause in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_that_works_is_used_and_never_tried_in_a_capture(untried):
    with mock.patch.object(calls, "launcher", side_effect=calls.launcher) as launch:
        with mock.patch.object(triton_trial, "_is_capturing", return_value=True):
            check_a_loss(2)
        assert not launch.called
        triton_trial.has_gpu_kernels(torch.device("cpu"))
        launch.reset_mock()
        check_a_loss(2)  # The call in the capture has left no plan behind.
        assert launch.called


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_fused_kernel_that_does_not_work_is_left_for_the_others(untried, is_broken, is_traced):
    """A tracer has been promised packed logits by the time of the trial."""
    launcher, multiplies = calls.launcher, []

    def launch(one, device):
        multiplies.append(one.variant.multiplies)
        return (write_zeros if is_broken and multiplies[-1] else launcher)(one, device)

    torch.manual_seed(0)
    layer = [torch.randn(rows, 8).bfloat16().requires_grad_() for rows in (5, 30)]
    labels, function = torch.arange(5), crossent.linear_cross_entropy
    torch.compiler.reset()
    function = torch.compile(function, backend="aot_eager") if is_traced else function
    with (
        mock.patch.object(calls, "launcher", launch),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        found = torch.autograd.grad(function(*layer, labels), layer)
    plain = F.cross_entropy(layer[0].double() @ layer[1].double().T, labels)
    torch.testing.assert_close(found, torch.autograd.grad(plain, layer), rtol=0.016, atol=2e-3)
    assert sum("fused kernels do not work" in str(one.message) for one in caught) == is_broken
    assert sum(multiplies) == (1 if is_broken else 2)


def test_the_trial_declares_no_second_operand_of_a_name(untried):
    """An operator finds its operands by name."""
    logits, labels = torch.randn(4, 9, requires_grad=True), torch.arange(4)
    check_a_loss(2)
    assert row_weight() is row_weight(None) is named("weighted_one")
    loss = torch.compile(crossent.softmax_cross_entropy, backend="aot_eager")(logits, labels)
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels))


def test_a_tensor_whose_storage_was_freed_is_refused():
    logits = torch.randn(4, 9)
    logits.untyped_storage().resize_(0)
    with as_gpu(), pytest.raises(ValueError, match="no memory"):
        crossent.softmax(logits)


def test_the_layer_is_kept_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.crossent.linear.default.tags
    assert torch.Tag.cudagraph_unsafe not in torch.ops.crossent.rows.default.tags


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_without_triton_a_layer_takes_three_products_in_its_type(dtype, autocast):
    torch.manual_seed(0)
    wide = [
        part.to(dtype).double().requires_grad_()
        for part in (torch.randn(40, 16), torch.randn(900, 16) / 4)
    ]
    layer, labels = (
        [p.detach().to(torch.float32 if autocast else dtype).requires_grad_() for p in wide],
        torch.randint(900, (40,)),
    )
    with (
        choosing(has_cpu_kernels=False),
        mock.patch.object(
            TensorDevice, "multiply", autospec=True, side_effect=TensorDevice.multiply
        ) as spy,
        torch.autocast("cpu", dtype, autocast),
    ):
        found = torch.autograd.grad(crossent.linear_cross_entropy(*layer, labels), layer)
        plain = torch.autograd.grad(F.cross_entropy(layer[0] @ layer[1].T, labels), layer)
    assert [(call.args[1].dtype, call.args[2].dtype) for call in spy.call_args_list] == [
        (dtype, dtype)
    ] * 3
    exact = torch.autograd.grad(F.cross_entropy(wide[0] @ wide[1].T, labels), wide)
    for ours, theirs, gradient in zip(found, plain, exact, strict=True):
        # It rounds what a plain layer rounds, so the two errors differ only by chance.
        assert (ours - gradient).norm() <= 1.05 * (theirs - gradient).norm()


def launches_of(function):
    with (
        launching_with(lambda *_: counter.counts.update(["kernel"])),
        mock.patch.object(modes, "_count_dispatch_modes", int),  # The counter traces nothing.
        Launches() as counter,
    ):
        return function(), counter.counts


def test_a_mean_loss_is_two_launches_forward_and_one_backward():
    logits, labels = torch.empty(4096, 1000, requires_grad=True), torch.zeros(4096, dtype=int)
    loss, forward = launches_of(lambda: crossent.softmax_cross_entropy(logits, labels))
    one = torch.ones(())
    _, backward = launches_of(lambda: torch.autograd.grad(loss, logits, one))
    assert (forward, backward) == ({"kernel": 2}, {"kernel": 1})
