"""Compiles kernel variants with Numba, which picks the target and keeps them on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from crossent.kernels.cpu.kernel import record_kernel
from crossent.kernels.cpu.storage import Processor, carrier
from crossent.kernels.cpu.variant import FULL_ARRAYS, NUMBER, Variant
from crossent.kernels.cpu.vectors import FLOAT64, INT64, Value, run_in_team

_variants: dict[str, Variant] = {}


def compile_kernel(variant: Variant) -> Callable[..., None]:
    """`kernel(operands, start_team, threads, counter)`; operands are the inputs, then results."""
    # Numba's cache notices changes to this file alone, so the key covers the recorded code too.
    key = hashlib.sha256(f"{_source_digest()}{variant}".encode()).hexdigest()[:24]
    _variants[key] = variant

    def kernel(operands: Any, start_team: int, threads: int, counter: int) -> None:
        _recorded(key, operands, start_team, threads, counter)

    # A cache file for each variant: processes that share one can overwrite each other's entries.
    kernel.__qualname__ = f"kernel_{key}"
    operands = types.Tuple([_numba_type(*operand) for operand in _operands(variant)])
    signature = (operands, types.int64, types.int64, types.int64)
    # Not `njit`, which NUMBA_DISABLE_JIT switches off: this function has no Python version.
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = CPUDispatcher(kernel, targetoptions=options)
    with suppress(RuntimeError):  # No folder can be written: compile in every process.
        dispatcher._cache = _QuickCache(kernel)
    with suppress(OSError):  # The disk is full: the kernel is compiled, though not stored.
        dispatcher.compile(signature)
    # The entry point skips Numba's search for a signature, which would double a small call's time.
    entry_point: Callable[..., None] = dispatcher.get_overload(signature)
    return entry_point


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without first setting up Numba's compiler, a third of a command's start."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return self._load_overload(signature, context)


@cache
def _source_digest() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.parent.glob("core/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _operands(variant: Variant) -> list[tuple[str, str]]:
    results = [(f"result.{name}", variant.result_type(name)) for name in variant.task.measures]
    return [*variant.inputs, *results]


def _numba_type(name: str, stored: str) -> Any:
    if stored == NUMBER:
        return types.float64
    return types.Array(numba.from_dtype(carrier(stored)), 3 if name in FULL_ARRAYS else 1, "A")


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _recorded(_: Any, key: Any, operands: Any, start_team: Any, threads: Any, counter: Any) -> Any:
    variant = _variants[key.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def integer(value: Any) -> Value:
            return Value(builder, value, INT64)

        arguments = {"threads": integer(values[3]), "counter": integer(values[4])}
        unpacked = cgutils.unpack_tuple(builder, values[1])
        for (name, stored), kind, value in zip(_operands(variant), operands, unpacked, strict=True):
            if stored == NUMBER:
                arguments[name] = Value(builder, value, FLOAT64, weak=True)
                continue
            array = context.make_array(kind)(context, builder, value)
            arguments[name] = integer(builder.ptrtoint(array.data, cgutils.intp_t))
            if name in FULL_ARRAYS:
                for axis, size in enumerate(("slabs", "rows", "classes")):
                    arguments[size] = integer(builder.extract_value(array.shape, axis))
                    stride = builder.extract_value(array.strides, axis)
                    arguments[f"{name}.stride{axis}"] = integer(stride)

        triple, _, features = context.codegen().magic_tuple()
        processor = Processor.of(triple, features)
        run_in_team(
            arguments,
            lambda shared: record_kernel(variant, processor, shared),
            integer(values[2]),
            arguments["threads"],
        )
        return context.get_dummy_value()

    return types.none(key, operands, start_team, threads, counter), generate
