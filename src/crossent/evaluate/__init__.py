"""What the commands compute, as functions that print nothing.

| Command            | Functions                                                    |
|--------------------|--------------------------------------------------------------|
| `crossent explain` | `explain_softmax`, `explain_sigmoid`, `explain_distribution` |
| `crossent score`   | `score`                                                      |
| `crossent entropy` | `count_entropy`, `file_entropy`, `column_entropy`            |
| `crossent lm`      | `score_text`, `score_documents`, `read_documents`            |

Results are dataclasses with the fields of the command's JSON. They are in nats, unless a function
takes `base` and is given another. Bad input raises `ValueError`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "column_entropy",
    "count_entropy",
    "explain_distribution",
    "explain_sigmoid",
    "explain_softmax",
    "file_entropy",
    "read_documents",
    "score",
    "score_documents",
    "score_text",
]

# Type checkers and editors see ordinary imports. At run time each function is imported when it is
# first used, so that no command waits for another's dependencies.
if TYPE_CHECKING:
    from crossent.evaluate.columns import column_entropy
    from crossent.evaluate.language_model.reading.files import read_documents
    from crossent.evaluate.language_model.run import score_documents, score_text
    from crossent.evaluate.predictions.run import score
    from crossent.evaluate.steps import explain_distribution, explain_sigmoid, explain_softmax
    from crossent.evaluate.symbols import count_entropy, file_entropy
else:
    _MODULES = {
        "column_entropy": "columns",
        "count_entropy": "symbols",
        "explain_distribution": "steps",
        "explain_sigmoid": "steps",
        "explain_softmax": "steps",
        "file_entropy": "symbols",
        "read_documents": "language_model.reading.files",
        "score": "predictions.run",
        "score_documents": "language_model.run",
        "score_text": "language_model.run",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        """List the functions for `help` and for completion in a shell."""
        return list(__all__)
