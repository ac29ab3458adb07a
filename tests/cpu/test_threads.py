"""Threads, forks and awkward installations."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import crossent
from crossent.kernels.cpu.quota import processors_in_quota

PROLOGUE = """
import multiprocessing, os, sys
import numpy as np
logits = np.random.default_rng(0).standard_normal((300, 3000), np.float32)
labels = np.arange(300)
def loss(_=None):
    import crossent
    crossent.set_num_threads(3)
    return float(crossent.softmax_cross_entropy(logits, labels))
"""


def run(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", PROLOGUE + code]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    crossent.set_num_threads(None)


@pytest.mark.parametrize(
    "shape", [(70_001, 10), (5_003, 131), (301, 5_001), (1, 151_936), (3, 70_001)]
)
def test_bits_do_not_depend_on_the_threads(shape):
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal(shape), rng.integers(shape[1], size=shape[0])

    def bits(_=None):
        return [r.tobytes() for r in crossent.softmax_cross_entropy_and_grad(logits, labels)]

    crossent.set_num_threads(1)
    expected = bits()
    for threads in (2, 5):
        crossent.set_num_threads(threads)
        with ThreadPoolExecutor(3) as callers:
            assert all(found == expected for found in callers.map(bits, range(6)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize(
    "before",
    ["loss()", "import torch; loss()", "import torch; torch.ones(10**6).exp()"],
    ids=["after_the_pool", "after_openmp", "first_use_in_the_child"],
)
def test_a_forked_child_works(before):
    code = f"""{before}
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map_async(loss, range(2)).get(100), loss())"""
    first, *others = run(code)
    assert others == [first, first]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_that_is_forked_during_a_matrix_product_works():
    code = """import os, signal, threading, crossent
layer = np.ones((400, 300), np.float32), np.ones((900, 300), np.float32), np.zeros(400, int)
expected = crossent.linear_cross_entropy(*layer)
def work():
    while True:
        crossent.linear_cross_entropy(*layer)
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
from crossent.kernels.cpu.products import open_blas
for _ in range(20):
    while not open_blas()._callers:
        pass
    if not (child := os.fork()):
        signal.alarm(60)
        is_inside = open_blas()._callers
        os._exit(int(is_inside or crossent.linear_cross_entropy(*layer) != expected))
    print(os.waitpid(child, 0)[1], flush=True)
os._exit(0)"""
    assert run(code) == ["0"] * 20


def test_a_call_while_the_interpreter_exits():
    first, second = run("import atexit; print(loss()); atexit.register(lambda: print(loss()))")
    assert first == second


@pytest.mark.skipif(sys.platform != "linux", reason="needs processor affinity")
def test_thread_count():
    report = "import crossent; print(crossent.get_num_threads())"
    assert run(report, OMP_NUM_THREADS="1,4") == ["1"]
    assert run(report, OMP_NUM_THREADS="") == [str(len(os.sched_getaffinity(0)))]
    pinned = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert run(pinned + report, OMP_NUM_THREADS="8") == ["1"]
    with pytest.raises(ValueError, match="at least 1"):
        crossent.set_num_threads(0)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert processors_in_quota(tmp_path) == expected


def test_the_quota_caps_the_default_thread_count():
    code = """
from crossent.kernels.cpu import threads
threads._quota = lambda: 1
print(threads.get_num_threads())"""
    assert run(code) == ["1"]


def test_no_folder_can_be_written(tmp_path):
    (tmp_path / "a file").touch()
    assert run("print(loss())", CROSSENT_CACHE_DIR=str(tmp_path / "a file")) == run("print(loss())")


@pytest.mark.parametrize("kept", [0, 100])
def test_a_cut_file_in_the_cache_is_rebuilt(tmp_path, kept):
    expected = run("print(loss())", CROSSENT_CACHE_DIR=str(tmp_path))
    files = {file: file.read_bytes() for file in tmp_path.rglob("*.kernel")}
    assert files
    for file, whole in files.items():
        file.write_bytes(whole[:kept])
    assert run("print(loss())", CROSSENT_CACHE_DIR=str(tmp_path)) == expected
    assert all(len(file.read_bytes()) == len(whole) for file, whole in files.items())


def test_two_kinds_of_processor_share_no_file(tmp_path):
    run("loss()", CROSSENT_CACHE_DIR=str(tmp_path))
    native = set(tmp_path.rglob("*.kernel"))
    run("loss()", CROSSENT_CACHE_DIR=str(tmp_path), CROSSENT_CPU_NAME="generic")
    added = set(tmp_path.rglob("*.kernel")) - native
    assert len(added) == len(native)
    assert all(file.name.startswith("generic-") for file in added)


def test_the_first_call_on_a_tensor_imports_no_compiler():
    code = """
import torch, crossent
crossent.softmax_cross_entropy(torch.tensor(logits).requires_grad_(), labels).backward()
print("torch._dynamo" in sys.modules)"""
    assert run(code) == ["False"]


def test_import_is_light():
    heavy = "{'llvmlite', 'torch', 'jax', 'tensorflow', 'keras', 'triton', 'pyarrow', 'typer'}"
    assert run(f"import crossent; print(*{heavy} & set(sys.modules))") == []
