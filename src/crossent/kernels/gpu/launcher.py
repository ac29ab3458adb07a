"""Compiles a launch's kernel, and queues it. Triton's undocumented names are all here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from crossent.formulas.operands import LOGITS
from crossent.kernels.gpu import blocks
from crossent.kernels.gpu.buffers import Buffer
from crossent.kernels.gpu.kernel import kernel_of
from crossent.kernels.gpu.layout import Launch
from crossent.kernels.gpu.product import tma_block_of

Launcher = Callable[[Sequence[Any]], None]
"""Takes an address or a number for each of a launch's values."""


@dataclass(slots=True)
class Pointer:
    """All that Triton asks of a tensor."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def with_descriptors(launch: Launch, values: Sequence[Any]) -> list[Any]:
    """A launch's values, with a descriptor in place of each tensor that TMA moves."""
    variant = launch.variant
    found = [*values]
    for index, (argument, buffer) in enumerate(zip(variant.arguments, launch.values, strict=True)):
        if isinstance(buffer, Buffer) and (block := tma_block_of(variant, argument.slot)):
            base = found[index]
            base = Pointer(buffer.dtype, base) if isinstance(base, int) else base
            found[index] = TensorDescriptor(base, [*buffer.shape], [*buffer.strides], [*block])
    return found


def compiled(launch: Launch) -> Any:
    """Compile a launch's kernel for this device, with as many stages as fit shared memory."""
    for stages in range(blocks.STAGES if launch.variant.multiplies else 1, 0, -1):
        if (kernel := _compiled(launch, stages)).metadata.shared <= blocks.SHARED_BYTES:
            break
    return kernel


def _compiled(launch: Launch, stages: int) -> Any:
    variant = launch.variant
    samples = [Pointer(one.dtype, 0) if isinstance(one, Buffer) else 0 for one in launch.values]
    # Triton 3.9 restricts the register allocator, and without this a product spills 150 bytes.
    options = (
        {"sched4reg": True} if variant.multiplies and hasattr(CUDAOptions, "sched4reg") else {}
    )
    return kernel_of(variant).run(
        *with_descriptors(launch, samples),
        *launch.integers,
        grid=launch.grid,
        warmup=True,
        num_warps=variant.shape.warps,
        num_stages=stages,
        # Contraction would round `a * s - b * s` once on one side and twice on the other, and the
        # KL divergence of equal logits would not be 0.
        enable_fp_fusion=False,
        # Flushing saves three instructions an exponential, but a subnormal probability counts.
        enable_reflect_ftz=LOGITS in variant.job.given,
        **options,
    )


def launcher(launch: Launch, device: torch.device) -> Launcher:
    """A function that queues a launch on the current stream, thrice as fast as `kernel[grid]`."""
    kernel = compiled(launch)
    programs, parts = launch.grid
    integers = launch.integers
    run, stream_of, index = kernel.run, driver.active.get_current_stream, device.index
    # The last three are for a profiler's hooks.
    fixed = kernel.function, kernel.packed_metadata, None, None, None

    def queue(values: Sequence[Any]) -> None:
        run(programs, parts, 1, stream_of(index), *fixed, *values, *integers)

    if launch.variant.multiplies:
        return lambda values: queue(with_descriptors(launch, values))
    return queue
