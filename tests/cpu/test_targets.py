"""The kernels on other processors than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from crossent.formulas.measures import ARGMAX, ENTROPY, SURPRISAL
from crossent.formulas.operands import LABELS, LOGITS
from crossent.kernels.cpu.kernel import record_kernel
from crossent.kernels.cpu.processor import Processor
from crossent.kernels.cpu.variant import ArraySpec, CpuVariant

AVX2 = "+avx,+avx2,+fma,+f16c"
CHECKS = (
    "(numpy and (8_ulp or subnormal or other_types or any_axis or token_stats or mpmath"
    " or (with_labels and everything))) or 16_bit or around_it or top_k_of_any"
)


@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", AVX2)])
def test_conformance_on_target(name, features):
    if features and (platform.machine() != "x86_64" or not llvm.get_host_cpu_features()["avx2"]):
        pytest.skip("this processor has no AVX2")
    tests = Path(__file__).parents[1]
    files = [tests / "conformance", tests / "cpu/test_arrays.py", tests / "cpu/test_top_k.py"]
    target = {
        "CROSSENT_CPU_NAME": name,
        "CROSSENT_CPU_FEATURES": features,
        "TEST_BACKENDS": "on_numpy",
    }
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
@pytest.mark.parametrize("layout", ["few", "narrow", "medium", "wide", "long", "shared", "column"])
def test_compiles_to_neon(layout, stored, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    arrays = (
        ArraySpec(LABELS, "int64"),
        ArraySpec(LOGITS, stored),
        ArraySpec(SURPRISAL.gradient, dtype),
    )
    types = {SURPRISAL: dtype, ENTROPY: dtype, ARGMAX: "int64", LOGITS.gradient: stored}
    variant = CpuVariant(
        tuple(types),
        tuple(slot.operand for slot in arrays),
        arrays,
        tuple(ArraySpec(*item) for item in types.items()),
        (),
        dtype,
        layout,
        10 if layout == "few" else 0,
    )
    module = record_kernel("f", variant, Processor.of(triple, "+neon"))
    module.triple = triple
    machine = llvm.Target.from_triple(triple).create_target_machine(features="+neon")
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    lanes = ".4s" if np.dtype(dtype).itemsize == 4 else ".2d"
    assert any("fmla" in line and lanes in line for line in assembly.splitlines())
    called = [line.split()[1] for line in assembly.splitlines() if line.startswith("\tbl\t")]
    allowed = ("private", "PyMem_Raw") if layout == "long" else "private"
    assert all(name.startswith(allowed) for name in called), "a kernel must call no library"
