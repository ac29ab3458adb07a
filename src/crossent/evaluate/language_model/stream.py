"""Cuts the records into buffers of bounded size, and runs those on the ranks in input order."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from crossent.evaluate.language_model.ranks import Ranks
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.progress import Progress

_RECORDS, _CHARACTERS = 256, 1 << 15

Result = TypeVar("Result")


class RecordBuffer(NamedTuple):
    """Consecutive records that are scored together, so that similar lengths can share a batch."""

    number: int
    records: list[Record]


def buffers(records: Iterable[Record], scale: int = 1) -> Iterator[RecordBuffer]:
    """Yield the records in buffers.

    The cuts depend on the input alone, so that a resumed run makes the batches of an unbroken one.
    """
    buffer, size = RecordBuffer(0, []), 0
    for record in records:
        buffer.records.append(record)
        size += record.size
        if len(buffer.records) >= scale * _RECORDS or size >= scale * _CHARACTERS:
            yield buffer
            buffer, size = RecordBuffer(buffer.number + 1, []), 0
    if buffer.records:
        yield buffer


def run_buffers(
    work: Callable[..., Result], waiting: Iterator[RecordBuffer], ranks: Ranks, progress: Progress
) -> Iterator[tuple[RecordBuffer, Result]]:
    """On rank 0, yield each buffer with its `work(buffer, progress=...)`, a buffer per rank."""
    meter = _RunProgress(progress)
    while group := list(islice(waiting, ranks.count)):
        meter.begin(group)
        yield from zip(group, ranks.map(partial(work, progress=meter), group), strict=True)
    progress(meter.tokens, meter.tokens)


class _RunProgress:
    """Turns one buffer's progress into the whole run's.

    The number of tokens is unknown until all are read, so it is estimated from the share of the
    input that has been read.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.tokens = self._earlier = 0.0
        self._start: float | None = None
        self._share: float | None = None
        self._ranks_factor = 1.0

    def begin(self, group: list[RecordBuffer]) -> None:
        """Start on a group of buffers, one for each rank."""
        if self._start is None:  # A resumed run begins in the middle of the input.
            self._start = group[0].records[0].share if group[0].number else 0.0
        self._earlier, self._share = self.tokens, group[-1].records[-1].share
        # The other ranks do not report, and are taken to go at this one's pace.
        sizes = [sum(record.size + 1 for record in buffer.records) for buffer in group]
        self._ranks_factor = sum(sizes) / sizes[0]

    def __call__(self, done: float, total: float | None) -> None:
        self.tokens = self._earlier + done * self._ranks_factor
        start, share, estimate = self._start, self._share, None
        if start is not None and share is not None and total is not None:
            part = (share - start) / (1 - start) if start < share else 1.0
            estimate = (self._earlier + total * self._ranks_factor) / part
        self._progress(self.tokens, estimate)
