"""The GPU benchmark, on the CPU at tiny sizes, with stand-ins for peers that misbehave."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PEERS = {
    "liger_kernel/transformers/functional.py": """
import torch

def liger_cross_entropy(logits, labels):
    loss = torch.nn.functional.cross_entropy(logits.float(), labels)
    logits.data.zero_()
    return loss

def liger_fused_linear_cross_entropy(hidden, weight, labels):
    raise RuntimeError("out of memory")
""",
    "quack/__init__.py": "",
    "quack/linear_cross_entropy.py": "import os; os._exit(1)",
    "cut_cross_entropy.py": "import absent_dependency",
}


def benchmark(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_failing_peers_do_not_end_the_run(tmp_path):
    for name, text in PEERS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    sizes = "--tokens 300 --classes 37 --layers 8x70 --rounds 1 --jobs gradient linear"
    result = benchmark(
        "--device=cpu", *sizes.split(), PYTHONPATH=str(tmp_path), TORCHDYNAMO_DISABLE="1"
    )
    assert result.returncode == 0, result.stderr
    logits, linear = (
        {line.split(" | ")[0][2:]: line[:-2].split(" | ")[1:] for line in table.splitlines()[2:]}
        for table in result.stdout.split("\n\n")[1::2]
    )
    assert logits["Liger"][-1] == "overwrites its input"
    assert logits["quack"][-1] == "not installed (quack.cross_entropy)"
    assert logits["a copy"][2] == linear["three matmuls"][2] == "1.00"
    assert linear["Liger"][-1] == "failed: RuntimeError: out of memory"
    assert linear["quack"][-1] == "failed: ended its process"
    assert linear["Cut Cross-Entropy"][-1] == "not installed (absent_dependency)"
    for row in logits["crossent, without autograd"], linear["crossent"], linear["PyTorch"]:
        assert all(1e-4 < float(error) < 2e-2 for error in row[4].split(","))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    result = benchmark()
    assert result.returncode == 2
    assert "no CUDA device" in result.stderr
