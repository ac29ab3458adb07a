"""Whether the Triton kernels can run on a device, found by trying one.

An installed Triton still needs a C compiler, `Python.h` and a cache that it can write to. A fused
layer's kernel uses more of Triton and takes longer to compile, so it has a trial of its own.
"""

import importlib.util
import warnings
from collections.abc import Callable

import torch

from crossent.formulas.layers import LAYER
from crossent.formulas.losses import row_loss
from crossent.formulas.measures import SURPRISAL
from crossent.formulas.operands import LABELS, LOGITS, Values
from crossent.formulas.reductions import reduced, row_weight
from crossent.frameworks.torch import modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels import portable

_verdicts: dict[tuple[Callable[[torch.device], bool], torch.device], bool] = {}


def has_gpu_kernels(device: torch.device) -> bool:
    return _verdict(_try_logits, device)


def has_fused_kernels(device: torch.device) -> bool:
    return _verdict(_try_layer, device)


def may_be_postponed(device: torch.device) -> bool:
    """Whether a trial may have been put off just now, so that a plan made now must not last."""
    return _is_capturing() and any(
        (trial, device) not in _verdicts for trial in (_try_logits, _try_layer)
    )


def _verdict(trial: Callable[[torch.device], bool], device: torch.device) -> bool:
    """The result of a trial on a device, which is run at the first chance and then cached."""
    if (trial, device) not in _verdicts:
        if not _is_supported(device):
            _verdicts[trial, device] = False
        elif _is_capturing():  # A trial waits for the device, which would end the capture.
            return False
        elif modes.is_traced():  # No kernel runs now; the operator asks again.
            return True
        else:
            _verdicts[trial, device] = trial(device)
    return _verdicts[trial, device]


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


def _sample_matrix(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.arange(rows * columns, device=device, dtype=torch.float32).view(rows, -1).sin()


def _try_logits(device: torch.device) -> bool:
    logits = _sample_matrix(3, 77, device) * 9
    return _passes("Triton kernels", logits, {LOGITS: logits}, 1e-4)


def _try_layer(device: torch.device) -> bool:
    hidden, weight = (_sample_matrix(rows, 64, device).mul(0.25).bfloat16() for rows in (3, 77))
    logits = (hidden[:, None].float() * weight).sum(-1)  # Neither autocast nor TF32 rounds these.
    # The gradient comes in bfloat16.
    return _passes("fused kernels", logits, {LAYER.hidden: hidden, LAYER.weight: weight}, 1e-2)


def _passes(name: str, logits: torch.Tensor, source: Values, tolerance: float) -> bool:
    """Whether the kernels give the loss of some logits, and its gradient, from their `source`."""
    loss = reduced(row_loss(SURPRISAL), row_weight())
    device = logits.device
    options = {LABELS: torch.arange(3, device=device) * 38, loss.gradient: 1.0}
    wanted = loss, LOGITS.gradient
    expected = portable.run(ARRAYS, wanted, {LOGITS: logits, **options})
    try:
        from crossent.kernels.gpu import calls

        found = calls.run(wanted, {**source, **options})
        if all(torch.allclose(found[r].float(), expected[r], tolerance, 1e-7) for r in wanted):
            return True
        cause = "a trial loss came out wrong"
    except Exception as error:  # Triton raises many types, and passes on its tools' own.
        cause = f"{type(error).__name__}: {error}"
    message = f"crossent's {name} do not work on {device} ({cause}); using slower ones"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False
