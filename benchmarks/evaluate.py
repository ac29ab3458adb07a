"""The commands from start to exit, against the scripts that they replace.

    python -m benchmarks.evaluate [parquet] [csv] [entropy] [explain]

Needs Linux, and 4 GB of disk for its input.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import print_table

CROSSENT = [sys.executable, "-m", "crossent"]

# The labels are integers, which is scikit-learn's fastest case by far.
MAKE_PREDICTIONS = """
import sys, numpy as np, pandas as pd, pyarrow as pa, pyarrow.csv
path, rows = sys.argv[1], int(sys.argv[2])
random = np.random.default_rng(0)
logits = random.standard_normal((10, rows))
p = np.exp(1.5 * logits)
frame = pd.DataFrame((p / p.sum(axis=0)).T).add_prefix("p")
frame.insert(0, "label", (logits + random.gumbel(size=logits.shape)).argmax(axis=0))
if path.endswith(".csv"):
    pyarrow.csv.write_csv(pa.table(frame), path)
else:
    frame.to_parquet(path)
"""
PANDAS_SCORE = """
import sys, pandas as pd
from sklearn.metrics import log_loss
frame = pd.read_csv(sys.argv[1]) if sys.argv[1].endswith(".csv") else pd.read_parquet(sys.argv[1])
print(log_loss(frame["label"], frame.drop(columns="label")))
"""
NUMPY_ENTROPY = """
import sys, numpy as np
from scipy.stats import entropy
print(entropy(np.bincount(np.fromfile(sys.argv[1], np.uint8)), base=2))
"""


class Run(NamedTuple):
    seconds: float
    processor_seconds: float
    mebibytes: int
    output: bytes


def run(command):
    """Time a process. Its peak memory counts its parent's too, so this one imports little."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    seconds = time.perf_counter() - start
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024, output)


def summary(runs):
    seconds = statistics.median(r.seconds for r in runs)
    processor = statistics.median(r.processor_seconds for r in runs)
    peak = max(r.mebibytes for r in runs)
    return seconds, f"{seconds:.2f} s ({processor:.2f} s), {peak:,} MiB"


def compare(job, arguments, key, script, path, rounds):
    """One row of the table. The two take turns, and must give the same answer."""
    command = [*CROSSENT, *arguments, path, "--json"]
    run(command)  # compiles the kernels, and brings the file into the page cache
    pairs = [(run(command), run([sys.executable, "-c", script, path])) for _ in range(rounds)]
    answers = json.loads(pairs[0][0].output)[key], float(pairs[0][1].output)
    if not math.isclose(*answers, rel_tol=1e-9):
        raise RuntimeError(f"{job}: the answers differ: {answers}")
    (ours, our_cell), (theirs, their_cell) = map(summary, zip(*pairs, strict=True))
    return job, our_cell, their_cell, f"{theirs / ours:.1f}x"


def measure(jobs, folder, rows, rounds):
    for kind in ("parquet", "csv"):
        if kind in jobs:
            path = folder / f"predictions-{rows}.{kind}"
            if not path.exists():
                run([sys.executable, "-c", MAKE_PREDICTIONS, path, str(rows)])
            job = f"score, {rows:,} x 10, {kind}"
            yield compare(job, ["score"], "cross_entropy", PANDAS_SCORE, path, rounds)
    if "entropy" in jobs:
        for mebibytes in (64, 1024):
            path = folder / f"bytes-{mebibytes}"
            if not path.exists():
                with path.open("wb") as file:
                    file.writelines(os.urandom(2**20) for _ in range(mebibytes))
            job = f"entropy --by byte, {mebibytes:,} MiB"
            yield compare(job, ["entropy"], "entropy", NUMPY_ENTROPY, path, rounds)
    if "explain" in jobs:
        command = [*CROSSENT, "explain", "--logits", "3,1,-3", "--target", "0"]
        _, cell = summary([run(command) for _ in range(6)][1:])
        yield "explain, after a first start", cell, "", ""


def main():
    jobs = ["parquet", "csv", "entropy", "explain"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)}; by default all")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the input here between runs")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(jobs):
        parser.error(f"no such job: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        print_table(
            "Median time (processor time), peak memory. The script is pandas with scikit-learn for "
            "score, and NumPy with SciPy for entropy.",
            ["Job", "crossent", "Script", "Speed-up"],
            measure(options.jobs or jobs, folder, options.rows, options.rounds),
        )


if __name__ == "__main__":
    main()
