"""How long work reports its progress without printing."""

from collections.abc import Callable

Progress = Callable[[float, float | None], None]
"""Called with the work done so far and the total, which is `None` where it is not known."""


def no_progress(done: float, total: float | None) -> None:
    """Ignore the progress. This is the default wherever a function takes such a callback."""
