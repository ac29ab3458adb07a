"""Prints reports and JSON. Text from the user's files is never read as markup or terminal codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from crossent.evaluate.json_values import json_value


def printable(text: str) -> str:
    """Spell out control and invisible characters, so that a terminal cannot act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, length: int = 60) -> str:
    """Cut a long text to fit a cell."""
    return text if len(text) <= length else text[: length - 3] + "..."


def number(value: float) -> str:
    """Return a number with six decimals, or with an exponent where those would hide its value."""
    if value != 0 and not 1e-4 <= abs(value) < 1e9:
        return f"{value:.6e}"
    return f"{value + 0.0:.6f}"  # Adding 0 turns -0 into 0.


def print_line(text: str = "", style: str = "") -> None:
    """Print one line of a report."""
    _console().print(Text(printable(text), style), soft_wrap=True)


def print_heading(text: str) -> None:
    """Start a section of a report."""
    print_line()
    print_line(text, "bold")


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Print names and values in two columns."""
    facts = list(facts)
    width = max(len(name) for name, _ in facts)
    for name, value in facts:
        line = Text.assemble((printable(name).ljust(width + 2), "cyan"), printable(value))
        _console().print(line, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str = "<") -> None:
    """Print a table. `align` has `<` or `>` for each leading column; the rest align right."""
    table = Table(box=None, pad_edge=False, header_style="cyan")
    for title, side in zip(header, align.ljust(len(header), ">"), strict=True):
        table.add_column(
            Text(printable(title)), justify="left" if side == "<" else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table)


def print_note(text: str) -> None:
    """Tell the user something that is not part of the result."""
    print("note:", printable(text), file=sys.stderr)


def print_json(result: Any, **leading: Any) -> None:
    """Print a dataclass or a dict as one JSON object, after the `leading` keys."""
    print(json.dumps(json_value(leading) | json_value(result), indent=2, allow_nan=False))


def _console() -> Console:
    # A pipe has no width, and a table that is folded to fit one is hard to search.
    return Console(width=None if sys.stdout.isatty() else 10_000)
