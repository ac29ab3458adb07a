"""Runs a call's kernels, on arrays of up to 32 bits. Nothing here waits for the device.

A small kernel takes less time than Python needs to allocate a tensor. So a call is planned once,
and is then an allocation for each result, one for all else, and a list of launches.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from crossent.arrays import leaders
from crossent.formulas.operands import Kind, Operand, Values
from crossent.formulas.scopes import BY_CLASS
from crossent.kernels.gpu.blocks import VECTOR_BYTES
from crossent.kernels.gpu.buffers import Buffer, Described, Number
from crossent.kernels.gpu.launcher import launcher
from crossent.kernels.gpu.passes import Passes
from crossent.kernels.stages import Kernel, Results, remember

_SCRATCH_ALIGNMENT = 128

address_of = Tensor.data_ptr
_kernels: dict[Any, Kernel] = {}


def run(wanted: tuple[Operand, ...], inputs: Values, out: Tensor | None = None) -> Results:
    """A `Run`, whose full-size result goes to `out` if that is given."""
    return kernel_for(wanted, inputs, out)(inputs, out)


def kernel_for(wanted: tuple[Operand, ...], inputs: Values, out: Tensor | None = None) -> Kernel:
    """For any tensors that have the layouts of these, or the same with other rows."""
    layouts = [
        (value.dtype, value.shape, value.stride()) if isinstance(value, Tensor) else None
        for value in (*inputs.values(), out)
    ]
    key = (leaders(inputs)[0].device, wanted, *inputs, *layouts)
    found = _kernels.get(key)
    if found is None:
        remember(_kernels, key, found := _Call(wanted, inputs))
    return found


class _Call:
    """Chooses a script by the alignment of the tensors."""

    def __init__(self, wanted: tuple[Operand, ...], inputs: Values) -> None:
        self.wanted, self.device = wanted, leaders(inputs)[0].device
        self.index = self.device.index
        self.lead = next(operand for operand in inputs if operand.leads)
        self.shape = inputs[self.lead].shape
        self.tensors = [operand for operand, value in inputs.items() if isinstance(value, Tensor)]
        self.numbers = [operand for operand in inputs if operand not in self.tensors]
        self.scripts: dict[Any, _Script] = {}

    def __call__(self, inputs: Values, out: Tensor | None) -> Results:
        if inputs[self.lead].shape != self.shape:  # The launches depend on the number of rows.
            return run(self.wanted, inputs, out)
        # Triton launches on the current device, wherever the tensors are.
        if self.index is not None and self.index != torch.cuda.current_device():
            with torch.cuda.device(self.index):
                return self(inputs, out)
        words = [address_of(inputs[operand]) for operand in self.tensors]
        if out is not None:
            words.append(address_of(out))
        aligned = tuple([not word % VECTOR_BYTES for word in words])
        script = self.scripts.get(aligned)
        if script is None:
            script = self.scripts[aligned] = _Script(self, inputs, out, aligned)
        if out is not None and (copies := script.copies_of_overlapping(inputs, words)):
            return run(self.wanted, {**inputs, **copies}, out)
        words += [inputs[operand] for operand in self.numbers]
        return script.run(words, out)


class _Script:
    """Its launches pick their arguments from a list of words: addresses, and the options."""

    def __init__(
        self, call: _Call, inputs: Values, out: Tensor | None, aligned: tuple[bool, ...]
    ) -> None:
        self.tensors, device = call.tensors, call.device
        given = [inputs[operand] for operand in call.tensors] + ([] if out is None else [out])
        self.given = [*map(Buffer.of, given, aligned)]
        numbers = [Number() for _ in call.numbers]
        described: dict[Operand, Described] = dict(zip(call.tensors, self.given, strict=False))
        described |= zip(call.numbers, numbers, strict=True)
        target = None if out is None else self.given[-1]
        passes = Passes(target, count_processors(device))
        found = passes.plan(call.wanted, {operand: described[operand] for operand in inputs})

        self.to_out = [result for result in call.wanted if found[result] is target]
        fresh = {result: found[result] for result in call.wanted if result not in self.to_out}
        self.allocators = [(result, _allocator(one, device)) for result, one in fresh.items()]
        order = [*self.given, *numbers, *(one.base or one for one in fresh.values())]
        self.offsets, size = list[int](), 0
        for buffer in (
            value.base or value for launch in passes.launches for value in launch.values
        ):
            if isinstance(buffer, Buffer) and buffer not in order:
                order.append(buffer)
                self.offsets.append(size)
                size += buffer.span + -buffer.span % _SCRATCH_ALIGNMENT
        self.allocate_scratch = _allocator(Buffer.dense(torch.uint8, (size,)), device)
        self.launches = [
            (launcher(launch, device), [order.index(v.base or v) for v in launch.values])
            for launch in passes.launches
        ]

    def run(self, words: list[Any], out: Tensor | None) -> Results:
        results: Results = dict.fromkeys(self.to_out, out)
        for result, allocate in self.allocators:
            results[result] = tensor = allocate()
            words.append(address_of(tensor))
        if self.offsets:
            # Whatever gets this memory next is queued on the same stream, after these kernels.
            start = address_of(_scratch := self.allocate_scratch())
            words += [start + offset for offset in self.offsets]
        for launch, indices in self.launches:
            launch([words[index] for index in indices])
        return results

    def copies_of_overlapping(self, inputs: Values, addresses: list[int]) -> Results:
        """Kernels read an element before they write it, so only a shifted overlap needs a copy."""
        out, start, copies = self.given[-1], addresses[-1], Results()
        for operand, buffer, address in zip(self.tensors, self.given, addresses, strict=False):
            if -buffer.span < address - start < out.span and not (
                operand.kind in (*BY_CLASS, Kind.PACKED)
                and (address, buffer.shape, buffer.steps) == (start, out.shape, out.steps)
                and buffer.dtype.itemsize == out.dtype.itemsize
            ):
                copies[operand] = inputs[operand].detach().clone()
        return copies


def _allocator(buffer: Buffer, device: torch.device) -> Callable[[], Tensor]:
    layout = buffer.shape, buffer.steps
    if buffer.base is not None:
        allocate = _allocator(buffer.base, device)
        return lambda: allocate().as_strided(*layout)
    return partial(torch.empty_strided, *layout, dtype=buffer.dtype, device=device)


@cache
def count_processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
