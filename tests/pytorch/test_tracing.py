"""`torch.compile`, and the operators behind it."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import crossent
import crossent.torch


def everything(hidden, weight, labels):
    logits = hidden @ weight.T
    p = crossent.softmax(logits, axis=1)
    return [
        crossent.log_softmax(logits, softcap=3.0),
        crossent.logsumexp(logits),
        crossent.softmax_entropy(logits, base=2),
        crossent.softmax_kl_divergence(logits, logits, q_logit_scale=0.5),
        *crossent.token_stats(logits, labels, shift=True)[:3],
        crossent.softmax_cross_entropy(logits, labels, label_smoothing=0.1, z_loss=1e-3),
        crossent.softmax_cross_entropy(logits, p, class_weights=weight[:, 0].detach().exp()),
        *crossent.softmax_cross_entropy_and_grad(logits, labels),
        crossent.sequence_loss(logits, labels, labels >= 0),
        crossent.entropy(p, axis=1),
        crossent.information(p),
        crossent.torch.cross_entropy(logits.transpose(1, 2), labels),
        crossent.linear_cross_entropy(hidden, weight, labels, shift=True),
        crossent.linear_cross_entropy(hidden, weight, labels, reduction="none"),
        crossent.linear_cross_entropy_and_grad(hidden, weight, labels)[1].weight,
        crossent.linear_token_stats(hidden, weight, labels).entropy,
        crossent.linear_kl_divergence(hidden, weight, hidden * 2, weight),
        crossent.linear_js_divergence(hidden, weight, hidden * 2, weight, mask=labels >= 0),
        *crossent.linear_log_probs_at(hidden, weight, labels.clamp(min=-1)[..., None]),
        crossent.linear_top_k(hidden, weight, 2).log_prob,
        crossent.linear_cross_entropy_and_stats(hidden, weight, labels)[1].entropy,
        crossent.torch.linear_cross_entropy(hidden[0], weight, labels[0]),
    ]


def training_losses(hidden, weight, labels):
    fused = crossent.linear_cross_entropy(hidden, weight, labels)
    return [fused, crossent.torch.cross_entropy((hidden @ weight.T).transpose(1, 2), labels)]


def step(function, length):
    torch.manual_seed(length)
    layer = torch.randn(2, length, 4, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    labels = torch.randint(7, (2, length))
    labels[0, 1] = -100
    results = function(*layer, labels)
    return results, torch.autograd.grad(sum(r.square().sum() for r in results), layer)


@pytest.mark.parametrize(
    ("function", "compiler"), [(everything, "aot_eager"), (training_losses, "inductor")]
)
def test_compiles_as_one_graph(function, compiler):
    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    for length in (3, 5):  # The second is compiled for any length.
        torch.testing.assert_close(
            step(compiled, length), step(function, length), rtol=1e-4, atol=1e-4
        )


def test_the_first_call_may_be_compiled():
    code = """import torch, crossent
loss = torch.compile(crossent.softmax_cross_entropy, fullgraph=True, backend="aot_eager")
logits = torch.zeros(2, 4, requires_grad=True)
print(loss(logits, torch.tensor([1, 4]), base=2, reduction="none").tolist())"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "[2.0, nan]\n", run.stderr


def test_opcheck_on_the_calls_that_are_made():
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "crossent":
                calls.append((function, args))
            return function(*args, **(kwargs or {}))

    with Record():
        step(training_losses, 3)
        step(lambda h, w, y: [crossent.linear_token_stats(h.bfloat16(), w, y).entropy], 3)
    assert {function.name() for function, _ in calls} == {"crossent::rows", "crossent::linear"}
    for function, args in calls:
        tensors, *others = args  # Autograd never sees the operators.
        torch.library.opcheck(function, ([tensor.detach() for tensor in tensors], *others))
