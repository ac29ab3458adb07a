"""Every function under each of PyTorch's transformations, at sizes that were not traced."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import crossent
import crossent.torch
import everything
import reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second, third):
        return self.function(first, second, third)


def tensors(batch):
    return tuple(map(torch.from_numpy, everything.inputs(batch)))


def exported(function, example, varying=(True, True, True)):
    shapes = [{0: torch.export.Dim.DYNAMIC} if varies else None for varies in varying]
    return torch.export.export(Calling(function), example, dynamic_shapes=shapes)


def total(*arrays):
    return sum(result.sum() for result in everything.results(*arrays))


def check_with_backward(function, batch=5, **how):
    logits, *others = tensors(batch)
    found = function(logits.requires_grad_(), *others)
    (gradient,) = torch.autograd.grad(sum(result.sum() for result in found), logits, **how)
    everything.check([r.detach() for r in found], gradient.detach(), everything.inputs(batch))


def test_export_keeps_gradients_and_holds_standard_operations():
    program = exported(everything.results, tensors(2))
    assert "crossent" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    check_with_backward(program.module())


def test_an_exported_layer_keeps_its_gradients():
    def layer(rows):
        torch.manual_seed(rows)
        return torch.randn(rows, 4), torch.randn(6, 4), torch.randint(6, (rows,))

    module = exported(crossent.linear_cross_entropy, layer(3), (True, False, True)).module()
    *factors, labels = layer(8)
    hidden, weight = (factor.requires_grad_() for factor in factors)
    found = torch.autograd.grad(module(hidden, weight, labels), factors)
    expected = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, labels), factors)
    torch.testing.assert_close(found, expected)


def test_a_trace_made_without_gradients_holds_for_any_batch():
    with torch.no_grad():
        traced = torch.jit.trace(everything.results, tensors(2), check_trace=False, strict=False)
    check_with_backward(traced)


def test_a_backward_pass_that_is_recorded():
    check_with_backward(everything.results, create_graph=True)


def test_compile_with_a_second_batch_size():
    compiled = torch.compile(everything.results, fullgraph=True, backend="aot_eager")
    for batch in (2, 5):
        check_with_backward(compiled, batch)


@pytest.mark.parametrize("mask", [-np.inf, everything.LOWEST])
def test_torch_func(mask):
    arrays = everything.inputs(2, mask)
    logits, labels, p = map(torch.from_numpy, arrays)
    if mask == everything.LOWEST:  # Smoothing would spread onto such a class.
        logits[:, list(everything.FUNCTIONS).index("loss"), :, -1] = -torch.inf
    everything.check(None, torch.func.grad(total)(logits, labels, p), arrays)
    direction = torch.rand(logits.shape)
    _, slope = torch.func.jvp(lambda x: total(x, labels, p), (logits,), (direction,))
    expected = (everything.expected(*arrays)[1] * direction.numpy()).sum()
    assert slope.item() == pytest.approx(expected, rel=1e-4)
    found = torch.func.vmap(everything.results)(
        *(x.expand(2, *x.shape) for x in (logits, labels, p))
    )
    everything.check([result[1] for result in found], None, arrays)


def test_second_derivatives_beside_masks():
    logits, labels, p = tensors(2)
    direction = torch.rand(logits.shape) * logits.isfinite()

    (gradient,) = torch.autograd.grad(
        total(logits.requires_grad_(), labels, p), logits, create_graph=True
    )
    (curvature,) = torch.autograd.grad((gradient * direction).sum(), logits)
    # Differences, since PyTorch's own second derivatives have NaN beside -inf.
    late, early = (
        everything.expected(
            (logits.detach().double() + step * direction).numpy(), labels.numpy(), p.numpy()
        )[1]
        for step in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(curvature, (late - early) / 2e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("option", "values"),
    [("normalizer", [3, 7, 12, 5]), ("temperature", [0.5 + 0.1 * k for k in range(12)])],
)
def test_compile_with_an_option_that_changes(option, values):
    torch.compiler.reset()
    logits, labels = torch.randn(4, 6, dtype=torch.float64), torch.tensor([0, 5, -100, 2])

    def loss(logits, value, lib=crossent):
        return lib.softmax_cross_entropy(logits, labels, **{option: value})

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for value in values:
        torch.testing.assert_close(compiled(logits, value), loss(logits, value, reference))


def test_a_replayed_graph_refuses_a_backward_pass():
    logits, labels = torch.randn(4, 6), torch.tensor([0, 5, 1, 2])
    graph = make_fx(lambda x, y: crossent.softmax_cross_entropy(x, y))(logits, labels)
    loss = graph(logits.requires_grad_(), labels)
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels))
    with pytest.raises(NotImplementedError, match="without their derivatives"):
        loss.backward()


def test_onnx():
    def heads(logits, labels, p):
        return crossent.softmax(logits * p), crossent.log_softmax(logits), labels + 1

    example, other = ((x[:, -1].contiguous(), y, p) for x, y, p in (tensors(2), tensors(5)))
    model = torch.onnx.export(exported(heads, example), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {one.name: x.numpy() for one, x in zip(session.get_inputs(), other, strict=True)}
    found, (logits, _, p) = session.run(None, feed), other
    np.testing.assert_allclose(found[0], (logits * p).softmax(-1), rtol=1e-5)
    np.testing.assert_allclose(found[1], logits.log_softmax(-1), rtol=1e-5)
