"""Interleaved timing, and tables."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

_SHORTEST_TURN = 0.005

Call = Callable[[], object]


def race(contenders: dict[str, Call], rounds: int, wait: Call | None = None) -> dict[str, float]:
    """Each contender's median seconds a call. They take turns, so all meet the same noise.

    A turn has two halves, each of one call or of 5 ms, and the second is timed. The first compiles,
    outlasts the previous contender's spinning threads, and leaves memory as a loop would find it.
    Calls on a GPU are queued in ever longer runs, with a `wait` after each.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            _half_turn(function, wait)
            times[name].append(_half_turn(function, wait))
    return {name: statistics.median(found) for name, found in times.items()}


def _half_turn(function: Call, wait: Call | None) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SHORTEST_TURN:
        if wait is None:
            function()
            calls += 1
        else:
            for _ in range(run := calls + 4):
                function()
            wait()
            calls += run
    return elapsed / calls


def processor() -> str:
    if not (description := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    fields = re.findall(r"^(?:model name|cpu family|model)\s*: (.*)", description.read_text(), re.M)
    return "{2}, family {0}, model {1}".format(*fields) if len(fields) > 2 else platform.machine()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time, as each is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
