"""Each way of laying threads over logits, against float64."""

from unittest import mock

import numpy as np
import pytest
import torch

import crossent
import reference
from compare import assert_relative, assert_rowwise, ulps


def host(tensor):
    return (
        tensor.detach().cpu().double().numpy()
        if tensor.is_floating_point()
        else tensor.cpu().numpy()
    )


def normal(device, *shape, dtype=torch.float32, seed=0):
    values = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype)


def labels_for(logits):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(logits.shape[-1], logits.shape[:-1], generator=generator).to(logits.device)


def check_loss(logits, labels, out=None, **options):
    options["reduction"] = "none"
    (expected,), (gradient,) = reference.evaluate(
        reference.softmax_cross_entropy, [host(logits)], host(labels), **options
    )
    loss, found = crossent.softmax_cross_entropy_and_grad(logits, labels, out=out, **options)
    assert_relative(host(loss), expected, 1e-5)
    assert_rowwise(host(found), gradient, max(torch.finfo(found.dtype).eps, 1e-5))


VIEWS = {
    "all but the last position": lambda x: x[:, :, :-1],
    "off the alignment": lambda x: x[..., 1:],
    "a padded vocabulary": lambda x: x[..., :-1],
    "every other class": lambda x: x[..., ::2],
    "three axes that do not join": lambda x: x[:, 1:, ::2].permute(2, 0, 1, 3),
    "channels first": lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1),
    "broadcast": lambda x: x[:1, :1].expand(x.shape),
}


@pytest.mark.parametrize("classes", [12, 272])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(device, view, classes):
    logits = VIEWS[view](normal(device, 2, 3, 3, classes, dtype=torch.bfloat16))
    check_loss(logits, labels_for(logits))


@pytest.mark.parametrize("classes", [257, 1031, 17_001])
def test_rows_at_every_alignment_in_place(device, classes):
    """Labels and peaks lie among the classes before and after the whole vectors."""
    memory = normal(device, 10, classes, dtype=torch.float16)
    logits, labels = memory[:9], torch.tensor([0, 1, 6, 7, 8, -100, -1, -2, -7], device=device)
    labels[6:] += classes
    logits[::2, -1] = logits[1::2, 0] = 14
    beyond = memory[9].clone()
    check_loss(logits, labels, out=logits)
    assert torch.equal(memory[9], beyond)


def test_out_may_overlap_the_inputs(device):
    memory = normal(device, 7, 300)
    check_loss(memory[:6], labels_for(memory[:6]), out=memory[1:])
    square = normal(device, 40, 40)
    check_loss(square, labels_for(square), out=square.T)
    logits, targets = normal(device, 5, 300), normal(device, 5, 300, seed=1).softmax(-1)
    check_loss(logits, targets, out=targets)


def test_out_touches_nothing_around_it(device):
    logits, memory = normal(device, 5, 301), torch.full((7, 305), 7.0, device=device)
    check_loss(logits, labels_for(logits), out=memory[1:-1, 3:-1])
    memory[1:-1, 3:-1] = 7.0
    assert (memory == 7.0).all()


def needs_64_bit_indices(device, dtype):
    """Enough for parts of several strips. Some parts are wholly masked, and peaks are tied."""
    logits = normal(device, 3, 70_001, dtype=dtype)
    logits[0, :40_000] = -torch.inf
    logits[1, [69_999, 41_000, 2_100, 300]] = 15
    logits[2] = torch.nan
    return logits, torch.tensor([70_000, 2_100, -100], device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_few_long_rows_are_cut_into_parts(device, dtype):
    from crossent.kernels.gpu import calls

    logits, labels = needs_64_bit_indices(device, dtype)
    expected = reference.token_stats(logits.cpu().double(), labels.cpu())
    with mock.patch.object(calls, "launcher", side_effect=calls.launcher) as launch:
        found = crossent.token_stats(logits, labels)
    assert max(call.args[0].grid[1] for call in launch.call_args_list) > 1
    for actual, wanted in zip(found, expected, strict=True):
        assert_relative(host(actual), host(wanted), 1e-5)
    assert found.argmax[1] == 300


def test_long_rows_in_place_with_options(device):
    logits, labels = needs_64_bit_indices(device, torch.bfloat16)
    check_loss(logits, labels, out=logits, label_smoothing=0.1, z_loss=1e-3, temperature=0.7)


def test_more_parts_than_a_warp_merges_at_once(device):
    """Rows lie side by side, so a part has only 128 classes."""
    p, q = normal(device, 4200, 2).T, normal(device, 4200, 2, seed=1).T
    expected = reference.softmax_kl_divergence(p.cpu().double(), q.cpu().double())
    assert_relative(host(crossent.softmax_kl_divergence(p, q)), host(expected), 1e-6)


def test_more_rows_than_one_program_adds_up(device):
    from crossent.kernels.gpu import passes

    logits = normal(device, 4 * 1100 + 3, 2)
    labels = labels_for(logits)
    with mock.patch.object(passes, "_MAX_TERMS", 4400):
        loss = crossent.softmax_cross_entropy(logits, labels, ignore_index=0)
    expected = reference.softmax_cross_entropy(logits.cpu().double(), labels.cpu(), ignore_index=0)
    assert_relative(host(loss), host(expected), 1e-6)


def test_a_label_beyond_the_last_part_is_nan(device):
    logits = normal(device, 2, 33_000, dtype=torch.bfloat16)
    labels = torch.tensor([33_000, 32_999], device=device)
    loss, gradient = crossent.softmax_cross_entropy_and_grad(logits, labels, reduction="none")
    assert loss.isnan().tolist() == gradient.isnan().all(-1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_input_keeps_small_losses_and_huge_logits(device, dtype):
    logits = normal(device, 6, 1000, dtype=dtype)
    logits[:4, 0] = torch.tensor([30.0, 60.0, 80.0, 90.0])
    logits[4], logits[5, 1:] = torch.finfo(dtype).min, torch.finfo(dtype).max
    gaps = host(logits)[:, 1:] - host(logits)[:, :1]
    expected = np.logaddexp(0, np.logaddexp.reduce(gaps, -1))
    labels = torch.zeros(6, dtype=torch.int64, device=device)
    loss = crossent.softmax_cross_entropy(logits, labels, reduction="none")
    assert_relative(host(loss), expected, 1e-5)
    assert not crossent.softmax_kl_divergence(logits, logits, temperature=3.0).any()


def test_float32_exponential_is_within_2_ulp(device):
    """Beside a peak that dwarfs the sum, a probability is one exponential."""
    rng = np.random.default_rng(0)
    peaks = np.array([[0.0], [0.3], [-41.7], [354.0], [356.0], [-3000.3], [1e6]])
    logits = (peaks - rng.uniform(25, 103, (len(peaks), 1000))).astype(np.float32)
    logits[:, :1] = peaks
    exact = np.exp(logits.astype(np.float64) - logits[:, :1])
    found = crossent.softmax(torch.from_numpy(logits).to(device)).cpu().numpy()
    assert ulps(found, exact / exact.sum(-1, keepdims=True)) <= 2


def test_tanh_is_within_3_ulp(device):
    """The logsumexp of one class is its capped logit."""
    x = np.concatenate([np.geomspace(1e-30, 1e30, 200), np.linspace(-4, 4, 800)]).astype(np.float32)
    found = crossent.logsumexp(torch.from_numpy(x[:, None]).to(device), softcap=1.0)
    assert ulps(found.cpu().numpy(), np.tanh(x.astype(np.float64))) <= 3
