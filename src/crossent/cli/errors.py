"""A user's mistake gives one message, no traceback, and exit status 2."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from crossent.cli.render import printable


@contextmanager
def mistakes_as_messages() -> Iterator[None]:
    """Report bad input (`ValueError`), a bad path and a missing extra, then exit."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        print("error:", printable(message), file=sys.stderr)
        raise SystemExit(2) from None
