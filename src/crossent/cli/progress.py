"""A progress bar on standard error, shown only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from crossent.cli.render import printable
from crossent.evaluate.progress import Progress, no_progress


@contextmanager
def progress_bar(description: str) -> Iterator[Progress]:
    """Give a `progress(done, total)` callback. The bar is erased when the block ends."""
    if not sys.stderr.isatty():
        yield no_progress
        return

    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
