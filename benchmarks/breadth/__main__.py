"""Races each case, compares the answers, and lists the worst ratio first."""

import argparse
import re
import sys
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.breadth.cases import Case
from benchmarks.chart import draw
from benchmarks.timing import print_table, processor, race

PARTS = ("numpy", "torch", "binary", "jax", "tensorflow", "keras", "layer")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"{', '.join(PARTS)}, cuda")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--only", default="", help="a pattern for the interface, job and shape")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="a file for the README's chart")
    options = parser.parse_args()
    outcomes = [
        run(case, options.rounds)
        for part in options.parts
        for case in import_module(f"benchmarks.breadth.on_{part}").cases(
            np.random.default_rng(options.seed)
        )
        if re.search(options.only, " | ".join(case[:3]))
    ]
    header = ["peer / crossent", "interface", "job", "shape", "crossent, us", "peer, us"]
    title = f"Seed {options.seed}, on {processor()}"
    print_table(title, header, (outcome.row() for outcome in sorted(outcomes)))
    if options.chart:
        draw(outcomes, options.chart)
    if differing := [outcome[1:4] for outcome in outcomes if not outcome.agrees]:
        sys.exit(f"The answers differ: {differing}")


if __name__ == "__main__":
    main()
