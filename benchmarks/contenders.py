"""Each job on logits, as each library's user would write it."""

import warnings
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import scipy.special
import torch
import torch.nn.functional as F

import crossent

Contenders = dict[str, Callable[[], object]]
PEERS = ("PyTorch", "torch.compile", "JAX", "SciPy")
JOBS = ("loss", "loss and gradient", "entropy", "softmax")

warnings.filterwarnings("ignore", module="torch")


def _torch_entropy(logits, _):
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def _jax_entropy(logits, _):
    log_p = jax.nn.log_softmax(logits)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def _jax_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _scipy_loss(logits, labels):
    return -scipy.special.log_softmax(logits, -1)[np.arange(len(labels)), labels].mean()


def _scipy_loss_and_gradient(logits, labels):
    gradient, rows = scipy.special.softmax(logits, -1), np.arange(len(labels))
    loss = -np.log(gradient[rows, labels]).mean()
    gradient[rows, labels] -= 1
    gradient /= len(labels)
    return loss, gradient


# For each job: crossent, PyTorch, JAX, SciPy.
_FUNCTIONS = {
    "loss": (crossent.softmax_cross_entropy, F.cross_entropy, _jax_loss, _scipy_loss),
    "loss and gradient": (
        crossent.softmax_cross_entropy_and_grad,
        F.cross_entropy,
        jax.value_and_grad(_jax_loss),
        _scipy_loss_and_gradient,
    ),
    "entropy": (
        lambda logits, _: crossent.softmax_entropy(logits),
        _torch_entropy,
        _jax_entropy,
        lambda logits, _: scipy.special.entr(scipy.special.softmax(logits, -1)).sum(-1),
    ),
    "softmax": (
        lambda logits, _: crossent.softmax(logits),
        lambda logits, _: logits.softmax(-1),
        lambda logits, _: jax.nn.softmax(logits),
        lambda logits, _: scipy.special.softmax(logits, -1),
    ),
}


def contenders(job: str, logits: np.ndarray, labels: np.ndarray) -> Contenders:
    ours, in_torch, in_jax, in_scipy = _FUNCTIONS[job]
    backward = job == "loss and gradient"
    tensors = torch.from_numpy(logits).requires_grad_(backward), torch.from_numpy(labels)
    jax.config.update("jax_enable_x64", logits.dtype == np.float64)
    arrays, jitted = (jnp.asarray(logits), jnp.asarray(labels)), jax.jit(in_jax)
    torch.compiler.reset()

    def on_tensors(function):
        if backward:
            return lambda: torch.autograd.grad(function(*tensors), tensors[0])
        return lambda: function(*tensors)

    found = {
        "crossent": lambda: ours(logits, labels),
        "crossent on tensors": on_tensors(crossent.torch.cross_entropy if backward else ours),
        "PyTorch": on_tensors(in_torch),
        "torch.compile": on_tensors(torch.compile(lambda x, y: in_torch(x, y), dynamic=False)),
        "JAX": lambda: jax.block_until_ready(jitted(*arrays)),
        "SciPy": lambda: in_scipy(logits, labels),
    }
    # A yardstick: PyTorch's copy for a job that writes a full array, and its sum for the others.
    flat = tensors[0].detach().view(-1)
    if job in ("loss", "entropy"):
        return found | {"plain pass": flat.sum}
    return found | {
        "plain pass": lambda: torch.from_numpy(np.empty_like(logits)).view(-1).copy_(flat)
    }


def softmax_into(logits: np.ndarray) -> Contenders:
    """Softmax into memory that is already there, which is how ONNX Runtime works."""
    out, session = np.ones_like(logits), _onnx_softmax(logits.dtype)
    binding = session.io_binding()
    binding.bind_cpu_input("logits", logits)
    binding.bind_output("out", "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)
    return {
        "crossent": lambda: crossent.softmax(logits, out=out),
        "ONNX Runtime": lambda: session.run_with_iobinding(binding),
        "plain pass": lambda: torch.from_numpy(out).copy_(torch.from_numpy(logits)),
    }


@cache
def _onnx_softmax(dtype: np.dtype) -> onnxruntime.InferenceSession:
    kind, helper = onnx.helper.np_dtype_to_tensor_dtype(dtype), onnx.helper
    ends = [[helper.make_tensor_value_info(name, kind, [None, None])] for name in ("logits", "out")]
    graph = helper.make_graph([helper.make_node("Softmax", ["logits"], ["out"])], "softmax", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = crossent.get_num_threads()
    # Its threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
