"""Picks the back end for plain tensors by their device."""

import importlib.util
import math
from functools import cache

import torch

from crossent.core.tile import FILL_TYPES, LEADING_INPUTS, Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.group import GroupPeers
from crossent.frameworks.torch.products import CudaDevice, TensorDevice
from crossent.frameworks.torch.views import allocate_like, as_array, as_arrays, as_tensor
from crossent.kernels import cpu, linear
from crossent.kernels.cpu.products import CPU
from crossent.kernels.linear.device import Device, allows_accumulator


def has_cpu_kernels(tensor: Array) -> bool:
    return bool(tensor.is_cpu)


@cache
def has_gpu_kernels(device: torch.device) -> bool:
    """Triton supports NVIDIA's GPUs from Ampere on, and comes with PyTorch on Linux only."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
    )


def _suits_gpu_kernels(inputs: Named, names: tuple[str, ...]) -> bool:
    tensors = [inputs[name] for name in names if name in inputs]
    return has_gpu_kernels(tensors[0].device) and ARRAYS.result_type(*tensors) == torch.float32


def run(inputs: Named, task: Task, out: Array = None) -> Named:
    first = inputs["logits" if "logits" in inputs else "p"]
    if task.fill is not None and out is None:
        out = allocate_like(first, inputs[FILL_TYPES[task.fill]].dtype)
    if has_cpu_kernels(first):
        arrays = cpu.run(as_arrays(inputs), task, None if out is None else as_array(out))
        results = {name: as_tensor(arrays[name]) for name in task.measures}
    elif "logits" in inputs and _suits_gpu_kernels(inputs, LEADING_INPUTS):
        from crossent.kernels import gpu

        results = gpu.run(inputs, task, out)
    else:
        found = ARRAYS.run(inputs, task, out)
        results = {name: found[name].contiguous() for name in task.measures}
    return results if out is None else results | {"out": out}


def run_linear(
    inputs: Named,
    measures: tuple[str, ...],
    gradients: tuple[str, ...],
    settings: LinearSettings,
    unrounded: bool,
) -> Named:
    hidden, group = inputs["hidden"], settings.shard.group
    on_views = has_cpu_kernels(hidden)
    device: Device = CPU
    if not on_views:
        on_gpu = _suits_gpu_kernels(inputs, ("hidden", "weight", "q_hidden", "q_weight"))
        device = (CudaDevice if on_gpu else TensorDevice)(hidden.device, run)
    results = linear.run(
        device,
        as_arrays(inputs) if on_views else inputs,
        measures,
        gradients,
        settings,
        GroupPeers(group, on_views=on_views) if group else None,
        unrounded=unrounded,
    )
    return {name: as_tensor(array) for name, array in results.items()} if on_views else results


def has_room_for_rows(hidden: Array, settings: LinearSettings) -> bool:
    """Whether the workspace is large enough for gradients to be formed in the forward pass."""
    device = CPU if has_cpu_kernels(hidden) else TensorDevice
    if device is not CPU and not allows_accumulator(settings, hidden.shape[-1]):
        return False
    rows = min(math.prod(hidden.shape[:-1]), device.fewest_rows)
    # A float32 logit, with as much again for its gradient and the rest.
    return rows * settings.shard.largest * 8 <= (settings.workspace or device.default_workspace)
