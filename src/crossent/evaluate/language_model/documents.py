"""Documents from a plain text or JSON Lines file."""

import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from crossent.evaluate.encodings import decoding, reading_codec
from crossent.evaluate.language_model.records import Document, as_document

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_documents(
    source: str | os.PathLike[str] | BinaryIO,
    *,
    format: str | None = None,
    field: str | None = None,
    encoding: str = "utf-8",
) -> list[Document]:
    """A text file as one document, line ends as they are, or a document for each JSON line.

    `format` is "text" or "jsonl". By default a `field` or the file's suffix means JSON Lines.
    """
    if format not in (None, "text", "jsonl"):
        raise ValueError(f'format must be "text" or "jsonl"; got {format!r}')
    if format == "text" and field is not None:
        raise ValueError("--field is for JSON Lines, but --format is text")
    codec = reading_codec(encoding)
    if isinstance(source, str | os.PathLike):
        name, content = os.fspath(source), Path(source).read_bytes()
    else:
        name, content = "the input", source.read()
    with decoding(name, encoding):
        text = content.decode(codec)
    looks_like_json = field is not None or name.lower().endswith(_JSON_SUFFIXES)
    if format == "text" or (format is None and not looks_like_json):
        return [text]
    # Not `splitlines`: JSON strings may hold other line separators, such as U+2028, unescaped.
    lines = enumerate(re.split(r"\r\n?|\n", text), start=1)
    places = ((f"{name}, line {number}", line) for number, line in lines if line.strip())
    return [as_document(_parsed(line, place), place, field) for place, line in places]


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{place} is not JSON ({getattr(error, 'msg', error)}); JSON Lines has one object a "
            "line, and --format text reads a file as it is"
        ) from None
