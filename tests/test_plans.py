"""One plan serves any number of rows and any value of an option, and only calls that it fits."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch

import crossent
import reference
from backends.on_torch import multiplying
from crossent.frameworks.engine import Plan
from crossent.frameworks.numpy import NUMPY
from crossent.frameworks.torch.engine import ENGINE

CLASSES = 11


@pytest.fixture(autouse=True)
def plans_made():
    with (
        mock.patch.object(ENGINE, "plans", {}),
        mock.patch.object(NUMPY, "plans", {}),
        mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as spy,
    ):
        yield spy


def randn(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )


def labels_for(rows, classes=CLASSES):
    return torch.arange(int(np.prod(rows))).reshape(rows) % classes


def check(name, logits, *arguments, **options):
    """On tensors with a gradient, and on arrays."""
    logits.requires_grad_()
    found, expected = (
        getattr(lib, name)(logits, *arguments, **options) for lib in (crossent, reference)
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), logits) for one in (found, expected))
    )
    arrays = [one.detach().numpy() for one in (logits, *arguments)]
    options = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    np.testing.assert_allclose(getattr(crossent, name)(*arrays, **options), expected.detach())


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "shift": True}])
def test_new_numbers_of_rows_make_no_plan(plans_made, options):
    for rows in (3, 7), (2, 2), (5, 4000), (40, 3):
        check("softmax_cross_entropy", randn(*rows, CLASSES), labels_for(rows), **options)
        check("softmax", randn(*rows, CLASSES))
    assert plans_made.call_count == 4


def test_any_sequence_of_shapes_gives_each_its_own_answer():
    """Sizes of 0 and 1, and equal ones, change what a call means."""
    rng = np.random.default_rng(0)
    for _ in range(150):
        *rows, classes = rng.choice([1, 2, 3, 5], rng.integers(2, 4)).tolist()
        logits, labels = randn(*rows, classes), labels_for(rows, classes)
        options = [
            {"class_weights": randn(classes).abs()},
            {"shift": len(rows) == 2, "reduction": "none"},
            {"temperature": randn(*rows).exp()},
        ][rng.integers(3)]
        check("softmax_cross_entropy", logits, labels, **options)
        moved = crossent.softmax(logits.detach(), axis=0)
        torch.testing.assert_close(moved, logits.detach().softmax(0))


def test_a_few_long_rows_give_the_same_bits_after_many():
    few, many = (randn(rows, 40_000).float() for rows in (2, 12))
    first = crossent.logsumexp(few)
    ENGINE.plans.clear()
    crossent.logsumexp(many)
    assert torch.equal(crossent.logsumexp(few), first)


def test_other_rows_do_not_excuse_a_mismatch():
    crossent.softmax_cross_entropy(randn(4, CLASSES), labels_for((4,)))
    with pytest.raises(ValueError, match="shape mismatch"):
        crossent.softmax_cross_entropy(randn(6, CLASSES), labels_for((4,)))
    crossent.softmax_cross_entropy(randn(4, 4), labels_for((4,), 4), class_weights=randn(4).abs())
    with pytest.raises(ValueError, match="shape mismatch"):
        crossent.softmax_cross_entropy(randn(6, 4), labels_for((6,), 4), class_weights=randn(6))


def test_out_may_overlap_for_any_number_of_rows():
    for rows in 3, 40:
        memory = randn(rows + 2, CLASSES)
        expected = memory[:rows].softmax(-1)
        torch.testing.assert_close(crossent.softmax(memory[:rows], out=memory[2:]), expected)


@pytest.mark.parametrize("workspace", [None, 6000])
def test_a_layer_takes_each_route_by_its_rows(plans_made, workspace):
    for rows, classes in (7, 7), (9, 9), (3, 9), (300, 9), (20, 9), (5, 9):
        layer = randn(rows, 4).requires_grad_(), randn(classes, 4).requires_grad_()
        labels = labels_for((rows,), classes)
        found = crossent.linear_cross_entropy(*layer, labels, workspace=workspace)
        expected = reference.softmax_cross_entropy(layer[0] @ layer[1].T, labels)
        torch.testing.assert_close(*(torch.autograd.grad(one, layer) for one in (found, expected)))
    assert plans_made.call_count == 3


def test_new_values_of_options_make_no_plan(plans_made):
    logits, labels = randn(4, CLASSES), labels_for((4,))
    for step in np.linspace(0.1, 0.9, 5):
        options = {"temperature": 3 * step, "softcap": 4 + step, "logit_scale": step}
        options |= {"label_smoothing": step, "z_loss": step / 9, "reduction": "none"}
        check("softmax_cross_entropy", logits, labels, **options)
        check("softmax_js_divergence", logits, randn(4, CLASSES).flip(0), beta=step)
    assert plans_made.call_count == 4


def test_each_backward_pass_has_the_options_of_its_own_call():
    logits = randn(4, CLASSES).requires_grad_()
    found, expected = (
        sum(lib.softmax_entropy(logits, temperature=t).sum() for t in (0.3, 0.6, 3.0))
        for lib in (crossent, reference)
    )
    torch.testing.assert_close(*(torch.autograd.grad(one, logits) for one in (found, expected)))


def test_values_that_a_plan_does_not_hold_for():
    logits, labels = randn(4, CLASSES), labels_for((4,))
    for smoothing in 0.5, 1.0, 0.0, 0.25:
        check("softmax_cross_entropy", logits, labels, label_smoothing=smoothing)
    for bad in 1.5, -0.5, float("nan"):
        with pytest.raises(ValueError, match=f"label_smoothing must be .* got {bad}"):
            crossent.softmax_cross_entropy(logits, labels, label_smoothing=bad)
    for number in 3.5, 10.5:  # These two are used outside the kernel.
        check("softmax_entropy", logits, base=number)
        check("softmax_entropy", logits, logit_scale=number, temperature=randn(4).exp())


def test_a_call_that_fails_leaves_no_plan():
    hidden, weight = randn(3, 4), randn(CLASSES, 4)
    with (
        mock.patch("crossent.kernels.picks.largest", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        crossent.linear_top_k(hidden, weight, 1)
    assert not ENGINE.plans
    for k in True, 1:
        ids = crossent.linear_top_k(hidden, weight, k).ids
        assert torch.equal(ids, (hidden @ weight.T).argmax(-1, keepdim=True))


@pytest.mark.parametrize("route", ["PyTorch", "OpenBLAS", "bfloat16"])
def test_a_repeated_layer_of_one_tile_takes_under_100_python_calls(route):
    dtype, calls = torch.bfloat16 if route == "bfloat16" else torch.float32, []
    layer = [randn(rows, 256).to(dtype).requires_grad_() for rows in (250, 2100)]
    with multiplying(route):
        for labels in [labels_for((250,))] * 2:
            calls.clear()
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
            try:
                crossent.linear_cross_entropy(*layer, labels).backward()
            finally:
                sys.setprofile(None)
    assert 20 < sum("mock" not in code.co_filename for code in calls) <= 100


def free(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)


@pytest.mark.parametrize("keep", [0, 64])
@pytest.mark.parametrize("route", ["PyTorch", "OpenBLAS", "bfloat16", "compiled"])
def test_a_weight_whose_storage_was_freed_is_refused(route, keep):
    """FSDP frees one after its module's forward pass."""
    hidden, weight, labels = randn(6, 4).requires_grad_(), randn(CLASSES, 4), labels_for((6,))
    function = crossent.linear_token_stats
    if route == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager")
    with multiplying(route):
        earlier = function(hidden, weight, labels).log_prob.sum()
        free(weight, keep)
        with pytest.raises(ValueError, match=r"shape \(11, 4\) has no memory"):
            function(hidden, weight, labels)
        with pytest.raises(ValueError, match="no memory"):
            earlier.backward()


@pytest.mark.parametrize("view", [lambda b: b[1:], lambda b: b.T, lambda b: b[:, ::2]])
def test_a_view_past_the_end_of_its_storage_is_refused(view):
    logits = view(randn(4, CLASSES))
    crossent.softmax(logits)
    free(logits, 4 * CLASSES * 8 - 8)
    with pytest.raises(ValueError, match="no memory"):
        crossent.softmax(logits)
