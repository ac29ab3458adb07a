"""Picks the back end for plain tensors by their device. Nothing here records for autograd."""

import torch

from crossent.arrays import primary_inputs
from crossent.formulas.operands import Array, Kind, Operand, Values
from crossent.frameworks.torch import modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.products import CpuTensorDevice, CudaDevice, TensorDevice
from crossent.frameworks.torch.triton_trial import has_fused_kernels, has_gpu_kernels
from crossent.kernels import portable
from crossent.kernels.cpu import calls
from crossent.kernels.linear import routes
from crossent.kernels.linear.device import Device
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.planning import plan_layer
from crossent.kernels.linear.saved import LinearKernel, Saved
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.stages import Kernel, Results


def has_cpu_kernels(tensor: Array) -> bool:
    return bool(tensor.is_cpu)


def is_on_host(tensor: Array) -> bool:
    """Whether its values can be read without waiting for a device."""
    return bool(tensor.is_cpu)


def _suits_gpu_kernels(inputs: Values) -> bool:
    tensors = primary_inputs(inputs)
    return has_gpu_kernels(tensors[0].device) and ARRAYS.working_type(*tensors) == torch.float32


def kernel_for(wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Kernel:
    """The CPU kernels, the Triton kernels, or else the portable formulas."""
    if has_cpu_kernels(primary_inputs(inputs)[0]):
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
    """Copy the one full-size result to `out`, unless that is None."""
    if out is None:
        return results
    full = next(result for result in results if result.kind is Kind.FULL)
    return results | {full: out.detach().copy_(results[full])}


def plan_for(wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings) -> LinearPlan:
    """The plan of a pass over a layer, on the device of its tensors."""
    peers = None
    if settings.shard.group:
        from crossent.frameworks.torch.group import GroupPeers

        peers = GroupPeers(settings.shard.group)
    return plan_layer(_device_for(inputs), wanted, inputs, settings, peers)


def linear_kernel_for(
    wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings
) -> LinearKernel:
    kernel = routes.kernel_for(plan_for(wanted, inputs, settings))

    def run_unrecorded(inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        with modes.without_autocast():
            if not torch.is_grad_enabled():
                return kernel(inputs, saved)
            with torch.no_grad():
                return kernel(inputs, saved)

    return run_unrecorded


def _device_for(inputs: Values) -> Device:
    """The matrix products and the limits of the inputs' device."""
    primary = primary_inputs(inputs)[0]
    if has_cpu_kernels(primary):
        return CpuTensorDevice(primary.device, kernel_for)
    if _suits_gpu_kernels(inputs):
        return CudaDevice(primary.device, kernel_for, has_fused_kernels)
    return TensorDevice(primary.device, kernel_for)
