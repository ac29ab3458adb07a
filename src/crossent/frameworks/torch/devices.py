"""Picks the back end for plain tensors by their device."""

import math

from crossent.core.tile import FILL_TYPES, Array, Named, Task
from crossent.core.tiling import LinearSettings
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.group import GroupPeers
from crossent.frameworks.torch.products import TensorDevice
from crossent.frameworks.torch.views import allocate_like, as_array, as_arrays, as_tensor
from crossent.kernels import cpu, linear
from crossent.kernels.cpu.products import CPU


def has_cpu_kernels(tensor: Array) -> bool:
    return bool(tensor.is_cpu)


def run(inputs: Named, task: Task, out: Array = None) -> Named:
    first = inputs["logits" if "logits" in inputs else "p"]
    if task.fill is not None and out is None:
        out = allocate_like(first, inputs[FILL_TYPES[task.fill]].dtype)
    if has_cpu_kernels(first):
        arrays = cpu.run(as_arrays(inputs), task, None if out is None else as_array(out))
        results = {name: as_tensor(arrays[name]) for name in task.measures}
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
    results = linear.run(
        CPU if on_views else TensorDevice(hidden.device, run),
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
    rows = min(math.prod(hidden.shape[:-1]), device.fewest_rows)
    # A float32 logit, with as much again for its gradient and the rest.
    return rows * settings.shard.largest * 8 <= (settings.workspace or device.default_workspace)
