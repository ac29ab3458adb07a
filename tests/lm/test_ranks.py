"""Two processes over gloo on loopback, against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from crossent.evaluate.language_model.ranks import Ranks
from lm.test_corpus import RECORDS
from lm.tiny import approximately, read_lines, write_records

pytestmark = pytest.mark.usefixtures("small_buffers")

LAUNCH = str(Path(__file__).with_name("launch.py"))
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def figures(name):
    return [{k: v for k, v in line.items() if k != "crossent"} for line in read_lines(name)]


def test_torchrun_saves_and_compares_as_one_process_does(run, model, other):
    command = [model, write_records("a.jsonl", *RECORDS, None, *RECORDS[:4]), "--skip-bad"]
    command += ["--against", other, "--json"]
    expected = run(*command, "--output", "one.jsonl")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), LAUNCH]
    arguments = [*torchrun, *command, "--save", "ref", "--output", "two.jsonl"]
    done = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == approximately(expected, 1e-5)
    assert figures("two.jsonl") == approximately(figures("one.jsonl"), 1e-5)
    assert done.stderr.count("skipped: ") == 1
    work = ["save_part 1", "save_part 3", "score 1", "score 3"]
    assert Path("rank1.log").read_text().splitlines() == work


def test_a_killed_rank_ends_the_run_and_one_process_resumes_it(run, model):
    command = [model, write_records("a.jsonl", *RECORDS, *RECORDS), "--json", "--output"]
    expected = run(*command, "unbroken.jsonl")
    # Without torchrun, which would stop the other rank itself.
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = [
        subprocess.Popen(
            [sys.executable, LAUNCH, *command, "out.jsonl"],
            env=ENVIRONMENT | group | {"RANK": str(rank), "DIE_AT": "3"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        (out, error), _ = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert ([process.returncode for process in processes], out) == ([2, -9], "")
    assert "another rank has stopped" in error
    assert len(read_lines("out.jsonl")) == 8
    assert run(*command, "out.jsonl") == approximately(expected, 1e-6)
    assert figures("out.jsonl") == approximately(figures("unbroken.jsonl"), 1e-6)


def test_each_rank_has_its_own_device(monkeypatch):
    chosen = []
    accelerator = SimpleNamespace(
        current_accelerator=lambda **_: torch.device("cuda"),
        device_count=lambda: 4,
        set_device_index=chosen.append,
    )
    monkeypatch.setattr(torch, "accelerator", accelerator)
    monkeypatch.setenv("LOCAL_RANK", "1")
    devices = [Ranks(5, 8).own_device(name) for name in (None, "cuda", "cuda:3", "cpu")]
    assert (devices, chosen) == (["cuda:1", "cuda:1", "cuda:3", "cpu"], [1, 1])
