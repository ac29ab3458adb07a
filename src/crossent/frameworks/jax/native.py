"""The CPU kernels as targets of XLA's foreign function interface.

Each target is a few instructions that take the addresses from XLA's call frame and call a kernel.
Its name says what it computes, so an executable from JAX's persistent cache finds it again.
"""

import ctypes
import hashlib
import re
from collections.abc import Callable, Sequence
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from crossent.formulas.operands import Array, Operand, Values
from crossent.frameworks.jax.arrays import JaxArrays
from crossent.kernels.cpu import pages, threads, vectors
from crossent.kernels.cpu.launch import CompiledKernel
from crossent.kernels.cpu.library import load_uncached_function
from crossent.kernels.cpu.memory import Storable
from crossent.kernels.cpu.structures import StructFields, structure
from crossent.kernels.cpu.vectors import INT32, INT64, Value, call, if_then, load, store
from crossent.kernels.sizes import dense_strides
from crossent.kernels.stages import Results

# These are the structures of xla/ffi/api/c_api.h, as far as they are used here.
API_VERSION = (0, 3)
_HEAD = {"struct_size": c_size_t, "extension": c_void_p}
_XlaBuffer = structure(**_HEAD, dtype=c_int, data=c_void_p)
_Buffers = structure(**_HEAD, size=ctypes.c_int64, types=c_void_p, items=c_void_p)
_Frame = structure(
    **_HEAD, api=c_void_p, context=c_void_p, stage=c_int, args=_Buffers, rets=_Buffers
)
_Extension = structure(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=c_void_p)
_Version = structure(**_HEAD, major=c_int, minor=c_int)
_Metadata = structure(struct_size=c_size_t, version=_Version, traits=c_int, state=ctypes.c_int64)
_ASKS_FOR_METADATA = 1

_FIELDS = {
    "Buffer": "size_t struct_size, * extension_start, XLA_FFI_DataType dtype, * data",
    "Args": "size_t struct_size, * extension_start, int64_t size, * types, * args",
    "Rets": "size_t struct_size, * extension_start, int64_t size, * types, * rets",
    "CallFrame": "size_t struct_size, * extension_start, * api, * ctx, "
    "XLA_FFI_ExecutionStage stage, XLA_FFI_Args args, XLA_FFI_Rets rets",
    "(?:Extension_Base|InternalExtension)": r"size_t struct_size, \w+_Type type, * next",
    "Metadata_Extension": r"\w+ extension_base, * metadata",
    "Api_Version": "size_t struct_size, * extension_start, int major_version, int minor_version",
    "Metadata": "size_t struct_size, XLA_FFI_Api_Version api_version, "
    "XLA_FFI_Handler_Traits traits, XLA_FFI_TypeId state_type_id",
}
"""How each of those must start in jaxlib's own copy of the header. A star is any pointer."""

_registered: dict[str, CompiledKernel] = {}


class UnknownInterface(Exception):
    """This XLA would not call a target as it expects."""


@cache
def _change_in_header() -> str | None:
    """What differs between jaxlib's header and the structures above, or None if nothing does."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    except OSError:
        return "jaxlib has no header for its foreign function interface"
    header = " ".join(re.sub("//.*", "", header).split())
    patterns = [
        f"XLA_FFI_API_MAJOR {API_VERSION[0]} ",
        f"XLA_FFI_Extension_Metadata = {_ASKS_FOR_METADATA},",
    ]
    for name, fields in _FIELDS.items():
        start = fields.replace("*", r"[\w ]+\*+").replace(",", ";")
        patterns.append(rf"struct XLA_FFI_{name} \{{ {start};")
    is_known = all(re.search(pattern, header) for pattern in patterns)
    return None if is_known else "XLA's call frame has changed"


class _Shapes(JaxArrays, Storable):
    """Arrays that XLA has yet to allocate, in row-major order."""

    def stored(self, dtype: Any) -> tuple[str, int]:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        return dtype.name, dtype.itemsize

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(step * array.dtype.itemsize for step in dense_strides(array.shape))

    def allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: Any
    ) -> Callable[[], Array]:
        return lambda: jax.ShapeDtypeStruct(shape, self.stored(dtype)[0])


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """A `Run` for traced arrays on one CPU device."""
    if change := _change_in_header():
        raise UnknownInterface(change)
    kernel = CompiledKernel(_Shapes(), wanted, inputs)
    shapes = {result: allocate() for result, allocate in kernel.allocators}
    if kernel.fault is not None:
        shapes[kernel.fault] = jax.ShapeDtypeStruct((), bool)
    name = "crossent_" + hashlib.sha256(repr(kernel.variant).encode() + kernel.fixed).hexdigest()
    team = threads.persistent_team()
    if name not in _registered:
        sizes = [shape.size * shape.dtype.itemsize for shape in shapes.values()]
        address = load_uncached_function(lambda frame: _handle(kernel, team, sizes, frame))
        try:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
        except jax.errors.JaxRuntimeError as error:  # XLA drops old versions in time.
            raise UnknownInterface("XLA refuses this version of its interface") from error
        _registered[name] = kernel  # It owns the block of sizes and strides.
    found = jax.ffi.ffi_call(name, [*shapes.values()])(*[inputs[o] for o in kernel.arrays])
    return dict(zip(shapes, found, strict=True))


def _handle(kernel: CompiledKernel, team: int, sizes: list[int], address: Value) -> None:
    """Record a target. XLA calls it once to learn its version, and after that to run it."""
    frame = StructFields(_Frame, address)
    extension = StructFields(_Extension, first := load(frame.extension, INT64))
    found = vectors.branch(
        first != 0,
        lambda: {"type": load(extension.type, INT32)},
        lambda: {"type": first.constant(0, INT32)},
    )
    asks = found["type"] == _ASKS_FOR_METADATA
    if_then(asks, lambda: _describe(StructFields(_Metadata, load(extension.metadata, INT64))))
    if_then(~asks, lambda: _execute(kernel, team, sizes, frame))


def _describe(metadata: StructFields) -> None:
    version = StructFields(_Version, metadata.version)
    constant = metadata.version.constant
    store(version.struct_size, constant(ctypes.sizeof(_Version)))
    store(version.extension, constant(0))
    for field, number in zip((version.major, version.minor), API_VERSION, strict=True):
        store(field, constant(number, INT32))
    store(metadata.traits, constant(0, INT32))
    store(metadata.state, constant(0))


def _execute(kernel: CompiledKernel, team: int, sizes: list[int], frame: StructFields) -> None:
    """Record the call of a kernel, with `varying` built from XLA's call frame."""

    def addresses(buffers: Value, count: int) -> list[Value]:
        items = load(StructFields(_Buffers, buffers).items, INT64)
        each = (StructFields(_XlaBuffer, load(items + 8 * k, INT64)) for k in range(count))
        return [load(buffer.data, INT64) for buffer in each]

    constant = frame.args.constant
    results = addresses(frame.rets, len(sizes))
    for result, size in zip(results, sizes, strict=True):
        pages.record_request(result, size)
    start, pool, count = (load(constant(team + 8 * k), INT64) for k in range(3))
    most = threads.max_threads_for(kernel.elements)
    arguments = [start, pool, vectors.where(count < most, count, most)]
    arguments += addresses(frame.args, len(kernel.arrays)) + results
    varying = vectors.stack_space(start.builder, 8 * len(arguments))
    for k, value in enumerate(arguments):
        store(varying + 8 * k, value)
    objects: tuple[Any, Any] = kernel.function, kernel.fixed
    function, fixed = (ctypes.cast(one, c_void_p).value for one in objects)
    fault = call(constant(function), constant(fixed), varying)
    if kernel.fault is not None:
        store(results[-1], fault.astype(np.dtype(np.uint8)))
