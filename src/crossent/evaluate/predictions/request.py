"""The user's options that say how a table of predictions is to be read."""

from dataclasses import dataclass
from typing import Literal

ScoreKind = Literal["probability", "percent", "logit", "log-probability", "true-class"]
"""What the scores are. "true-class" is one column with the probability of each row's own label."""


@dataclass(frozen=True)
class Request:
    """The keyword arguments of `score` that `decide/` needs, with every name turned into text.

    The docstring of `score` describes each of them. An option that the user left out is `None`,
    `False` or an empty list, and `decide/` then works it out from the table.
    """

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
    follows_numbers: bool = False
    """For another model: whether the first has shown that `classes` follow the columns' numbers."""

    @property
    def is_logarithmic(self) -> bool:
        """Whether the user says that the scores are logits or log-probabilities."""
        if self.kind in (None, "true-class"):
            return self.logits
        return self.kind in ("logit", "log-probability")

    @property
    def names_scored_class(self) -> bool:
        """Whether an option says which class a single column of scores belongs to."""
        return bool(self.positive or self.predicted or self.correct or self.kind == "true-class")
