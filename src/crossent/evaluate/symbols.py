"""What `crossent entropy` computes for counts, and for the symbols of a file of any length."""

import codecs
import gzip
import io
import itertools
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import numpy as np

import crossent
from crossent.evaluate.encodings import decoding, reading_codec
from crossent.evaluate.progress import Progress, no_progress
from crossent.evaluate.questions import QuestionError, choice

SymbolKind = Literal["byte", "char", "word", "line"]
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Symbol:
    """One symbol, and the information that each occurrence of it carries.

    Attributes:
        symbol: Its text, a byte's value, its index or key in the counts, or a row's cells.
        count: How often it occurs.
        probability: Its share of all occurrences.
        information: `-log(probability)`.
    """

    symbol: str | int | tuple[str, ...]
    count: float
    probability: float
    information: float


@dataclass(frozen=True)
class SymbolEntropy:
    """The entropy of symbols taken one at a time, without regard to their order.

    Attributes:
        symbols: How many symbols were counted in all.
        distinct: How many different ones occur.
        entropy: The mean information of a symbol.
        maximum: The entropy if the distinct symbols were equally frequent.
        total: The entropy times the number of symbols.
        least_informative: The commonest symbols, the commonest first.
        most_informative: The rarest symbols, the rarest first.
        conditional_entropy: With `given` columns, the entropy that is left once they are known.
        mutual_information: With `given` columns, the entropy that they remove. It is also called
            the information gain.
    """

    symbols: float
    distinct: int
    entropy: float
    maximum: float
    total: float
    least_informative: list[Symbol]
    most_informative: list[Symbol]
    conditional_entropy: float | None = None
    mutual_information: float | None = None


def count_entropy(
    counts: Sequence[float] | Mapping[Any, float],
    *,
    top: int = 5,
    base: float = math.e,
) -> SymbolEntropy:
    """Return the entropy of counts, with the commonest and the rarest symbols.

    Args:
        counts: How often each symbol occurs, as a sequence, a mapping such as a `Counter`, or a
            pandas Series. These are counts, and not the observations themselves.
        top: How many of the commonest and of the rarest symbols to report.
        base: The base of the logarithm: e for nats, 2 for bits.

    Returns:
        A `SymbolEntropy`.

    Raises:
        ValueError: If a count is negative or not finite, or all are 0.

    Example:
        >>> from crossent.evaluate import count_entropy
        >>> result = count_entropy({"a": 2, "b": 1, "c": 1}, base=2)
        >>> round(result.entropy, 6), result.least_informative[0].symbol
        (1.5, 'a')
    """
    # A pandas Series has keys too, though it is no mapping.
    symbols: Sequence[Any] = list(counts.keys()) if hasattr(counts, "keys") else range(len(counts))
    values = np.fromiter(counts.values() if isinstance(counts, Mapping) else counts, np.float64)
    if (bad := values[~(np.isfinite(values) & (values >= 0))]).size:
        raise ValueError(f"a count must be finite and not negative, but one is {bad[0]:g}")
    distinct, total = int(np.count_nonzero(values)), float(values.sum())
    if not distinct:
        raise ValueError("every count is 0, so there is no distribution")

    def describe(index: int) -> Symbol:
        probability = float(values[index]) / total
        information = float(crossent.information([probability], base=base)[0])
        return Symbol(symbols[index], _int_if_whole(float(values[index])), probability, information)

    commonest_first = np.argsort(-values, kind="stable")[:distinct]
    entropy = float(crossent.entropy(values, normalize=True, base=base))
    return SymbolEntropy(
        symbols=_int_if_whole(total),
        distinct=distinct,
        entropy=entropy,
        maximum=math.log(distinct, base),
        total=entropy * total,
        least_informative=[describe(index) for index in commonest_first[:top]],
        most_informative=[describe(index) for index in commonest_first[::-1][:top]],
    )


def file_entropy(
    file: str | os.PathLike[str] | BinaryIO,
    by: SymbolKind = "byte",
    *,
    raw: bool = False,
    encoding: str = "utf-8",
    top: int = 5,
    base: float = math.e,
    progress: Progress = no_progress,
) -> SymbolEntropy:
    """Return the entropy of a file's bytes, characters, words or lines.

    Memory grows with the number of distinct symbols, and not with the length of the file.

    Args:
        file: A path, or a stream that is open for reading bytes. To measure a string, wrap it as
            `io.BytesIO(text.encode())`.
        by: What a symbol is: "byte", "char", "word" or "line".
        raw: Count a gzip file's own bytes. By default it is unpacked first.
        encoding: The encoding of the text. It plays no part for bytes.
        top: How many of the commonest and of the rarest symbols to report.
        base: The base of the logarithm: e for nats, 2 for bits.
        progress: A function that is called with the bytes read and the file's size, or `None`.

    Returns:
        A `SymbolEntropy`.

    Raises:
        ValueError: If the file is empty or damaged, its text cannot be decoded, or `by` is unknown.
        OSError: If the file cannot be opened.

    Example:
        >>> import io
        >>> from crossent.evaluate import file_entropy
        >>> result = file_entropy(io.BytesIO(b"to be or not to be"), by="word", base=2)
        >>> result.distinct, round(result.entropy, 6)
        (4, 1.918296)
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            return file_entropy(
                stream, by, raw=raw, encoding=encoding, top=top, base=base, progress=progress
            )
    if by not in ("byte", "char", "word", "line"):
        raise ValueError(f"by must be 'byte', 'char', 'word' or 'line', not {by!r}")

    name = str(getattr(file, "name", "the stream")).replace("<stdin>", "standard input")
    chunks = _chunks(file, progress)
    if not raw:
        chunks = _unpacked(chunks, name)
    texts = codecs.iterdecode(chunks, reading_codec(encoding))
    counts: Mapping[str, int] | Mapping[int, int]
    with decoding(name, encoding):
        if by == "byte":
            counts = _count_bytes(chunks)
        elif by == "char":
            counts = _count_characters(texts)
        else:
            counts = _count_words(texts) if by == "word" else _count_lines(texts)
    if not counts:
        raise ValueError(f"{name} is empty: it has no {by}s to count")
    return count_entropy(counts, top=top, base=base)


def _int_if_whole(count: float) -> float:
    return int(count) if count.is_integer() and count < 2**53 else count


def _chunks(file: BinaryIO, progress: Progress) -> Iterator[bytes]:
    try:
        size = os.fstat(file.fileno()).st_size or None  # A pipe reports the size 0.
    except OSError:
        size = None
    done = 0
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
        done += len(chunk)
        progress(done, size)


class _ChunkStream(io.RawIOBase):
    """Presents chunks as a file again, since a pipe cannot go back to the bytes already read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
        return data or self._current.read(size)


def _unpacked(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Yield the chunks as they are, or unpacked if they begin as a gzip file does."""
    first = next(chunks, b"")
    chunks = itertools.chain([first] if first else [], chunks)
    if not first.startswith(b"\x1f\x8b\x08"):
        yield from chunks
        return
    try:
        with gzip.GzipFile(fileobj=_ChunkStream(chunks)) as file:
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        problem = f"{name} is a damaged gzip file ({error})"
        raise QuestionError(problem, choice("to count it as it is", raw=True)) from None


def _count_bytes(chunks: Iterable[bytes]) -> dict[int, int]:
    # Counting pairs of bytes halves the work.
    pairs, singles = np.zeros(2**16, np.int64), np.zeros(256, np.int64)
    for chunk in chunks:
        pairs += np.bincount(np.frombuffer(chunk, np.uint16, len(chunk) // 2), minlength=2**16)
        singles[chunk[-1]] += len(chunk) % 2
    table = pairs.reshape(256, 256)
    counts = singles + table.sum(axis=0) + table.sum(axis=1)
    return {byte: count for byte, count in enumerate(counts.tolist()) if count}


def _count_characters(texts: Iterable[str]) -> dict[str, int]:
    counts = np.zeros(0x110000, np.int64)
    for text in texts:
        found = np.bincount(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4"))
        counts[: len(found)] += found
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}


def _count_words(texts: Iterable[str]) -> Counter[str]:
    counts = Counter[str]()
    unfinished: list[str] = []  # A word may run on through several chunks.
    for text in texts:
        tail = "" if text[-1].isspace() else text.rsplit(maxsplit=1)[-1]
        if len(tail) < len(text):
            counts.update("".join([*unfinished, text[: len(text) - len(tail)]]).split())
            unfinished.clear()
        unfinished.append(tail)
    counts.update("".join(unfinished).split())
    return counts


def _count_lines(texts: Iterable[str]) -> Counter[str]:
    """Count the lines without their ends, which may be LF, CRLF or CR."""
    counts = Counter[str]()
    unfinished: list[str] = []
    after_return = False
    for chunk in texts:
        # A chunk may end between the two characters of a Windows line end.
        text = chunk.removeprefix("\n") if after_return else chunk
        after_return = chunk.endswith("\r")
        *lines, tail = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            counts.update(lines)
            unfinished.clear()
        unfinished.append(tail)
    if last := "".join(unfinished):
        counts[last] += 1
    return counts
