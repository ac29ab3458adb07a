"""Parses JSON one value at a time. Each is yielded as its line number, its text and its value."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_CHUNK = 1 << 16
_SPACE = re.compile(r"\s*")
# A value that is cut short fails within this many characters of the end, unless in a string.
_LONGEST_LITERAL = 16


def json_lines(text: TextIO, name: str) -> Iterator[tuple[int, str, Any]]:
    """Yield the value on each line, or an error in its place if the line is not JSON."""
    for number, line in enumerate(text, start=1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = _not_json(name, number, error)
            yield number, line, value


def json_values(text: TextIO, name: str) -> Iterator[tuple[int, str, Any]]:
    """Yield the items of an array, or objects that each take several lines."""
    decoder = json.JSONDecoder()
    chunk, at = "", 0  # `chunk[at:]` has been read but not yet parsed.
    line, in_array = 1, False
    while True:
        if at == len(chunk):
            chunk, at = text.read(_CHUNK), 0
            if not chunk:
                break
        if chunk[at].isspace():
            end = _SPACE.match(chunk, at).end()  # type: ignore[union-attr]
        elif chunk[at] in (",]" if in_array else "["):
            in_array, end = chunk[at] != "]", at + 1
        else:
            try:
                value, end = decoder.raw_decode(chunk, at)
            except (ValueError, RecursionError) as error:
                if _is_cut(error, chunk) and (more := text.read(max(_CHUNK, len(chunk) - at))):
                    chunk, at = chunk[at:] + more, 0
                    continue
                raise _not_json(name, line, error) from None
            yield line, chunk[at:end], value
        line, at = line + chunk.count("\n", at, end), end
    if in_array:
        raise ValueError(f"{name}, line {line}: the file ends inside a JSON array")


def _is_cut(error: Exception, chunk: str) -> bool:
    """Whether a parse failed only because the chunk ends inside the value."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos > len(chunk) - _LONGEST_LITERAL or error.msg.startswith("Unterminated string")


def _not_json(name: str, line: int, error: Exception) -> ValueError:
    return ValueError(
        f"{name}, line {line} is not JSON ({getattr(error, 'msg', error)}); JSON Lines has one "
        "object a line, and --format text reads a file as it is"
    )
