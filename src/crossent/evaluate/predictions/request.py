"""The options that say how to read the predictions."""

from dataclasses import dataclass
from typing import Literal

ScoreKind = Literal["probability", "percent", "logit", "log-probability", "true-class"]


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
    kind: ScoreKind | None
    classes: list[str]
    positive: str | None
    predicted: str | None
    correct: str | None
    class_column: str | None
    multi_label: bool
    ignore: list[str]
    leave_out: list[str]
    weight: str | None
    by: str | None

    @property
    def is_logarithmic(self) -> bool:
        if self.kind in (None, "true-class"):
            return self.logits
        return self.kind in ("logit", "log-probability")

    @property
    def names_scored_class(self) -> bool:
        """Whether an option settles which class a lone column speaks of."""
        return bool(self.positive or self.predicted or self.correct or self.kind == "true-class")
