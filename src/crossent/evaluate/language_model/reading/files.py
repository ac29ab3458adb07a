"""Reads files and folders as one stream of records."""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from crossent.evaluate.encodings import reading_codec
from crossent.evaluate.language_model.documents import Document
from crossent.evaluate.language_model.reading.formats import FORMATS, FileReader, ReadOptions
from crossent.evaluate.language_model.reading.records import Record, as_record

Source = str | os.PathLike[str] | BinaryIO
"""A file, a folder, `-` for standard input, or an open file."""


class _InputFile(NamedTuple):
    """A file to read: a path, `-` for standard input, or an open stream."""

    source: str | BinaryIO
    partitions: dict[str, str]
    """The fields that its folders give, such as `lang=en`."""

    @property
    def path(self) -> str | None:
        return self.source if isinstance(self.source, str) and self.source != "-" else None


def read_documents(
    source: Source,
    *,
    format: str | None = None,
    field: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> list[Document]:
    """Read all the documents of a file or folder, as `crossent lm` does.

    Args:
        source: A file, a folder, or a stream that is open for reading bytes.
        format: "text", "jsonl" or "csv". By default it is told from the content and the name.
        field: The one field or column to read, as a text or as a chat's messages.
        encoding: The encoding of text files.
        sheet: The sheet to read from a workbook.

    Returns:
        A list of documents for `score_text`: strings, and `Completion`, `Question` and `Chat`
        objects. A plain text file is one string, with its line ends as they are.

    Raises:
        ValueError: If a record is not a document. The message names its file and line.
        OSError: If a file cannot be opened.

    Example:
        >>> import io
        >>> from crossent.evaluate import read_documents
        >>> read_documents(io.BytesIO(b'{"text": "one"}\\n{"text": "two"}'))
        ['one', 'two']
    """
    documents = []
    for record in read_records([source], ReadOptions(format, field, encoding, sheet)):
        if isinstance(record.content, ValueError):
            raise record.content
        documents.append(cast(Document, record.content))
    return documents


def read_records(
    sources: Sequence[Source],
    options: ReadOptions,
    *,
    keep: Sequence[str] = (),
    results: Collection[Path] = (),
) -> Iterator[Record]:
    """Check the options and find the files now, and read them as records are asked for.

    `results` are the paths that the run writes, which are left out of a folder's files.
    """
    format, field, encoding, _ = options
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    if format == "text" and field is not None:
        raise ValueError("--field is for JSON Lines and tables, but --format is text")
    reading_codec(encoding)  # This refuses an unknown encoding now.
    written = {path.resolve() for path in results}
    files = [file for source in sources for file in _files_in(source, written)]
    real_paths = Counter(os.path.realpath(file.path) for file in files if file.path)
    for path, count in real_paths.most_common(1):
        if count > 1:
            raise ValueError(f"{path} is given twice")
    sizes = [_size(file) for file in files]
    total = None if None in sizes else sum(filter(None, sizes))

    def records() -> Iterator[Record]:
        done = 0
        for file, size in zip(files, sizes, strict=True):
            for record in _read(file, options, keep):
                share = (done + (record.share or 0) * (size or 0)) / total if total else None
                yield record._replace(share=share)
            done += size or 0

    return records()


def _files_in(source: Source, written: set[Path]) -> list[_InputFile]:
    # This is imported here, because Arrow would slow the start of every command.
    from crossent.evaluate.tables.stacking import files_at

    if not isinstance(source, str | os.PathLike):
        return [_InputFile(source, {})]
    if source == "-" or not os.path.isdir(source):
        return [_InputFile(os.fspath(source), {})]
    found = [
        _InputFile(path, partitions)
        for path, partitions in files_at(os.fspath(source))
        if not any(map(Path(path).resolve().is_relative_to, written))
    ]
    if not found:
        raise ValueError(f"the folder {source} has no files to score")
    return found


def _size(file: _InputFile) -> int | None:
    """Return a file's size, or `None` for a pipe. A missing file raises now, before any work."""
    if file.path is None:
        return None
    size = os.stat(file.path).st_size
    return size if os.path.isfile(file.path) else None


def _read(file: _InputFile, options: ReadOptions, keep: Sequence[str]) -> Iterator[Record]:
    """Yield the records of one file. If it is damaged, all of its rest is one bad record."""
    name, line = file.path or "-", 0
    stream = sys.stdin.buffer if file.source == "-" else cast(BinaryIO, file.source)
    with open(file.path, "rb") if file.path else nullcontext(stream) as raw:
        reader = FileReader(raw, file.path, options)
        try:
            for line, place, value in reader.values():
                if file.partitions and isinstance(value, str):
                    value = {options.field or "text": value}
                row = file.partitions | value if isinstance(value, dict) else value
                record = as_record(row, name, line, place, options.field, keep)
                yield record._replace(share=reader.share())
        except ValueError as error:
            yield Record(name, line + 1, reader.name, error, share=1.0)
