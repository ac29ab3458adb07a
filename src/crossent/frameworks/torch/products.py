"""Matrix products in PyTorch, for `kernels.linear`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from crossent.arrays import Arrays, is_number
from crossent.formulas.operands import FIRST_CLASS, LOGITS, Array, Kind, Operand, Values
from crossent.frameworks.torch.arrays import ARRAYS, CUBLAS_ALIGNMENT
from crossent.kernels.cpu.memory import dense_steps
from crossent.kernels.cpu.products import CpuDevice
from crossent.kernels.linear.tiling import blocks_of, spans
from crossent.kernels.stages import Kernel, Results

_PARTS = 8


class TensorDevice:
    """Any device, with the portable path between its products.

    A product of 16-bit factors is rounded to their type, as a plain layer's is, and then widened.
    """

    arrays: Arrays = ARRAYS
    is_at_hand = False
    default_workspace = 2 << 30
    fewest_rows = 512
    small_work, small_depth = 0, 1
    rounds, fuses = True, False
    alignment = 1
    temporaries = 2
    product_elements = 1 << 25
    """The most of a 16-bit result that is held before it is widened."""

    def __init__(self, device: torch.device, kernel_for: Callable[..., Kernel]) -> None:
        self._device, self._kernel_for = device, kernel_for

    def kernel_for(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
        return self._kernel_for(wanted, inputs, out)

    def _run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Results:
        return self._kernel_for(wanted, inputs, out)(inputs, out)

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
        """The portable formulas hold some 16 arrays of their input's size: so, in parts."""
        if not self.temporaries or FIRST_CLASS not in inputs:
            return self._run(wanted, inputs, out)
        rows, parts = len(inputs[LOGITS]), list[Results]()
        for some in spans(rows, -(-rows // _PARTS)):
            given = {
                o: v if is_number(v) or o.kind not in (Kind.FULL, Kind.PER_ROW) else v[some]
                for o, v in inputs.items()
            }
            found = self._run(wanted, given, None if out is None else out[some])
            parts.append({result: found[result] for result in wanted})
        return {
            r: out
            if r.kind is Kind.FULL and out is not None
            else torch.cat([part[r] for part in parts])
            for r in wanted
        }

    def stand_in(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.empty((), dtype).expand(shape)

    def types(self, arrays: list[Array], requested: Any) -> tuple[Any, Any]:
        dtypes = {array.dtype for array in arrays}
        if torch.float64 in dtypes:
            return torch.float64, torch.float64
        factor = requested or (dtypes.pop() if len(dtypes) == 1 else torch.float32)
        return factor if self.multiplies(factor) else torch.float32, torch.float32

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether to take factors of this narrow type as they are."""
        return True

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def positions(self, flags: Array, count: int) -> Array:
        return flags.nonzero()[:, 0]

    def read_later(self, number: Array) -> Callable[[], float]:
        module, copy = torch.get_device_module(self._device), number.to("cpu", non_blocking=True)
        arrival = module.Event()
        arrival.record(module.current_stream(self._device))

        def read() -> float:
            arrival.synchronize()
            return float(copy)

        return read

    def is_operand(self, array: Array, dtype: Any) -> bool:
        return bool(array.dtype == dtype and 1 in array.stride())

    def convert(self, source: Array, out: Array) -> Array:
        return out.copy_(source)

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        if left.dtype == out.dtype:
            torch.addmm(out, left, right, beta=int(add), out=out)
        else:
            self._multiply_narrow(left, right, out, add=add)

    def _multiply_narrow(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        for rows, columns in blocks_of(out, self.product_elements):
            block = out[rows, columns]
            (block.add_ if add else block.copy_)(left[rows] @ right[:, columns])


class CpuTensorDevice(TensorDevice):
    """The CPU kernels between PyTorch's products, all on one team of threads."""

    default_workspace, fewest_rows = CpuDevice.default_workspace, CpuDevice.fewest_rows
    is_at_hand = True
    small_work = 1 << 29
    product_elements = 1 << 21
    temporaries = 0

    def multiplies(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and has_bfloat16()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return ARRAYS.allocator(shape, dense_steps(shape), dtype)()


@cache
def has_bfloat16() -> bool:
    """Without such instructions, a bfloat16 product takes ten times as long as a float32 one."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def prefers_open_blas() -> bool:
    """PyTorch's BLAS is MKL, which is the faster on Intel's processors, and not on AMD's."""
    from crossent.kernels.cpu.blas import open_blas

    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and open_blas() is not None


class CudaDevice(TensorDevice):
    """The Triton kernels between cuBLAS products, whose 16-bit factors give float32 results."""

    alignment = CUBLAS_ALIGNMENT
    rounds = False
    temporaries = 0
    small_work, small_depth = 1 << 36, 1024

    def __init__(self, device: torch.device, kernel_for: Callable[..., Kernel]) -> None:
        super().__init__(device, kernel_for)
        self.fuses = is_hopper(device)

    def positions(self, flags: Array, count: int) -> Array:
        return flags.nonzero_static(size=count)[:, 0]  # It does not wait.

    def multiplies(self, dtype: torch.dtype) -> bool:
        # With this switch on, PyTorch refuses float32 results of float16 factors.
        return dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation

    def _multiply_narrow(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)


@cache
def is_hopper(device: torch.device) -> bool:
    """The one kind of GPU on which Triton's product has been found to keep up with cuBLAS's."""
    return torch.cuda.get_device_capability(device)[0] == 9
