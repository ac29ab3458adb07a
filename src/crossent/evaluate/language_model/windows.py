"""Cuts a text that is longer than the model's context into windows.

A protocol is one tool's rule for that. They give different perplexities, so each is followed
exactly, and docs/lm.md sets them side by side.
"""

from collections.abc import Iterator
from typing import NamedTuple

PROTOCOLS = ("rolling", "hf", "llama.cpp")
_SHORTEST_CONTEXT = {"rolling": 1, "hf": 2, "llama.cpp": 3}


class WindowBounds(NamedTuple):
    """Where a window lies in its text.

    The model reads tokens `start` to `stop - 2`, and predicts those from `first` to `stop - 1`.
    An encoder reads those before `first`, and leaves the rest to its decoder.
    """

    start: int
    first: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - 1 - self.start


def check_windows(protocol: str, context: int | None, stride: int | None) -> None:
    """Raise a `ValueError` if the protocol, context and stride do not go together."""
    if protocol not in PROTOCOLS:
        raise ValueError(f"protocol must be one of {', '.join(PROTOCOLS)}; got {protocol!r}")
    if context is not None and context < _SHORTEST_CONTEXT[protocol]:
        raise ValueError(f"--context must be at least {_SHORTEST_CONTEXT[protocol]}; got {context}")
    if stride is not None and stride < 1:
        raise ValueError(f"--stride must be at least 1; got {stride}")
    if context is None or stride is None:
        return
    if stride > context:
        raise ValueError(f"--stride {stride} is over the context, {context}, and would skip text")
    if stride < context and protocol == "llama.cpp":
        raise ValueError("--protocol llama.cpp has no --stride, as its windows never overlap")


def cut_windows(count: int, protocol: str, context: int, stride: int) -> Iterator[WindowBounds]:
    """Yield the windows of a text of `count` tokens, which includes any that are put before it."""
    if protocol == "llama.cpp":  # It scores the second half of whole windows only.
        for start in range(0, count - context + 1, context):
            yield WindowBounds(start, start + context // 2 + 1, start + context)
        return
    # Under "hf" the context holds the last target too, so a window predicts one token fewer.
    span = context + 1 if protocol == "rolling" else context
    done = 1
    for start in range(0, count, stride):
        stop = min(start + span, count)
        if protocol == "rolling":
            start = max(stop - span, 0)  # This fills the last window with context.
        first = max(done, start + 1)
        if first < stop:
            yield WindowBounds(start, first, stop)
        if stop == count:
            return
        done = stop
