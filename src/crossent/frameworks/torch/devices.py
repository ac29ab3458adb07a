"""Picks the back end for plain tensors by their device. Nothing here records for autograd."""

import math

import torch

from crossent.arrays import leaders
from crossent.formulas.layers import LAYER, PACKED, ROW_COUNT
from crossent.formulas.operands import Array, Kind, Operand, Values
from crossent.frameworks.numpy import CPU
from crossent.frameworks.torch import modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.products import (
    CpuTensorDevice,
    CudaDevice,
    TensorDevice,
    prefers_open_blas,
)
from crossent.frameworks.torch.triton_trial import has_gpu_kernels
from crossent.frameworks.torch.views import as_array, as_tensor
from crossent.kernels import portable
from crossent.kernels.cpu import calls
from crossent.kernels.linear import routes
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.packing import kept_shape
from crossent.kernels.linear.tiling import LinearSettings, allows_accumulator
from crossent.kernels.stages import Kernel, Results

_WORTH_OPEN_BLAS = 1 << 27
"""Rows x hidden x classes. It costs a call some hundred microseconds."""


def has_cpu_kernels(tensor: Array) -> bool:
    return bool(tensor.is_cpu)


def is_at_hand(tensor: Array) -> bool:
    """Whether its values can be read without waiting for a device."""
    return bool(tensor.is_cpu)


def _suits_gpu_kernels(inputs: Values) -> bool:
    tensors = leaders(inputs)
    return has_gpu_kernels(tensors[0].device) and ARRAYS.working_type(*tensors) == torch.float32


def kernel_for(wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Kernel:
    if has_cpu_kernels(leaders(inputs)[0]):
        return calls.kernel_for(ARRAYS, wanted, inputs, out)
    if _suits_gpu_kernels(inputs):
        from crossent.kernels.gpu import calls as gpu

        return gpu.kernel_for(wanted, inputs, out)
    return lambda inputs, out: _run_portable(wanted, inputs, out)


def run(wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
    return kernel_for(wanted, inputs, out)(inputs, out)


@torch.no_grad()
def _run_portable(wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Results:
    return written_to(out, portable.run(ARRAYS, wanted, inputs))


def written_to(out: Array, results: Results) -> Results:
    """With `out` in place of the one full-size result, unless it is None."""
    if out is None:
        return results
    full = next(result for result in results if result.kind is Kind.FULL)
    return results | {full: out.detach().copy_(results[full])}


def linear_kernel_for(
    wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings
) -> Kernel:
    device, peers = _device_for(inputs, settings), None
    if settings.shard.group:
        from crossent.frameworks.torch.group import GroupPeers

        peers = GroupPeers(settings.shard.group, on_views=device is CPU)

    def run_on_views(inputs: Values, out: Array) -> Results:
        views = {operand: as_array(value) for operand, value in inputs.items()}
        results = routes.kernel_for(CPU, wanted, views, settings, peers)(views, None)
        return {result: as_tensor(results[result]) for result in wanted}

    if device is CPU:
        return run_on_views
    kernel = routes.kernel_for(device, wanted, inputs, settings, peers)

    def run_on_tensors(inputs: Values, out: Array) -> Results:
        with torch.no_grad(), modes.without_autocast():
            results = kernel(inputs, None)
        if ROW_COUNT in wanted and ROW_COUNT in results:
            results[ROW_COUNT] = torch.tensor(results[ROW_COUNT], device="cpu")
        # A tracer asks for what kernels would keep before it can know that they work.
        return {r: results[r] if r in results else blank(r, inputs) for r in wanted}

    return run_on_tensors


def run_linear(wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings) -> Results:
    return linear_kernel_for(wanted, inputs, settings)(inputs, None)


def blank(kept: Operand, inputs: Values) -> Array:
    hidden = inputs[LAYER.hidden]
    if kept is ROW_COUNT:
        return hidden.new_empty((), dtype=torch.int64, device="cpu")
    dtype = torch.float16 if kept is PACKED else torch.float32
    return hidden.new_empty(kept_shape(kept, inputs), dtype=dtype)


def _device_for(inputs: Values, settings: LinearSettings) -> Device:
    factors = leaders(inputs)
    if not has_cpu_kernels(factors[0]):
        return (CudaDevice if _suits_gpu_kernels(inputs) else TensorDevice)(
            factors[0].device, kernel_for
        )
    device = CpuTensorDevice(factors[0].device, kernel_for)
    factor_type, sum_type = device.types(factors, settings.product_type)
    is_large = factors[0].numel() * settings.shard.largest > _WORTH_OPEN_BLAS
    return CPU if is_large and factor_type == sum_type and prefers_open_blas() else device


def worth_keeping(
    inputs: Values, settings: LinearSettings, *, with_logits: bool
) -> tuple[Operand, ...]:
    if has_cpu_kernels(leaders(inputs)[0]) or not _suits_gpu_kernels(inputs):
        return ()
    device = _device_for(inputs, settings)
    return routes.worth_keeping(device, inputs, settings, with_logits=with_logits)


def has_room_for_rows(hidden: Array, settings: LinearSettings) -> bool:
    """Whether the workspace is large enough for gradients to be formed in the forward pass."""
    device = CpuTensorDevice if has_cpu_kernels(hidden) else TensorDevice
    if device is TensorDevice and not allows_accumulator(settings, hidden.shape[-1]):
        return False
    rows = min(math.prod(hidden.shape[:-1]), device.fewest_rows)
    # A float32 logit, with as much again for its gradient and the rest.
    return rows * settings.shard.largest * 8 <= (settings.workspace or device.default_workspace)
