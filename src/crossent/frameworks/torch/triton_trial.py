"""Whether the Triton kernels can run on a device, found by trying one.

An installed Triton still needs a C compiler, `Python.h` and a cache that it can write to.
"""

import importlib.util
import warnings

import torch

from crossent.formulas.losses import reduced, row_loss, row_weight
from crossent.formulas.measures import SURPRISAL
from crossent.formulas.operands import LABELS, LOGITS
from crossent.frameworks.torch import modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels import portable

_verdicts: dict[torch.device, bool] = {}


def has_gpu_kernels(device: torch.device) -> bool:
    if device not in _verdicts:
        if not _is_supported(device):
            _verdicts[device] = False
        elif _is_capturing():  # A trial waits for the device, which would end the capture.
            return False
        elif modes.is_traced():  # No kernel runs now; the operator asks again.
            return True
        else:
            _verdicts[device] = _passes(device)
    return _verdicts[device]


def _is_supported(device: torch.device) -> bool:
    """Triton supports NVIDIA's GPUs from Ampere on, and comes with PyTorch on Linux only."""
    return (
        device.type == "cuda"
        and torch.cuda.is_available()
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
    )


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _passes(device: torch.device) -> bool:
    loss = reduced(row_loss(SURPRISAL), row_weight())
    logits = torch.arange(3 * 77, device=device, dtype=torch.float32).reshape(3, 77).sin() * 9
    inputs = {LOGITS: logits, LABELS: torch.arange(3, device=device) * 38, loss.gradient: 1.0}
    wanted = loss, LOGITS.gradient
    expected = portable.run(ARRAYS, wanted, inputs)
    try:
        from crossent.kernels.gpu import calls

        found = calls.run(wanted, inputs)
        if all(torch.allclose(found[r], expected[r], rtol=1e-4, atol=1e-7) for r in wanted):
            return True
        cause = "a trial loss came out wrong"
    except Exception as error:  # Triton raises many types, and passes on its tools' own.
        cause = f"{type(error).__name__}: {error}"
    message = f"crossent's Triton kernels do not work on {device} ({cause}); using slower ones"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False
