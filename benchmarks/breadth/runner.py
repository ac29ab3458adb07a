"""Races each case, compares the answers, and lists the worst ratio first."""

import argparse
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.breadth.cases import Case
from benchmarks.chart import draw
from benchmarks.timing import print_table, processor, race

PARTS = ("numpy", "torch", "binary", "jax", "tensorflow", "keras", "layer")
LARGE_SECONDS = 1e-3


class Outcome(NamedTuple):
    ratio: float
    interface: str
    job: str
    shape: str
    ours: float
    peer: float
    agrees: bool

    def row(self) -> list[str]:
        times = (f"{seconds * 1e6:,.1f}" for seconds in (self.ours, self.peer))
        return [f"{self.ratio:.2f}", self.interface, self.job, self.shape, *times]


def arrays_in(result: object) -> list:
    if isinstance(result, tuple | list):
        return [array for part in result for array in arrays_in(part)]
    return [
        result.detach().float() if hasattr(result, "detach") else np.asarray(result, np.float32)
    ]


def run(case: Case, rounds: int) -> Outcome:
    answers = zip(arrays_in(case.ours()), arrays_in(case.peer()), strict=True)
    agrees = all(abs(a - b).max() <= case.tolerance * abs(b).max() + case.floor for a, b in answers)
    contenders = {"ours": case.ours, "peer": case.peer}
    contenders |= {"compiled": case.compiled} if case.compiled else {}
    ours, *peers = race(contenders, rounds, case.wait).values()
    peer = min(peers)
    return Outcome(peer / ours, *case[:3], ours, peer, agrees)


def run_part(part: str, options: argparse.Namespace) -> list[Outcome]:
    module = import_module(f"benchmarks.breadth.on_{part}")
    cases = module.cases(np.random.default_rng(options.seed))
    chosen = (case for case in cases if re.search(options.only, " | ".join(case[:3])))
    return [run(case, options.rounds) for case in chosen]


def summary(interface: str, outcomes: list[Outcome]) -> list[object]:
    """A ratio says little about a call of microseconds, so those are judged by the time lost."""
    own = [outcome for outcome in outcomes if outcome.interface == interface]
    ratios = [outcome.ratio for outcome in own if outcome.peer > LARGE_SECONDS]
    lost = [outcome.ours - outcome.peer for outcome in own if outcome.peer <= LARGE_SECONDS]
    large = f"{statistics.median(ratios):.2f}x, {min(ratios):.2f}x" if ratios else ""
    return [interface, len(own), large, f"{max([0, *lost]) * 1e6:,.0f} us"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"{', '.join(PARTS)}, cuda")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--only", default="", help="a pattern for the interface, job and shape")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="a file to draw the chart in")
    options = parser.parse_args()
    # Each part gets a new process, as the threads that one framework leaves can slow the next.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        parts = pool.map(partial(run_part, options=options), options.parts)
        outcomes = [outcome for part in parts for outcome in part]
    header = ["peer / crossent", "interface", "job", "shape", "crossent, us", "peer, us"]
    title = f"Seed {options.seed}, on {processor()}"
    print_table(title, header, (outcome.row() for outcome in sorted(outcomes)))
    interfaces = dict.fromkeys(outcome.interface for outcome in outcomes)
    header = ["interface", "calls", "peer over 1 ms: median, worst", "otherwise: most time lost"]
    print_table(title, header, (summary(interface, outcomes) for interface in interfaces))
    if options.chart:
        draw(outcomes, options.chart)
    if differing := [outcome[1:4] for outcome in outcomes if not outcome.agrees]:
        sys.exit(f"The answers differ: {differing}")
