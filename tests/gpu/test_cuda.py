"""What only a real GPU can show, and as much of it as shows without one."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import crossent
import crossent.torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_input(device, rows=64, classes=50_257, seed=0):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(4, rows // 4, classes, device=device)
    labels = torch.randint(classes, logits.shape[:-1], device=device)
    return (
        logits,
        labels,
        torch.rand(labels.shape, device=device),
        torch.rand(classes, device=device),
    )


def every_loss(logits, labels, weights, class_weights):
    """Values and gradients, with options that reach each branch around the kernels."""
    leaf = logits.detach().requires_grad_()
    everything = {"weights": weights, "class_weights": class_weights, "label_smoothing": 0.1}
    losses = [
        crossent.softmax_cross_entropy(leaf, labels),
        crossent.softmax_cross_entropy(leaf, labels, shift=True, z_loss=1e-4, **everything),
        crossent.softmax_cross_entropy(leaf, logits.softmax(-1), **everything),
        crossent.softmax_cross_entropy(leaf, labels, normalizer=weights.sum(), base=2),
        crossent.softmax_cross_entropy(leaf, labels, normalizer=0),
        crossent.softmax_cross_entropy(leaf[0, 0], labels[0, 0], class_weights=class_weights),
        crossent.torch.cross_entropy(leaf[0], labels[0], class_weights, label_smoothing=0.1),
        crossent.sequence_loss(leaf, labels, weights),
        crossent.sequence_loss(leaf, labels, None, False, False, True, False).sum(),
        crossent.token_stats(leaf, labels, base=2).entropy.sum(),
        crossent.softmax_kl_divergence(logits.flip(0), leaf).sum(),
    ]
    return [
        *(loss.detach() for loss in losses),
        *torch.autograd.grad(sum(losses), leaf),
        *crossent.softmax_cross_entropy_and_grad(logits, labels, **everything),
        *crossent.sequence_loss_and_grad(logits, labels, weights),
    ]


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        tensors = [v for v in tree_leaves((args, kwargs, results)) if isinstance(v, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), function
        return results


def test_losses_neither_read_the_device_nor_copy_to_it():
    """Meta tensors have no values, so waiting for one raises."""
    arrays = make_input("meta")
    with NoHostTensors():
        assert all(result.is_meta for result in every_loss(*arrays))


@needs_gpu
def test_cuda_graph_capture():
    arrays, fresh = make_input("cuda"), make_input("cuda", seed=1)
    expected = every_loss(*fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_loss(*arrays)
    for array, values in zip(arrays, fresh, strict=True):
        array.copy_(values)
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@needs_gpu
def test_a_second_stream():
    arrays = make_input("cuda")
    expected, late = every_loss(*arrays), torch.zeros_like(arrays[0])
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # A kernel on any other stream would run during this wait, and see zeros.
        torch.cuda._sleep(1_000_000_000)
        results = every_loss(late.copy_(arrays[0]), *arrays[1:])
    stream.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    logits, labels, *_ = make_input("cuda:1")
    expected = cross_entropy(logits.double().mT, labels).float()
    torch.testing.assert_close(crossent.softmax_cross_entropy(logits, labels), expected)


@needs_gpu
@pytest.mark.parametrize(("rows", "classes"), [(43_000, 50_257), (1, 2**31 + 77), (2**28 + 5, 8)])
def test_more_than_2_to_the_31_logits(rows, classes):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    logits = torch.zeros(rows, classes, dtype=torch.bfloat16, device="cuda")
    labels = torch.full((rows,), classes - 1, device="cuda")
    logits[-1, -1] = 20
    assert crossent.token_stats(logits[-1], labels[-1]).argmax == classes - 1
    loss, gradient = crossent.softmax_cross_entropy_and_grad(
        logits, labels, reduction="none", out=logits
    )
    rest = (classes - 1) * math.exp(-20)
    assert loss[-1].item() == pytest.approx(math.log1p(rest), rel=1e-5)
    assert torch.allclose(loss[:-1], loss.new_tensor(math.log(classes)))
    expected = [math.exp(-20) / (1 + rest), -rest / (1 + rest)]
    assert gradient[-1, -2:].tolist() == pytest.approx(expected, rel=2**-8, abs=0)


def test_offsets_beyond_2_to_the_31(device):
    """Rows 2**30 elements apart, in memory of which only they are touched."""
    logits = torch.empty(2**31 + 512, dtype=torch.bfloat16, device=device)
    logits = logits.as_strided((3, 300), (2**30 + 1, 1)).copy_(torch.randn(3, 300))
    for view in (logits, logits.T):
        expected = view.double().softmax(-1).bfloat16()
        torch.testing.assert_close(crossent.softmax(view, out=view), expected)
