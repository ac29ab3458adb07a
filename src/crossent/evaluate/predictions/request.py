"""The options of one scoring run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """The keyword arguments of `score`, which describes them."""

    label: str | None
    on: str | None
    in_order: bool
    prob: Sequence[str]
    logits: bool
    classes: Sequence[str]
    positive: str | None
    ignore: Sequence[str]
    by: str | None
    worst: int
    calibration: bool
