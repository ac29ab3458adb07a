"""Matrix products in PyTorch, for `kernels.linear`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from crossent.arrays import Arrays, is_number
from crossent.formulas.operands import FIRST_CLASS, LOGITS, Q_LOGITS, Array, Kind, Operand, Values
from crossent.frameworks.torch import modes
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels.cpu import products as cpu
from crossent.kernels.linear.device import as_type
from crossent.kernels.linear.tiling import matrix_blocks
from crossent.kernels.sizes import ceil_div, round_up, slices
from crossent.kernels.stages import Kernel, Results

_PARTS = 8
_MAX_BLOCK_ROWS = 4096
_NARROW_ELEMENTS = 1 << 25
"""The most of a 16-bit product that is held before it is widened."""


class TensorDevice:
    """The `Device` of any accelerator, with the portable formulas between its products.

    A product of 16-bit factors is rounded to their type, as a plain layer's is.
    """

    arrays: Arrays = ARRAYS
    is_host = False
    default_workspace = 2 << 30
    min_rows = 512
    max_unfiltered_work, min_effective_hidden = 0, 1
    rounds_products = True
    alignment = 1
    temporaries = 2

    def __init__(self, device: torch.device, kernel_for: Callable[..., Kernel]) -> None:
        self._device, self._kernel_for = device, kernel_for

    def can_fuse(self) -> bool:
        return False

    def kernel_for(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
        return self._kernel_for(wanted, inputs, out)

    def _run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Results:
        return self._kernel_for(wanted, inputs, out)(inputs, out)

    def run(self, wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
        """The portable formulas hold some 16 arrays of a tile's size, so they run in parts."""
        if not self.temporaries or FIRST_CLASS not in inputs:
            return self._run(wanted, inputs, out)
        rows = len(inputs[LOGITS])
        parts = list[Results]()
        for some in slices(rows, ceil_div(rows, _PARTS)):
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

    def placeholder(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=self._device)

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
        module = torch.get_device_module(self._device)
        copy = number.to("cpu", non_blocking=True)
        arrival = module.Event()
        arrival.record(module.current_stream(self._device))

        def read() -> float:
            arrival.synchronize()
            return float(copy)

        return read

    def can_multiply(self, array: Array, dtype: Any) -> bool:
        return bool(array.dtype == dtype and 1 in array.stride())

    def convert(self, source: Array, out: Array) -> Array:
        return out.copy_(source)

    def column_sums(self, matrix: Array) -> Array:
        return matrix.sum(0, dtype=ARRAYS.working_type(matrix))

    def linear(self, hidden: Array, weight: Array, bias: Array | None) -> Array:
        bias = None if bias is None else bias.to(hidden.dtype)
        return torch.nn.functional.linear(hidden, weight, bias)

    def product(self, left: Array, right: Array, dtype: Any) -> Array:
        return torch.mm(left, right).to(dtype)

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        if left.dtype == out.dtype:
            torch.addmm(out, left, right, beta=int(add), out=out)
        else:
            self._multiply_narrow(left, right, out, add=add)

    def _multiply_narrow(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        for rows, columns in matrix_blocks(out, _NARROW_ELEMENTS):
            block = out[rows, columns]
            (block.add_ if add else block.copy_)(left[rows] @ right[:, columns])


class CpuTensorDevice(TensorDevice):
    """The CPU kernels between products, all on PyTorch's team of threads.

    It multiplies in bfloat16 if the processor can, and those products are rounded.
    """

    is_host = True
    default_workspace, min_rows = cpu.DEFAULT_WORKSPACE, cpu.MIN_TILE_ROWS
    max_unfiltered_work = cpu.MAX_UNFILTERED_WORK
    temporaries = 0

    def multiplies(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and has_bfloat16()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return ARRAYS.empty(shape, dtype)

    def linear(self, hidden: Array, weight: Array, bias: Array | None) -> Array:
        if hidden.numel() * weight.shape[0] <= cpu.SMALL_PRODUCT:
            return super().linear(hidden, weight, bias)
        logits = ARRAYS.empty((hidden.shape[0], weight.shape[0]), hidden.dtype)
        if bias is not None:
            logits.copy_(bias)
        self.multiply(hidden, weight.T, logits, add=bias is not None)
        return logits

    def product(self, left: Array, right: Array, dtype: Any) -> Array:
        if left.numel() * right.shape[1] <= cpu.SMALL_PRODUCT:
            product = torch.mm(left, right)
        else:
            widest = dtype if dtype.itemsize > left.itemsize else left.dtype
            product = ARRAYS.empty((left.shape[0], right.shape[1]), widest)
            self.multiply(left, right, product, add=False)
        return product if product.dtype == dtype else as_type(self, product, dtype)

    def multiply(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        if left.itemsize == 2:
            # A tall product, as for a weight's gradient, is up to a quarter faster in blocks.
            for start in range(0, out.shape[0], _MAX_BLOCK_ROWS):
                rows = slice(start, start + _MAX_BLOCK_ROWS)
                self._multiply_bfloat16(left[rows], right, out[rows], add=add)
            return
        is_large = out.numel() * left.shape[1] > cpu.SMALL_PRODUCT
        library = cpu.open_blas() if is_large and prefers_open_blas() else None
        if library is None or not library.multiply(ARRAYS, left, right, out, add=add):
            super().multiply(left, right, out, add=add)

    def _multiply_bfloat16(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        if out.dtype == left.dtype:
            torch.addmm(out, left, right, beta=int(add), out=out)
        elif add:  # `add_` would first make a float32 copy.
            self.run((cpu.SUM,), {LOGITS: out, Q_LOGITS: left @ right}, out)
        else:
            out.copy_(left @ right)


@cache
def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them, float32 is ten times as fast."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def prefers_open_blas() -> bool:
    """Whether NumPy's OpenBLAS beats PyTorch's MKL here, as it does on AMD and not on Intel."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


class CudaDevice(TensorDevice):
    """The Triton kernels between cuBLAS products, whose 16-bit factors give float32 results."""

    alignment = 64
    """cuBLAS keeps its fast kernels for rows of whole 16-byte vectors. This gives cache lines."""
    rounds_products = False
    temporaries = 0
    max_unfiltered_work, min_effective_hidden = 1 << 36, 1024

    def __init__(
        self,
        device: torch.device,
        kernel_for: Callable[..., Kernel],
        has_fused_kernels: Callable[[torch.device], bool],
    ) -> None:
        super().__init__(device, kernel_for)
        self._has_fused_kernels = has_fused_kernels

    def can_fuse(self) -> bool:
        return is_hopper(self._device) and self._has_fused_kernels(self._device)

    def positions(self, flags: Array, count: int) -> Array:
        return flags.nonzero_static(size=count)[:, 0]  # It does not wait.

    def multiplies(self, dtype: torch.dtype) -> bool:
        # With this switch on, PyTorch refuses float32 results of float16 factors.
        return dtype != torch.float16 or not modes.accumulates_in_float16()

    def linear(self, hidden: Array, weight: Array, bias: Array | None) -> Array:
        if hidden.itemsize > 2:
            return super().linear(hidden, weight, bias)
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return logits if bias is None else logits.add_(bias)

    def product(self, left: Array, right: Array, dtype: Any) -> Array:
        """cuBLAS is slow on odd sizes, so padded rows are multiplied as if they were aligned."""
        if left.itemsize > 2:
            return super().product(left, right, dtype)
        height, depth = left.shape
        row_step, step = left.stride()
        if row_step == 1 and height % 8 and not step % self.alignment:
            # The rows of the result that the padding makes are cut off.
            padded = left.as_strided((round_up(height, 8), depth), (1, step))
            return self.product(padded, right, dtype)[:height]
        # Where the classes are summed over, the last few get a small product of their own.
        odd = depth % self.alignment
        if step == 1 and depth % 8 and odd < depth and not row_step % self.alignment:
            found = torch.mm(left[:, :-odd], right[:-odd], out_dtype=torch.float32)
            self._multiply_narrow(left[:, -odd:], right[-odd:], found, add=True)
            return found.to(dtype)
        if left.dtype == dtype:
            return torch.mm(left, right)
        return torch.mm(left, right, out_dtype=torch.float32).to(dtype)

    def _multiply_narrow(self, left: Array, right: Array, out: Array, *, add: bool) -> None:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)


@cache
def is_hopper(device: torch.device) -> bool:
    """Hopper is the one GPU on which Triton's product has been found to keep up with cuBLAS's."""
    return torch.cuda.get_device_capability(device)[0] == 9
