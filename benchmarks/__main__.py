"""Softmax, entropy and the loss beside PyTorch, torch.compile, JAX, SciPy and ONNX Runtime."""

import argparse
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np

import crossent
from benchmarks.contenders import JOBS, PEERS, contenders, softmax_into
from benchmarks.timing import print_table, race

SHAPES = [(1_000_000, 10), (100_000, 100), (16_384, 1_000), (2_048, 50_257), (512, 151_936)]
HEADER = [
    "job",
    "shape",
    "crossent, ms",
    "fastest peer, ms",
    "ratio",
    "on tensors",
    "time / plain pass",
]
HUGE_PAGES = "glibc.malloc.hugetlb=1"


def make_input(shape: tuple[int, int], dtype: type = np.float32) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(shape, dtype)
    logits *= 3
    return logits, rng.integers(shape[1], size=shape[0])


def label(shape: tuple[int, int]) -> str:
    return f"{shape[0]:,} x {shape[1]:,}"


def compare(jobs, shapes, rounds: int, dtype: type = np.float32) -> Iterator[list[str]]:
    for job in jobs:
        for shape in shapes:
            field = contenders(job, *make_input(shape, dtype))
            first = race({name: field[name] for name in PEERS}, 1)
            # SciPy would only make the run long where it is far behind.
            if first["SciPy"] > 2 * min(first.values()):
                del field["SciPy"]
            times = race(field, rounds)
            in_torch = min(times["PyTorch"], times["torch.compile"])
            best = min((name for name in PEERS if name in times), key=times.get)
            ours = times["crossent"]
            yield [
                job,
                label(shape),
                f"{ours * 1e3:.3g}",
                f"{best} {times[best] * 1e3:.3g}",
                f"{times[best] / ours:.1f}x",
                f"{in_torch / times['crossent on tensors']:.1f}x",
                f"{ours / times['plain pass']:.2f}",
            ]


def main_table(options: argparse.Namespace) -> None:
    print_table("float32", HEADER, compare(options.jobs, SHAPES, options.rounds))


def huge_pages(options: argparse.Namespace) -> None:
    if os.environ.get("GLIBC_TUNABLES") != HUGE_PAGES:  # It is read when a process starts.
        command = [sys.executable, "-m", "benchmarks", "huge-pages", f"--rounds={options.rounds}"]
        subprocess.run(command, env=os.environ | {"GLIBC_TUNABLES": HUGE_PAGES}, check=True)
        return
    rows = compare(["loss and gradient"], SHAPES, options.rounds)
    print_table(f"float32, with GLIBC_TUNABLES={HUGE_PAGES}", HEADER, rows)


def into(options: argparse.Namespace) -> None:
    def row(shape):
        times = race(softmax_into(make_input(shape)[0]), 2 * options.rounds)
        ours, theirs, plain = times.values()
        return [
            label(shape),
            f"{ours * 1e3:.3g}",
            f"{theirs * 1e3:.3g}",
            f"{theirs / ours:.2f}x",
            f"{ours / plain:.2f}",
        ]

    header = ["shape", "crossent, ms", "ONNX Runtime, ms", "ratio", "time / plain pass"]
    print_table("softmax with out=", header, map(row, SHAPES))


def float64(options: argparse.Namespace) -> None:
    print_table("float64", HEADER, compare(options.jobs, SHAPES[:3:2], options.rounds, np.float64))


def sizes(options: argparse.Namespace) -> None:
    print_table("One row", HEADER, compare(options.jobs, [(1, 151_936)], 30 * options.rounds))
    rows = compare(
        JOBS[:2], [(10 * rows, classes) for rows, classes in SHAPES[:3:2]], options.rounds
    )
    print_table("Ten times the rows", HEADER, rows)


def small(options: argparse.Namespace) -> None:
    rows = []
    for shape in SHAPES[0], SHAPES[3]:
        logits, labels = make_input(shape)
        crossent.softmax_cross_entropy(logits, labels)
        tracemalloc.start()
        crossent.softmax_cross_entropy(logits, labels)
        share = tracemalloc.get_traced_memory()[1] / logits.nbytes
        tracemalloc.stop()
        rows.append([f"{label(shape)} loss, peak allocation", f"{share:.3%} of the logits"])

    explain = [sys.executable, "-m", "crossent", "explain", "--logits", "3,1,-3", "--target", "0"]
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run(explain, check=True, stdout=subprocess.DEVNULL)
    rows.append(["second start of crossent explain", f"{time.perf_counter() - start:.2f} s"])
    print_table("Fixed costs", ["what", "measured"], rows)


PARTS = {
    "main": main_table,
    "huge-pages": huge_pages,
    "out": into,
    "float64": float64,
    "sizes": sizes,
    "small": small,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)
