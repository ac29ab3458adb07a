"""Runs the GPU path on CPU tensors: kernels in Triton's interpreter, and cuBLAS's products.

The interpreter is made stricter than it comes. Approximate instructions are as far off as the
hardware may be, and a load or store outside the kernel's tensors fails.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from backends.on_torch import choosing
from crossent.frameworks.torch import products
from crossent.kernels.gpu import calls
from crossent.kernels.gpu.buffers import Buffer
from crossent.kernels.gpu.kernel import kernel_of
from crossent.kernels.gpu.launcher import Pointer, with_descriptors

H100_PROCESSORS = 132
BUILDER = interpreter.interpreter_builder


class _Executor(interpreter.GridExecutor):
    """The memory is on the host already."""

    def _init_args_hst(self, arguments, options):
        return arguments, options

    def _restore_args_dev(self, *_):
        pass


def interpret(launch, values):
    compilable, pairs = kernel_of(launch.variant), [*zip(launch.values, values, strict=True)]
    arguments = [Pointer(one.dtype, v) if isinstance(one, Buffer) else v for one, v in pairs]
    arguments = [*with_descriptors(launch, arguments), *launch.integers]
    with np.errstate(all="ignore"), _within([p for p in pairs if isinstance(p[0], Buffer)]):
        _Executor(compilable.fn, compilable.arg_names, launch.grid)(*arguments)


@contextmanager
def _within(buffers):
    first = np.array([address for _, address in buffers], np.uint64)
    ends = first + np.array([buffer.span for buffer, _ in buffers], np.uint64)

    def check(pointers, mask):
        used = pointers.data[mask.data]
        assert not used.size or ((first <= used.min()) & (used.max() < ends)).any()

    def load(pointers, mask, *rest, **options):
        check(pointers, mask)
        return type(BUILDER).create_masked_load(BUILDER, pointers, mask, *rest, **options)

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


def _dot(left, right, total, *_):
    """The interpreter's own multiplies the bits of bfloat16."""
    left, right = (_convert(x.data, tl.bfloat16, tl.float32, None) for x in (left, right))
    exact = left.astype(np.float64) @ right + total.data
    return interpreter.TensorHandle(exact.astype(np.float32), total.dtype.scalar)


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


def _wide_product(left, right, out_dtype):
    out = left.new_empty((len(left), right.shape[1]), dtype=out_dtype)
    return _product(out, left, right, out_dtype, beta=0, out=out)


@contextmanager
def launching_with(run):
    """CPU tensors take the path of an H100's, as far as `run(launch, values)` for each kernel."""
    with (
        choosing(
            has_cpu_kernels=False, has_gpu_kernels=True, is_on_host=False, has_fused_kernels=True
        ),
        mock.patch.object(products, "is_hopper", return_value=True),
        mock.patch.multiple(
            calls,
            count_processors=lambda device: H100_PROCESSORS,
            launcher=lambda launch, device: partial(run, launch),
        ),
        mock.patch("crossent.kernels.cache._kernels", {}),
    ):
        yield


@contextmanager
def as_gpu():
    pytest.importorskip("triton", "3.7")  # Earlier interpreters cannot loop under NumPy 2.4.
    with (
        launching_with(interpret),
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
            create_dot=_dot,
            create_exp2=lambda x: BUILDER.unary_op(x, _exp2),
            create_exp=lambda x: BUILDER.unary_op(x, lambda v: _off(np.exp(v), 2)),
            create_log=lambda x: BUILDER.unary_op(x, _log),
            create_fdiv=lambda a, b: BUILDER.binary_op(a, b, lambda u, v: _off(u / v, 2)),
        ),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("addmm.dtype_out", _product, "CPU")
        library.impl("mm.dtype", _wide_product, "CPU")
        yield
