"""The options that say how to read the predictions."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["probability", "percent", "logit", "log-probability"]


@dataclass(frozen=True)
class Request:
    """Keyword arguments of `score`, which describes them."""

    label: str | None
    on: str | None
    in_order: bool
    subset: bool
    repeats: bool
    prob: list[str]
    logits: bool
    kind: Kind | None
    classes: list[str]
    positive: str | None
    predicted: str | None
    ignore: list[str]
    leave_out: list[str]
    weight: str | None
    by: str | None

    @property
    def is_logarithmic(self) -> bool:
        return self.kind in ("logit", "log-probability") if self.kind else self.logits
