"""Interleaved timing, and tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median seconds a call. They take turns, so all meet the same noise.

    A turn is two calls, and the second is timed. The first compiles, outlasts the previous
    contender's spinning threads, and leaves memory as a loop of such calls would find it.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            function()
            start = time.perf_counter()
            result = function()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(found) for name, found in times.items()}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time, as each is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
