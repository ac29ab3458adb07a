"""Checksums, which tell a resumed run that its model and input are still the same."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

_DIGITS = 16


def digest(value: Any) -> str:
    """Return a short checksum of anything that JSON can hold, or of dataclasses of such values."""
    text = json.dumps(value, default=_stand_in)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stand_in(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)
