"""Options that the commands share."""

import math
import re
from enum import StrEnum
from typing import Annotated

import typer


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
