"""Turns recorded code into machine code, and loads that into the process."""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from crossent.kernels.cpu.processor import Processor


class Target(NamedTuple):
    """The processor to compile for. It is part of a cached kernel's key."""

    triple: str
    cpu: str
    features: str
    compiler: str = llvmlite.__version__

    @property
    def processor(self) -> Processor:
        return Processor.of(self.triple, self.features)

    def machine(self) -> Any:
        # These two models are those that LLVM's in-process linker supports on each architecture.
        reloc = "static" if self.triple.startswith("x86") else "default"
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True
        )


@cache
def host() -> Target:
    """This processor, or the one that the environment names."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = os.environ.get("CROSSENT_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("CROSSENT_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu, features)


def optimise(module: Any, machine: Any) -> Any:
    """Run LLVM's passes, but not those that vectorise or unroll: the loops already are."""
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return parsed


def compile_module(module: Any, target: Target) -> bytes:
    machine = target.machine()
    code: bytes = machine.emit_object(optimise(module, machine))
    return code


@cache
def _linker() -> Any:
    for name in "PyMem_RawMalloc", "PyMem_RawFree":  # They need no lock, on any system.
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())


def link(code: bytes, name: str) -> int:
    """The address of a function in an object file, which stays loaded for good."""
    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    address: int = linker.get_function_address(name)
    return address
