"""What the commands compute, as functions that print nothing.

Bad input raises `ValueError`. A name is imported when first used, so that no command waits for
another's dependencies.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "column_entropy": "columns",
    "count_entropy": "symbols",
    "explain_distribution": "steps",
    "explain_sigmoid": "steps",
    "explain_softmax": "steps",
    "file_entropy": "symbols",
    "read_documents": "language_model.reading.files",
    "score": "predictions.run",
    "score_documents": "language_model",
    "score_text": "language_model",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
