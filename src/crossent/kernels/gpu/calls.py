"""Runs a call's kernels, on arrays of up to 32 bits. Nothing here waits for the device.

A small kernel takes less time than Python needs to allocate a tensor. So a call is planned once,
and is then an allocation for each result, one for all else, and a list of launches.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from crossent.arrays import primary_inputs
from crossent.formulas.operands import Operand, Values
from crossent.kernels.cache import cached_kernel
from crossent.kernels.gpu.blocks import VECTOR_BYTES
from crossent.kernels.gpu.buffers import Buffer, Description, Number
from crossent.kernels.gpu.launcher import launcher
from crossent.kernels.gpu.passes import Passes
from crossent.kernels.overlap import OverlapCheck
from crossent.kernels.sizes import round_up
from crossent.kernels.stages import Kernel, Results

_SCRATCH_ALIGNMENT = 128

address_of = Tensor.data_ptr


def run(wanted: tuple[Operand, ...], inputs: Values, out: Tensor | None = None) -> Results:
    """A `Run`, whose full-size result goes to `out` if that is given."""
    return kernel_for(wanted, inputs, out)(inputs, out)


def kernel_for(wanted: tuple[Operand, ...], inputs: Values, out: Tensor | None = None) -> Kernel:
    """The kernel for any tensors that have the layouts of these, or the same with other rows."""
    return cached_kernel(_Kernel, primary_inputs(inputs)[0].device, _layout, wanted, inputs, out)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _byte_strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.itemsize for stride in tensor.stride()]


class _Kernel:
    """Has a list of launches for each way in which its tensors' addresses may be aligned."""

    def __init__(
        self, device: torch.device, wanted: tuple[Operand, ...], inputs: Values, out: Tensor | None
    ) -> None:
        self.wanted, self.device, self.index = wanted, device, device.index
        if out is not None:
            self.overlap = OverlapCheck(inputs, out, address_of, _byte_strides)
        self.primary = next(operand for operand in inputs if operand.is_primary)
        self.shape = inputs[self.primary].shape
        self.tensors = [operand for operand, value in inputs.items() if isinstance(value, Tensor)]
        self.numbers = [operand for operand in inputs if operand not in self.tensors]
        self.launch_lists: dict[Any, _LaunchList] = {}

    def __call__(self, inputs: Values, out: Tensor | None) -> Results:
        if inputs[self.primary].shape != self.shape:  # The launches depend on the number of rows.
            return run(self.wanted, inputs, out)
        # Triton launches on the current device, wherever the tensors are.
        if self.index is not None and self.index != torch.cuda.current_device():
            with torch.cuda.device(self.index):
                return self(inputs, out)
        arguments = [address_of(inputs[operand]) for operand in self.tensors]
        if out is not None:
            if overlapping := self.overlap.inputs_to_copy(inputs, out):
                copies = {operand: inputs[operand].detach().clone() for operand in overlapping}
                return run(self.wanted, {**inputs, **copies}, out)
            arguments.append(address_of(out))
        aligned = tuple([not address % VECTOR_BYTES for address in arguments])
        launch_list = self.launch_lists.get(aligned)
        if launch_list is None:
            launch_list = self.launch_lists[aligned] = _LaunchList(self, inputs, out, aligned)
        arguments += [inputs[operand] for operand in self.numbers]
        return launch_list.run(arguments, out)


class _LaunchList:
    """The launches of one call, and the memory that they need.

    Each launch picks its arguments by position from one list. That has the inputs' addresses,
    `out`'s, the numbers, the results' addresses, and then addresses within one scratch allocation.
    """

    def __init__(
        self, call: _Kernel, inputs: Values, out: Tensor | None, aligned: tuple[bool, ...]
    ) -> None:
        device = call.device
        given = [inputs[operand] for operand in call.tensors] + ([] if out is None else [out])
        buffers = [*map(Buffer.of, given, aligned)]
        numbers = [Number() for _ in call.numbers]
        described: dict[Operand, Description] = dict(zip(call.tensors, buffers, strict=False))
        described |= zip(call.numbers, numbers, strict=True)
        target = None if out is None else buffers[-1]
        passes = Passes(target, count_processors(device))
        found = passes.plan(call.wanted, {operand: described[operand] for operand in inputs})

        self.to_out = [result for result in call.wanted if found[result] is target]
        fresh = {result: found[result] for result in call.wanted if result not in self.to_out}
        self.allocators = [(result, _allocator(one, device)) for result, one in fresh.items()]
        order = [*buffers, *numbers, *(one.base or one for one in fresh.values())]
        self.offsets = list[int]()
        size = 0
        used = [value.base or value for launch in passes.launches for value in launch.values]
        for buffer in used:
            if isinstance(buffer, Buffer) and buffer not in order:
                order.append(buffer)
                self.offsets.append(size)
                size += round_up(buffer.span, _SCRATCH_ALIGNMENT)
        self.allocate_scratch = _allocator(Buffer.dense(torch.uint8, (size,)), device)
        self.launches = [
            (launcher(launch, device), [order.index(v.base or v) for v in launch.values])
            for launch in passes.launches
        ]

    def run(self, arguments: list[Any], out: Tensor | None) -> Results:
        results: Results = dict.fromkeys(self.to_out, out)
        for result, allocate in self.allocators:
            results[result] = tensor = allocate()
            arguments.append(address_of(tensor))
        if self.offsets:
            # Whatever gets this memory next is queued on the same stream, after these kernels.
            start = address_of(_scratch := self.allocate_scratch())
            arguments += [start + offset for offset in self.offsets]
        for launch, indices in self.launches:
            launch([arguments[index] for index in indices])
        return results


def _allocator(buffer: Buffer, device: torch.device) -> Callable[[], Tensor]:
    layout = buffer.shape, buffer.strides
    if buffer.base is not None:
        allocate = _allocator(buffer.base, device)
        return lambda: allocate().as_strided(*layout)
    return partial(torch.empty_strided, *layout, dtype=buffer.dtype, device=device)


@cache
def count_processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
