"""`crossent entropy`: the entropy of counts, or of a file's symbols."""

import math
import sys
from enum import StrEnum
from typing import Annotated

import typer

from crossent.cli.options import (
    EncodingOption,
    JsonOption,
    SheetOption,
    Unit,
    UnitOption,
    parse_numbers,
)
from crossent.cli.progress import progress_bar
from crossent.cli.render import (
    number,
    print_facts,
    print_heading,
    print_json,
    print_table,
    shorten,
)
from crossent.evaluate.symbols import (
    Symbol,
    SymbolEntropy,
    count_entropy,
    file_entropy,
)


class SymbolChoice(StrEnum):
    """The values of `--by`."""

    BYTE = "byte"
    CHAR = "char"
    WORD = "word"
    LINE = "line"


def entropy(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="A file; - or none for standard input.")
    ] = None,
    by: Annotated[
        SymbolChoice | None,
        typer.Option(help="What a symbol is; a byte by default.", case_sensitive=False),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Count a table's column; repeat it for joint entropy."),
    ] = None,
    given: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="A known column: conditional entropy, mutual information."
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not unpack a gzip file.")] = False,
    counts: Annotated[
        str | None, typer.Option(metavar="LIST", help="Counts in place of a file, such as 3,2,2,1.")
    ] = None,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    top: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many common and rare symbols to list.")
    ] = 5,
    unit: UnitOption = Unit.BITS,
    as_json: JsonOption = False,
) -> None:
    """Measure the entropy of a file, or of counts."""
    if given is not None and not column:
        raise ValueError("--given needs --column, for the column that it tells about")
    if sheet is not None and not column:
        raise ValueError("--sheet needs --column, for the column of that sheet to count")
    if column and by is not None:
        raise ValueError("give --column or --by, not both: a column's symbols are its cells")
    if counts is not None:
        if file is not None or column:
            raise ValueError("give a file or --counts, not both")
        kind = "symbol"
        result = count_entropy(parse_numbers(counts, "--counts"), top=top, base=unit.base)
    elif file is None and sys.stdin.isatty():
        raise ValueError("give a file, --counts 3,2,2,1, or text on standard input")
    elif column:
        from crossent.evaluate.columns import column_entropy

        kind = "row" if len(column) > 1 else "cell"
        with progress_bar("Counting") as progress:
            result = column_entropy(
                file or "-",
                column,
                given=given or (),
                encoding=encoding,
                sheet=sheet,
                top=top,
                base=unit.base,
                progress=progress,
            )
    else:
        kind = by = by or SymbolChoice.BYTE
        source = sys.stdin.buffer if file is None or file == "-" else file
        with progress_bar("Counting") as progress:
            result = file_entropy(
                source,
                by.value,
                raw=raw,
                encoding=encoding,
                top=top,
                base=unit.base,
                progress=progress,
            )

    if as_json:
        print_json(result, unit=unit, by=kind)
    else:
        _print_report(result, kind, given, unit)


def _print_report(result: SymbolEntropy, kind: str, given: str | None, unit: Unit) -> None:
    noun = "character" if kind == "char" else kind
    size_in_bytes = math.ceil(round(result.total * math.log2(unit.base) / 8, 6))
    figures = {
        "entropy": result.entropy,
        f"given {given}": result.conditional_entropy,
        "mutual information": result.mutual_information,
    }
    print_facts(
        [
            *((k, f"{number(x)} {unit} a {noun}") for k, x in figures.items() if x is not None),
            (
                "maximum",
                f"{number(result.maximum)} {unit}, for {result.distinct:,} distinct {noun}s",
            ),
            (f"{noun}s", f"{result.symbols:,}"),
            ("total", f"{result.total:,.1f} {unit} ({size_in_bytes:,} bytes)"),
        ]
    )
    sections = {
        "Least informative": result.least_informative,
        "Most informative": result.most_informative,
    }
    if result.distinct == len(result.least_informative):
        sections = {"From least to most informative": result.least_informative}
    for title, symbols in sections.items():
        if symbols:
            print_heading(title)
            rows = [
                [
                    _symbol_text(item, kind),
                    f"{item.count:,}",
                    *map(number, (item.probability, item.information)),
                ]
                for item in symbols
            ]
            print_table([noun, "count", "probability", unit], rows)


def _symbol_text(item: Symbol, kind: str) -> str:
    if isinstance(item.symbol, tuple):
        return ", ".join(repr(shorten(cell)) for cell in item.symbol)
    if isinstance(item.symbol, str):
        return repr(shorten(item.symbol))
    if kind != "byte":
        return str(item.symbol)
    return f"0x{item.symbol:02x}" + (f" {chr(item.symbol)!r}" if item.symbol < 128 else "")
