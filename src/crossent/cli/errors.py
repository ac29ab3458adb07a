"""Reports a user's mistake as one message and exit status 2, without a traceback.

The choices of a `QuestionError` are spelled here as the flags that the user should add.
"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crossent.cli.render import printable
from crossent.evaluate.questions import QuestionError

# A message shows these for a value that the user must fill in. Any other is a column.
_PLACEHOLDERS = {
    "against": "FILE",
    "classes": "A,B,C",
    "encoding": "NAME",
    "labels": "FILE",
    "positive": "CLASS",
    "prob": "COL ...",
}


@contextmanager
def mistakes_as_messages() -> Iterator[None]:
    """Report bad input (`ValueError`), a bad path and a missing extra, then exit."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        message = error.message(as_flags) if isinstance(error, QuestionError) else str(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        print("error:", printable(message), file=sys.stderr)
        raise SystemExit(2) from None


def as_flags(options: dict[str, Any]) -> str:
    """Return keyword arguments as the flags that would be typed in a shell."""
    return " ".join(word for key, value in options.items() for word in _words(key, value))


def _words(key: str, value: Any) -> list[str]:
    flag = ("--no-" if value is False else "--") + key.replace("_", "-")
    if isinstance(value, bool):
        return [flag]
    if value is ...:
        return [flag, _PLACEHOLDERS.get(key, "COL")]
    values = value if isinstance(value, list) else [str(value)]
    if key == "classes":
        return [flag, shlex.quote(",".join(values))]
    # `--prob` takes several names at once, unless one would look like a flag.
    if key == "prob" and not any(name.startswith("-") for name in values):
        names = list(map(shlex.quote, values))
        return [flag, *(names if len(names) <= 30 else [*names[:3], "...", names[-1]])]
    return [word for name in values for word in (flag, shlex.quote(name))]
