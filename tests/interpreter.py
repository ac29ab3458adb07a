"""Runs the GPU path on CPU tensors: kernels in Triton's interpreter, and cuBLAS's one product.

The interpreter is made stricter than it comes. Approximate instructions are as far off as the
hardware may be, and a load or store outside the kernel's tensors fails.
"""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from backends.on_torch import choosing
from crossent.kernels.gpu import kernel

H100_PROCESSORS = 132
BUILDER = interpreter.interpreter_builder


def _interpret(variant, grid, arguments):
    compilable = kernel.kernel_of(variant)
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    with np.errstate(all="ignore"), _within(tensors):
        interpreter.GridExecutor(compilable.fn, compilable.arg_names, grid)(*arguments)


@contextmanager
def _within(tensors):
    first = np.array([tensor.data_ptr() for tensor in tensors], np.uint64)
    spans = [np.dot(np.subtract(t.shape, 1), t.stride()) * t.itemsize for t in tensors]
    last = first + np.array(spans, np.uint64)

    def check(pointers, mask):
        used = pointers.data[mask.data]
        assert not used.size or ((first <= used.min()) & (used.max() <= last)).any()

    def load(pointers, mask, *rest):
        check(pointers, mask)
        return type(BUILDER).create_masked_load(BUILDER, pointers, mask, *rest)

    def store(pointers, value, mask, *rest):
        check(pointers, mask)
        return type(BUILDER).create_masked_store(BUILDER, pointers, value, mask, *rest)

    with mock.patch.multiple(BUILDER, create_masked_load=load, create_masked_store=store):
        yield


def _off(values, ulps):
    """Up to `ulps` off, by a hash of the bits. Powers of two stay exact."""
    if values.dtype != np.float32:
        return values
    bits = values.view(np.int32)
    error = (bits >> 3) % (2 * ulps + 1) - ulps
    inexact = np.isfinite(values) & (bits & 0x7FFFFF > ulps)
    return np.where(inexact, bits + error, bits).view(np.float32)


def _exp2(x):
    values = _off(np.exp2(x), 2)
    return np.where(values < np.finfo(np.float32).smallest_normal, np.float32(0), values)


def _log(x):
    return _off(np.log(x.astype(np.float64)).astype(x.dtype), 1)


def _convert(values, source, target, rounding):
    """The interpreter's own conversion to bfloat16 truncates; a GPU's rounds to nearest."""
    if target == tl.bfloat16:
        return values.astype(ml_dtypes.bfloat16)
    return values.view(ml_dtypes.bfloat16).astype(np.float32)


def _fma(x, y, z):
    """The interpreter's own rounds the product. A float32 one is exact in float64."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _splat(block, scalar):
    """The interpreter's own gives a comparison of two scalars the type of its operands."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype)


def _reduction(combine):
    """`tl.sum` and its like are interpreted only if TRITON_INTERPRET was set for the process."""
    return lambda value, axis, keep_dims=False: tl.reduce(value, axis, combine, keep_dims=keep_dims)


def _product(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """`addmm` of 16-bit factors with a float32 result, which PyTorch has for CUDA alone."""
    assert left.dtype == right.dtype
    assert left.dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation
    assert total.dtype == out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


@contextmanager
def launching_with(launch):
    """CPU tensors take the path of an H100's, as far as the launch of each kernel."""
    with (
        choosing(has_cpu_kernels=False, has_gpu_kernels=True, is_at_hand=False),
        mock.patch("crossent.kernels.gpu.calls.count_processors", return_value=H100_PROCESSORS),
        mock.patch.dict("crossent.kernels.gpu.layout._plans", clear=True),
        mock.patch.object(kernel, "launch", launch),
    ):
        yield


@contextmanager
def as_gpu():
    pytest.importorskip("triton", "3.7")  # Earlier interpreters cannot loop under NumPy 2.4.
    with (
        launching_with(_interpret),
        mock.patch.object(interpreter, "_convert_float", _convert),
        mock.patch.multiple(
            tl,
            sum=_reduction(tl.standard._sum_combine),
            max=_reduction(tl.standard._elementwise_max),
            min=_reduction(tl.standard._elementwise_min),
        ),
        mock.patch.multiple(
            BUILDER,
            # Checking each integer operation for overflow would double the time.
            options=interpreter.InterpreterOptions(sanitize_overflow=False),
            create_splat=_splat,
            create_fma=_fma,
            create_exp2=lambda x: BUILDER.unary_op(x, _exp2),
            create_exp=lambda x: BUILDER.unary_op(x, lambda v: _off(np.exp(v), 2)),
            create_log=lambda x: BUILDER.unary_op(x, _log),
            create_fdiv=lambda a, b: BUILDER.binary_op(a, b, lambda u, v: _off(u / v, 2)),
        ),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("addmm.dtype_out", _product, "CPU")
        yield
