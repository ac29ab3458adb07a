"""Reports the mistakes that the first records show, before the wait for a model."""

from collections.abc import Iterator, Sequence
from itertools import chain

from crossent.evaluate.language_model.options import Options
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.stream import buffers


def checked_fields(records: Iterator[Record], keep: Sequence[str]) -> Iterator[Record]:
    """Return the same records, unless a field to `keep` is in none of the first, as if misspelt."""
    start, good = _start(records)
    for name in keep:
        if good and not any(name in record.fields for record in good):
            count = f"{len(good):,}"
            raise ValueError(f"--keep {name}: none of the first {count} records has that field")
    return chain(start, records)


def checked_start(records: Iterator[Record], options: Options) -> Iterator[Record]:
    """Return the same records, unless the first is bad or a short input does not fit `options`."""
    start, good = _start(records)
    if start and isinstance(error := start[0].content, ValueError) and not options.skip_bad:
        raise error
    if (following := next(records, None)) is not None:
        # The checks below need the whole input, and there is more than one buffer of it.
        return chain(start, [following], records)
    if not any(record.content for record in start):
        raise ValueError("there is no text to score")
    has_windows = options.protocol not in (None, "rolling") or options.stride is not None
    if has_windows and good and not any(isinstance(record.content, str) for record in good):
        raise ValueError(
            "--protocol and --stride are for plain text, and every record has a prompt"
        )
    return iter(start)


def _start(records: Iterator[Record]) -> tuple[list[Record], list[Record]]:
    """Take the first buffer's records. Return them all, and those that are good documents."""
    start = next((buffer.records for buffer in buffers(records)), [])
    return start, [record for record in start if not isinstance(record.content, ValueError)]
