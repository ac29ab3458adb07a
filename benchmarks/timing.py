"""Interleaved timing, and tables."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

Call = Callable[[], object]


def race(
    contenders: dict[str, Call], rounds: int, wait: Call | None = None, half: float = 0.005
) -> dict[str, float]:
    """Each contender's median seconds a call. They take turns, so all meet the same noise.

    A turn has two halves, each of one call or `half` seconds, and the second is timed. The first
    compiles, outlasts the previous contender's spinning threads, and leaves memory as a loop would
    find it. Calls on a GPU are queued back to back, with a `wait` after each half.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            if wait is None:
                _half_turn(function, half)
                times[name].append(_half_turn(function, half))
            else:
                calls = max(round(half / _queued(function, wait, 1)), 2)
                calls = max(round(half / _queued(function, wait, calls)), 2)
                times[name].append(_queued(function, wait, calls))
    return {name: statistics.median(found) for name, found in times.items()}


def _half_turn(function: Call, seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        function()
        calls += 1
    return elapsed / calls


def _queued(function: Call, wait: Call, calls: int) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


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
