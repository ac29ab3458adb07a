"""Loads compiled kernels, and caches them in this process and on disk."""

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossent.kernels.cpu.processor import Processor
from crossent.kernels.cpu.variant import CpuVariant

if TYPE_CHECKING:
    from crossent.kernels.cpu.compiler import Target

_PACKAGE = Path(__file__).parents[2]
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
_DIGEST_BYTES = hashlib.sha256().digest_size

_lock = threading.RLock()
_addresses: dict[str, int] = {}


@cache
def load_kernel(variant: CpuVariant) -> Callable[[bytes, bytes], int]:
    """The kernel of a variant.

    It takes `fixed` and `varying`, and returns whether it found a fault.
    """

    def record(name: str, target: "Target") -> Any:
        from crossent.kernels.cpu.kernel import record_kernel

        return record_kernel(name, variant, target.processor)

    return _KERNEL(load_function(repr(variant), record))


@cache
def processor() -> Processor:
    """The processor that kernels are compiled for."""
    from crossent.kernels.cpu import compiler

    return compiler.host().processor


def load_function(description: str, record: Callable[[str, "Target"], Any]) -> int:
    """The address of the function that `record` puts in a module, under the name it is given."""
    from crossent.kernels.cpu import compiler  # LLVM is slow to import.

    target = compiler.host()
    # Machines that share a home folder must not run each other's code.
    digest = hashlib.sha256(f"{_source_digest()}{target}{description}".encode()).hexdigest()
    name = f"crossent_{digest[:32]}"
    filename = f"{target.cpu}-{digest[:32]}.kernel"
    with _lock:
        if name not in _addresses:
            code = _read(filename)
            if code is None:
                code = compiler.compile_module(record(name, target), target)
                _write(filename, code)
            _addresses[name] = compiler.link(code, name)
        return _addresses[name]


def load_integer_function(body: Callable[..., None], arity: int, *constants: str) -> int:
    """The address of a function of `arity` 64-bit integers, whose code `body` records.

    `body` is called with the `constants`, and then with those integers.
    """

    def record(name: str, target: "Target") -> Any:
        from crossent.kernels.cpu import vectors

        vectors.define(module := vectors.new_module(), name, arity, partial(body, *constants))
        return module

    return load_function(f"{body.__name__}{constants}", record)


def load_uncached_function(body: Callable[[Any], None]) -> int:
    """The same for one argument, and for code that holds this process's addresses."""
    from crossent.kernels.cpu import compiler, vectors

    name = f"crossent_{uuid.uuid4().hex}"
    module = vectors.new_module()
    vectors.define(module, name, 1, body)
    with _lock:
        return compiler.link(compiler.compile_module(module, compiler.host()), name)


@cache
def _source_digest() -> str:
    sources = sorted([*_PACKAGE.glob("formulas/*.py"), *_PACKAGE.glob("kernels/cpu/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _folders() -> list[Path]:
    """The folders of the cache, in order of preference."""
    if chosen := os.environ.get("CROSSENT_CACHE_DIR"):
        return [Path(chosen, "crossent")]
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__", Path(caches, "crossent")]


def _read(filename: str) -> bytes | None:
    """A cached kernel, or None unless its file is there and its checksum is right."""
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / filename).read_bytes()
            code = stored[_DIGEST_BYTES:]
            if stored[:_DIGEST_BYTES] == hashlib.sha256(code).digest():
                return code
    return None


def _write(filename: str, code: bytes) -> None:
    """Cache a kernel in the first folder that takes it.

    If none does, each process compiles anew.
    """
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                Path(scratch, filename).write_bytes(hashlib.sha256(code).digest() + code)
                Path(scratch, filename).replace(folder / filename)
            return


if sys.platform != "win32":  # A child must not inherit the lock from a thread that it lacks.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
