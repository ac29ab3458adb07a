"""Cuts a text file into chunks of whole lines, so that several threads can parse it.

Arrow's own streaming readers parse on one thread, and give up on a file at its first odd line.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import crossent

_Parsed = TypeVar("_Parsed")
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**14, 2**23
# More threads than this outrun the scoring, and each holds a chunk in memory.
_MOST_THREADS = 4


def read_chunks(path: Path, wanted_bytes: int, start: int = 0) -> Iterator[bytes]:
    """Yield the file from the byte `start` on, in chunks that end where a line does."""
    size = min(max(wanted_bytes, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    with path.open("rb") as file:
        while True:
            # Finding the end first saves copying the chunk to cut it or to extend it.
            end = file.seek(start + size)
            while ahead := file.read(2**12):
                if line_ends := [i for i in map(ahead.find, b"\r\n") if i >= 0]:
                    end += min(line_ends) + 1
                    break
                end += len(ahead)
            file.seek(start)
            if not (chunk := file.read(end - start)):
                return
            yield chunk
            start = end


def parse_ahead(parse: Callable[[bytes], _Parsed], chunks: Iterable[bytes]) -> Iterator[_Parsed]:
    """Do as `map` does, while threads parse the next chunks and the caller works on this one."""
    threads = min(crossent.get_num_threads(), _MOST_THREADS)
    pending = deque[Future[_Parsed]]()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            pending.append(pool.submit(parse, chunk))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
