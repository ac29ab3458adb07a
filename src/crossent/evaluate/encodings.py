"""Text encodings. The user names any encoding other than UTF-8, and it is never guessed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crossent.evaluate.questions import QuestionError, choice


def reading_codec(encoding: str) -> str:
    """Return the codec that reads `encoding`. For UTF-8, it drops a byte-order mark."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # This also refuses codecs such as "hex".
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding that Python knows") from None
    name = codecs.lookup(encoding).name
    return "utf-8-sig" if name == "utf-8" else name


def has_byte_order_mark(path: Path) -> bool:
    """Whether a file starts with the byte-order mark of UTF-8."""
    with path.open("rb") as file:
        return file.read(3) == codecs.BOM_UTF8


@contextmanager
def decoding(name: str, encoding: str) -> Iterator[None]:
    """Turn a decoding error inside the block into a question about the encoding."""
    try:
        yield
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"{error.reason}, 0x{error.object[error.start : error.end].hex()}"
        raise QuestionError(
            f"{name} cannot be decoded as {encoding} ({cause})",
            choice("to name its encoding, such as cp1252, utf-16 or gb18030", encoding=...),
        ) from None
