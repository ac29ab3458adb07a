"""Compiles the kernels that a call would launch, through Triton's own launcher, with no GPU."""

import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from crossent.kernels.gpu import launcher


def compile_kernel(launch, capability):
    driver = mock.Mock()
    driver.active.get_current_device.return_value = capability
    driver.active.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with mock.patch.object(triton.runtime.jit, "driver", driver):
        return launcher.compiled(launch)


def _dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(compiled):
    return int(re.search(r"STACK:(\d+)", _dump(compiled, "--dump-resource-usage"))[1])


def loops_of(compiled):
    """The instructions of each loop."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(compiled, "--dump-sass"))
    code = {int(address, 16): text for address, text in lines}
    jumps = [(re.search(r"BRA.* 0x([0-9a-f]+)", text), end) for end, text in code.items()]
    spans = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
    loops = [[text for at, text in code.items() if start <= at <= end] for start, end in spans]
    return loops
