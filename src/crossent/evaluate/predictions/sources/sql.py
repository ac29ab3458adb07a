"""Pieces of SQL. Text from users reaches a query only through `literal`."""

import glob
from pathlib import Path


def literal(text: str) -> str:
    """Quote a string. Bound parameters would do too, but binding one imports pandas (0.5 s)."""
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character")
    return "'" + text.replace("'", "''") + "'"


def file_literal(path: Path) -> str:
    """Quote a path so that DuckDB takes it for neither a pattern nor an address."""
    return literal(glob.escape(str(path.absolute())))


def text_to_number(text: str) -> str:
    """Parse text as a spreadsheet may have written it (`0,25`, `25%`); NULL if it is no number."""
    plain = f"translate({text}, ',\N{MINUS SIGN}\N{NO-BREAK SPACE}', '.- ')"
    plain = rf"regexp_replace({plain}, '\s*%\s*$', 'e-2')"
    # COALESCE is lazy, so ordinary numbers cost one cast. That holds only while `plain` stands
    # once in it: DuckDB computes a repeated expression for every row, 10 times slower.
    return f"coalesce(TRY_CAST({text} AS DOUBLE), TRY_CAST({plain} AS DOUBLE))"


def text_to_list(text: str) -> str:
    """Parse a list as JSON and Python write it, or as NumPy does, without commas."""
    commas = rf"regexp_replace({text}, '([0-9.f])\s+([-0-9i])', '\1,\2', 'g')"
    return f"TRY_CAST(CASE WHEN contains({text}, ',') THEN {text} ELSE {commas} END AS DOUBLE[])"
