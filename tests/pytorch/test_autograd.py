"""Derivatives of tensors: right, or refused."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import crossent
import reference

LABELS = torch.tensor([[1, -100, 4], [0, 2, 3]])
IDS = torch.tensor([[[1, 4, 1], [-1, -1, -1], [0, 2, 3]], [[2, -1, 2], [3, 3, 3], [-1, 0, 4]]])
CAPPED = {"softcap": 3.0, "temperature": 0.7}


def randn(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


CLASS_WEIGHTS = randn(5).detach().abs()
OF_LOGITS = {
    "softmax": lambda x, y: crossent.softmax(x, axis=1, **CAPPED),
    "log_softmax": lambda x, y: crossent.log_softmax(x, base=2),
    "logsumexp": lambda x, y: crossent.logsumexp(x, **CAPPED),
    "entropy": lambda x, y: crossent.softmax_entropy(x),
    "kl": lambda x, y: crossent.softmax_kl_divergence(x, y, q_softcap=2.0),
    "token_stats": lambda x, y: crossent.token_stats(x, LABELS)[:3],
    "log_probs_at": lambda x, y: crossent.log_probs_at(x, IDS.clamp(min=0), base=2),
    "padded_ids": lambda x, y: tuple(
        one.exp() for one in crossent.log_probs_at(x, IDS, softcap=3.0, temperature=y[..., 0].exp())
    ),
    "labels": lambda x, y: crossent.softmax_cross_entropy(
        x, LABELS, label_smoothing=0.1, z_loss=0.1
    ),
    "weights": lambda x, y: crossent.softmax_cross_entropy(x, LABELS, weights=y[..., 0].exp()),
    "soft": lambda x, y: crossent.softmax_cross_entropy(x, y.exp(), class_weights=CLASS_WEIGHTS),
    "sequence": lambda x, y: crossent.sequence_loss(x, LABELS, LABELS >= 0, True, False),
    "counts": lambda x, y: crossent.kl_divergence(x.exp(), y.exp(), normalize=True),
    "information": lambda x, y: crossent.information(x.sigmoid(), base=2),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", OF_LOGITS)
def test_every_mode_against_finite_differences(name, tied):
    logits = randn(2, 3, 5)
    inputs = (logits * 0 if tied else logits).detach().requires_grad_(), randn(2, 3, 5, seed=1)
    modes = {"check_forward_ad": True, "check_batched_grad": True}
    assert gradcheck(OF_LOGITS[name], inputs, fast_mode=True, **modes)
    assert gradgradcheck(OF_LOGITS[name], inputs, fast_mode=True)


def test_torch_func_with_masks_and_ignored_nan():
    logits = randn(2, 3, 5).detach()
    logits[0, 0, 2], logits[0, 1] = -torch.inf, torch.nan
    options = {"label_smoothing": 0.1, "reduction": "sum", **CAPPED}

    def loss(x, labels=LABELS):
        return crossent.softmax_cross_entropy(x, labels, **options)

    def textbook(x):
        return reference.softmax_cross_entropy(x, LABELS, **options)

    gradient = torch.func.grad(textbook)(logits)
    torch.testing.assert_close(torch.func.grad(loss)(logits), gradient)
    torch.testing.assert_close(torch.func.jacfwd(loss)(logits), gradient)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(logits, LABELS), gradient)
    hessian = torch.autograd.functional.hessian(textbook, logits)
    torch.testing.assert_close(torch.func.hessian(loss)(logits), hessian)
    torch.testing.assert_close(torch.autograd.functional.hessian(loss, logits), hessian)


OF_LAYER = {
    "loss": lambda h, w, b: crossent.linear_cross_entropy(h, w, LABELS, bias=b, z_loss=0.1),
    "weighted": lambda h, w, b: crossent.linear_cross_entropy(
        h, w, LABELS, bias=b, weights=h[..., 0].exp()
    ),
    "token_stats": lambda h, w, b: torch.stack(
        crossent.linear_token_stats(h, w, LABELS, bias=b)[:3]
    ),
    "kl": lambda h, w, b: crossent.linear_kl_divergence(h, w, h.flip(-1), w, q_bias=b),
}


@pytest.mark.parametrize("name", OF_LAYER)
def test_linear_has_first_derivatives_and_refuses_others(name, route):
    function, layer = OF_LAYER[name], (randn(2, 3, 4), randn(5, 4), randn(5))
    assert gradcheck(function, layer)

    def total(hidden):
        return function(hidden, *layer[1:]).sum()

    with pytest.raises(NotImplementedError):
        torch.autograd.grad(total(layer[0]), layer, create_graph=True)
    with pytest.raises(NotImplementedError):
        torch.func.grad(total)(layer[0])
    with pytest.raises(NotImplementedError), forward_ad.dual_level():
        total(forward_ad.make_dual(layer[0], layer[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_twice_after_scaling_in_place(dtype, route):
    layer = [randn(*shape).detach().to(dtype).requires_grad_() for shape in ((2, 3, 4), (5, 4))]
    loss = crossent.linear_cross_entropy(*layer, LABELS)
    loss *= 4  # A power of two costs no rounding.
    loss.backward(retain_graph=True)
    loss.backward()
    _, once = crossent.linear_cross_entropy_and_grad(*layer, LABELS)
    for tensor, gradient in zip(layer, once, strict=False):
        torch.testing.assert_close(tensor.grad, 8 * gradient)


def test_backward_twice_on_logits():
    logits = randn(2, 3, 5)
    loss = crossent.softmax_cross_entropy(logits, LABELS) / 4
    loss.backward(retain_graph=True)
    loss.backward()
    (expected,) = torch.autograd.grad(reference.softmax_cross_entropy(logits, LABELS), logits)
    torch.testing.assert_close(logits.grad, expected / 2)


@pytest.mark.parametrize("workspace", [None, 400])
def test_activation_checkpointing(workspace, route):
    layer = randn(2, 3, 1), randn(9, 1)

    def loss(hidden, weight):
        return crossent.linear_cross_entropy(hidden, weight, LABELS, workspace=workspace)

    found = torch.autograd.grad(checkpoint(loss, *layer, use_reentrant=False), layer)
    expected = reference.softmax_cross_entropy(layer[0] @ layer[1].T, LABELS)
    torch.testing.assert_close(found, torch.autograd.grad(expected, layer))


def test_what_has_no_derivative_is_refused():
    logits = randn(2, 3, 5)
    with pytest.raises(ValueError, match="softcap must be a Python number"):
        crossent.softmax(logits, softcap=randn())
    with pytest.raises(ValueError, match="out= cannot be differentiated"):
        crossent.softmax(logits, out=torch.empty_like(logits))


def test_writing_to_out_is_noticed_by_autograd():
    saved = randn(2, 3, 5).exp()
    out = saved.detach()
    loss, gradient = crossent.softmax_cross_entropy_and_grad(saved, LABELS, out=out)
    assert gradient is out
    assert not loss.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["softmax", "softmax_cross_entropy_and_grad"])
def test_an_out_with_a_history_is_refused_and_left_alone(name, compiles):
    out, function = randn(2, 3, 5) * 2, getattr(crossent, name)
    arguments, before = (
        [randn(2, 3, 5, seed=1).detach(), LABELS][: 1 + ("grad" in name)],
        out.clone(),
    )
    torch.compiler.reset()
    with pytest.raises((ValueError, RuntimeError), match="out requires grad"):
        (torch.compile(function, backend="aot_eager") if compiles else function)(
            *arguments, out=out
        )
    assert torch.equal(out, before)
    with torch.no_grad():
        function(*arguments, out=out)
    assert not torch.equal(out, before)


def test_autocast_and_no_grad(route):
    hidden, weight = randn(2, 3, 4).float(), randn(5, 4).float()
    with torch.autocast("cpu"):
        loss = crossent.linear_cross_entropy(hidden.bfloat16(), weight, LABELS)
        rounded = hidden @ weight.T
        of_logits = crossent.softmax_cross_entropy(rounded, LABELS)
    exact = hidden.bfloat16().double() @ weight.double().T
    expected = reference.softmax_cross_entropy(
        rounded.double() if route == "bfloat16" else exact, LABELS
    )
    assert loss.dtype == of_logits.dtype == torch.float32
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(
        torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight)
    )
    with torch.no_grad():
        assert not crossent.linear_cross_entropy(hidden, weight, LABELS).requires_grad
    with torch.inference_mode(), torch.autocast("cpu"):
        assert crossent.linear_cross_entropy(hidden.bfloat16(), weight, LABELS) == loss


def test_inputs_can_still_be_resized(route):
    inputs = torch.ones(6, 4), torch.ones(5, 4), torch.zeros(6, dtype=torch.int64)
    crossent.linear_cross_entropy(*inputs)
    assert all(tensor.untyped_storage().resizable() for tensor in inputs)


def test_large_results_are_ordinary_tensors():
    logits = randn(1100, 1000).detach().float().T.requires_grad_()
    log_p = crossent.log_softmax(logits)
    assert log_p.stride() == logits.stride()
    log_p *= 2
    log_p[:, 0].sum().backward()
    expected = -2 * logits.detach().softmax(-1)
    expected[:, 0] += 2
    torch.testing.assert_close(logits.grad, expected)


def test_a_hook_may_hand_back_a_negated_view():
    logits = randn(2, 3, 5)
    with saved_tensors_hooks(lambda one: one, negated_view):
        found = crossent.softmax_entropy(logits).sum()
    expected = reference.softmax_entropy(logits).sum()
    torch.testing.assert_close(*(torch.autograd.grad(one, logits) for one in (found, expected)))


def negated_view(tensor):
    """The same values, in memory that holds their negatives."""
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view
