"""A progress bar on standard error, shown only on a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from crossent.cli.render import printable
from crossent.evaluate.progress import Progress, no_progress


@contextmanager
def progress_bar(description: str, unit: str = "", shown: bool = True) -> Iterator[Progress]:
    """Give a `progress(done, total)` callback, whose bar is erased when the block ends.

    If `unit` says what is counted, the bar also shows how many are done in a second.
    """
    if not (shown and sys.stderr.isatty()):
        yield no_progress
        return

    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[pace]}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(description), total=None, pace="")
        start = time.monotonic()

        def update(done: float, total: float | None) -> None:
            nonlocal start
            if not done:  # What came before, such as loading a model, is no part of the pace.
                start = time.monotonic()
            pace = _pace(done, total, time.monotonic() - start, unit)
            bar.update(task, completed=done, total=total, pace=pace)

        yield update


def _pace(done: float, total: float | None, seconds: float, unit: str) -> str:
    """Return the speed and the time left. Rich's own estimate restarts when the total changes."""
    if not (done and seconds):
        return ""
    parts = [f"{done / seconds:,.0f} {unit}/s"] if unit else []
    if total is not None:
        parts.append(f"{timedelta(seconds=round(max(total - done, 0) * seconds / done))} left")
    return ", ".join(parts)
