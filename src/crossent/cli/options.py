"""Options that the commands share."""

import math
import re
from collections import Counter
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class Command(TyperCommand):
    """Refuses an option of one value that is given twice. Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            # Repeating a plain switch loses nothing, but `--header --no-header` would.
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_switch):
                names = " or ".join(option.opts + option.secondary_opts)
                raise ValueError(f"{names} is given {count} times, but takes one value")
        return super().parse_args(ctx, args)


class Unit(StrEnum):
    """A unit of information."""

    BITS = "bits"
    NATS = "nats"
    HARTLEYS = "hartleys"

    @property
    def base(self) -> float:
        """The base of the logarithm."""
        return {"bits": 2.0, "nats": math.e, "hartleys": 10.0}[self.value]


UnitOption = Annotated[Unit, typer.Option(help="The unit of information.", case_sensitive=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of the report.")]
EncodingOption = Annotated[str, typer.Option(metavar="NAME", help="The text's encoding.")]
SheetOption = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")]


def parse_numbers(text: str, option: str) -> list[float]:
    """Read a list as people type or paste it: `3,1,-3`, `[3 1 -inf]` or `1/3, 2/3`."""
    numbers = []
    for item in re.split(r"\s*,\s*|\s+", text.replace("\N{MINUS SIGN}", "-").strip("[]() ")):
        numerator, slash, denominator = item.partition("/")
        try:
            numbers.append(float(numerator) / float(denominator) if slash else float(item))
        except (ValueError, ZeroDivisionError):
            raise ValueError(
                f"{option} takes numbers separated by commas, and {item!r} is not a number"
            ) from None
    return numbers
