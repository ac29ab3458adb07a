"""The kernels on other processors than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from crossent.core.tile import Task
from crossent.kernels.cpu.kernel import record_kernel
from crossent.kernels.cpu.storage import Processor
from crossent.kernels.cpu.variant import Variant
from crossent.kernels.cpu.vectors import INT64, Value

AVX2 = "+avx,+avx2,+fma,+f16c"
CHECKS = (
    "(numpy and (8_ulp or subnormal or other_types or any_axis or token_stats or mpmath"
    " or (with_labels and everything))) or 16_bit or around_it"
)


@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", AVX2)])
def test_conformance_on_target(name, features):
    if features and (platform.machine() != "x86_64" or not llvm.get_host_cpu_features()["avx2"]):
        pytest.skip("this processor has no AVX2")
    tests = Path(__file__).parents[1]
    files = [tests / "conformance", tests / "cpu" / "test_arrays.py"]
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "TEST_BACKENDS": "on_numpy"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        *files,
        "-k",
        CHECKS,
    ]
    run = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(("stored", "dtype"), [("float16", "float32"), ("float64", "float64")])
@pytest.mark.parametrize("layout", ["few", "narrow", "medium", "wide", "column"])
def test_compiles_to_neon(layout, stored, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    inputs = (("logits", stored), ("labels", "int64"), ("d_surprisal", dtype), ("out", stored))
    task = Task(("surprisal", "entropy", "argmax"), "logits_gradient")
    variant = Variant(task, inputs, dtype, False, layout, 10 if layout == "few" else 0)
    names = ["slabs", "rows", "classes", "threads", "counter", *dict(inputs)]
    names += [f"result.{measure}" for measure in task.measures]
    names += [f"{name}.stride{axis}" for name in ("logits", "out") for axis in range(3)]

    module = ir.Module()
    module.triple = triple
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(names)), "f"
    )
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = {
        name: Value(builder, v, INT64) for name, v in zip(names, function.args, strict=True)
    }
    record_kernel(variant, Processor.of(triple, "+neon"), arguments)
    builder.ret_void()

    machine = llvm.Target.from_triple(triple).create_target_machine(features="+neon")
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    lanes = ".4s" if np.dtype(dtype).itemsize == 4 else ".2d"
    assert any("fmla" in line and lanes in line for line in assembly.splitlines())
    assert "\tbl\t" not in assembly, "a kernel must call no library"
