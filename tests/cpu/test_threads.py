"""Threads, forks and awkward installations."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import crossent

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


@pytest.mark.parametrize("shape", [(70_001, 10), (5_003, 131), (301, 5_001)])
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


def test_no_folder_can_be_written():
    # Permissions do not bind root, so refuse what Numba tries a cache folder with.
    code = """
import tempfile
def refuse(*args, **kwargs): raise PermissionError("read-only")
tempfile.TemporaryFile = refuse
print(loss())"""
    assert run(code) == run("print(loss())")


def test_import_is_light():
    heavy = "{'numba', 'torch', 'jax', 'tensorflow', 'keras', 'triton', 'duckdb', 'typer'}"
    assert run(f"import crossent; print(*{heavy} & set(sys.modules))") == []
