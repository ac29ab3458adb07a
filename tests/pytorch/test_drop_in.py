"""`crossent.torch` against PyTorch's own loss."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import crossent.torch


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3, 4)])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("plain", [True, False])
def test_same_loss_and_gradient(shape, soft, reduction, plain):
    torch.manual_seed(0)
    logits, axis = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True),
        min(len(shape) - 1, 1),
    )
    target = torch.rand_like(logits) if soft else torch.rand_like(logits).argmax(axis)
    options = {"reduction": reduction}
    if not plain:
        options |= {"weight": torch.rand(5).double(), "label_smoothing": 0.2}
        options |= {"ignore_index": 2} if not soft and axis else {}
    ours = crossent.torch.CrossEntropyLoss(**options)(logits, target)
    theirs = F.cross_entropy(logits, target, **options)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.rand_like(theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, logits, upstream) for loss in (ours, theirs))
    )


def test_same_signature():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name in "cross_entropy", "binary_cross_entropy_with_logits":
        assert parameters(getattr(crossent.torch, name)) == parameters(getattr(F, name))


def test_binary_loss_on_pytorchs_own_samples():
    from torch.testing._internal import common_methods_invocations as samples

    drawn = samples.sample_inputs_binary_cross_entropy_with_logits(None, "cpu", torch.float64, True)
    for count, sample in enumerate(drawn, 1):  # noqa: B007
        leaves = sample.input, *sample.args
        ours = crossent.torch.BCEWithLogitsLoss(**sample.kwargs)(*leaves)
        theirs = F.binary_cross_entropy_with_logits(*leaves, **sample.kwargs)
        torch.testing.assert_close(ours, theirs)
        upstream = torch.rand_like(theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, leaves, upstream) for loss in (ours, theirs))
        )
    assert count > 20


def test_what_crossents_own_losses_refuse_follows_pytorch():
    logits, targets = torch.tensor([[2.0], [-1.0]]), torch.tensor([[-100.0], [1.5]])
    for name in "cross_entropy", "binary_cross_entropy_with_logits":
        ours, theirs = (getattr(lib, name)(logits, targets) for lib in (crossent.torch, F))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_older_ways_to_call_it():
    logits = torch.tensor([[1.0, 2.0, 4.0], [0.0, 1.0, 0.0]])
    for arguments in (
        (logits, torch.tensor([0, 2]), None, False),
        (logits, torch.tensor([0, 2], dtype=torch.uint8)),
        (logits[0], torch.tensor([1])),
    ):
        torch.testing.assert_close(
            crossent.torch.cross_entropy(*arguments), F.cross_entropy(*arguments)
        )


def test_integer_targets_shaped_like_the_logits_are_refused():
    logits, labels = torch.randn(4, 1), torch.tensor([[1], [0], [1], [0]])
    with pytest.raises(RuntimeError):
        torch.nn.functional.cross_entropy(logits, labels)
    with pytest.raises(ValueError, match="must hold probabilities in a float type"):
        crossent.torch.cross_entropy(logits, labels)


def test_a_tensor_as_label_smoothing_and_logits_changed_after_the_loss():
    weight, labels = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 2, 1, 1])

    def gradient(function):
        logits = weight * 2
        loss = function(logits, labels, label_smoothing=torch.tensor(0.25))
        logits.zero_()
        return torch.autograd.grad(loss, weight)

    expected = gradient(torch.nn.functional.cross_entropy)
    torch.testing.assert_close(gradient(crossent.torch.cross_entropy), expected)


def test_changed_logits_are_refused_where_the_backward_pass_reads_them():
    logits = torch.randn(4, 3, requires_grad=True) * 2
    losses = crossent.torch.cross_entropy(logits, torch.tensor([0, 2, 1, 1]), reduction="none")
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses.sum().backward()
