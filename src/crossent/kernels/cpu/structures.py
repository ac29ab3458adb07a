"""C structures in recorded code."""

import ctypes
from typing import Any

from crossent.kernels.cpu.vectors import Value


def structure(**fields: Any) -> Any:
    """A `ctypes.Structure` with these fields, in order."""
    return type("Structure", (ctypes.Structure,), {"_fields_": [*fields.items()]})


class StructFields:
    """The addresses of the fields of a structure at some address."""

    def __init__(self, layout: Any, address: Value) -> None:
        self._layout, self._address = layout, address

    def __getattr__(self, name: str) -> Value:
        address: Value = self._address + getattr(self._layout, name).offset
        return address
