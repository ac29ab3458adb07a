"""Frameworks that are too old, or whose private names have changed."""

import subprocess
import sys

import pytest


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "version", "array"),
    [("torch", "2.10.0+cpu", "torch.zeros(3)"), ("jax", "0.9.2", "jax.numpy.zeros(3)")],
)
def test_one_that_is_too_old_is_named(name, version, array):
    code = f"import crossent, {name}; {name}.__version__ = {version!r}; crossent.softmax({array})"
    message = run(code).stderr.splitlines()[-1]
    assert message.startswith(f"ImportError: crossent needs {name}>=")
    assert f"but {version} is installed" in message


ON_TORCH = """import torch
name = torch._C._len_torch_dispatch_stack
del torch._C._len_torch_dispatch_stack
import crossent.frameworks.torch.modes
torch._C._len_torch_dispatch_stack = name
hidden, weight = torch.zeros(1, 2, requires_grad=True), torch.eye(2)
crossent.linear_cross_entropy(hidden, weight, [0]).backward()
crossent.softmax_cross_entropy(hidden, [0]).backward()
print((hidden.grad / 2).tolist())"""

ON_TENSORFLOW = """import tensorflow as tf, crossent
del tf.__internal__.get_enclosing_xla_context
logits = tf.Variable([[0.0, 0.0]])
with tf.GradientTape() as tape:
    loss = crossent.softmax_cross_entropy(logits, [0])
    loss += tf.function(crossent.softmax_cross_entropy)(logits, [0])
print((tape.gradient(loss, logits) / 2).numpy().tolist())"""


@pytest.mark.parametrize("code", [ON_TORCH, ON_TENSORFLOW], ids=["torch", "tensorflow"])
def test_a_private_name_that_is_gone_costs_one_warning(code):
    done = run(code)
    assert done.stdout == "[[-0.5, 0.5]]\n", done.stderr
    assert done.stderr.count("using slower operations") == 1
