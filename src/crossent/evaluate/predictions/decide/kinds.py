"""Decides whether the scores are probabilities, percentages, logits or log-probabilities.

Scores are probabilities unless an option says otherwise, and scoring refuses any that cannot be.
But all numbers are valid as logits, so a mistaken `--logits` would go unnoticed. This module
therefore asks when scores that are said to be logits look like something else.
"""

import re
from functools import partial

import numpy as np

from crossent.evaluate.predictions.decide.layout import Layout, names_of
from crossent.evaluate.predictions.request import Request, ScoreKind
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.column import Column, first_rows
from crossent.evaluate.tables.names import quoted_list, words
from crossent.evaluate.tables.table import Table

_LOGIT_WORDS = {"logit", "logits", "odds", "logodds", "margin"}
_LOGARITHM_WORDS = {"log", "ln", "logp", "logprob", "logprobs", "logproba"}

RANGE_TOLERANCE = 1e-3
"""How far rounding may take a probability below 0 or above 1."""


def choose_kind(table: Table, layout: Layout, request: Request) -> ScoreKind:
    """Return what the scores are. The user's `kind` is never questioned, but `logits` may be."""
    if layout.is_true_class:
        return "log-probability" if request.logits else "probability"
    if request.kind or not request.logits:
        return request.kind or "probability"
    if layout.positive is not None or layout.is_multi_label:
        return _log_odds_or_log_probability(table, layout.columns)
    # Over all classes, log-probabilities are logits too, so the two need not be told apart.
    _check_logits(table, layout.columns)
    return "logit"


def _check_logits(table: Table, columns: list[Column]) -> None:
    """Raise an error if the logits of all classes are probabilities, or logs to another base."""
    head = first_rows(columns)
    finite = head[np.isfinite(head)]
    totals: dict[ScoreKind, int] = {"probability": 1, "percent": 100}
    for kind, total in totals.items():
        is_one_hot = not (finite % total > 0).any()
        if not is_one_hot and table.all_rows_satisfy(columns, partial(rows_sum_to, total=total)):
            raise _which_kind(
                table, columns, f"sum to {total}, as logits would not", kind, "logits"
            )
    if head.max() < 0:
        for base in 2, 10:
            if table.all_rows_satisfy(columns, partial(_are_logarithms, base=base)):
                raise _other_base(table, base)


def _log_odds_or_log_probability(table: Table, columns: list[Column]) -> ScoreKind:
    """Return which of the two the scores of yes-or-no questions are, by their name and range."""
    name = columns[0].name
    if _LOGIT_WORDS & set(words(name)):
        return "logit"
    is_named_logarithm = bool(_LOGARITHM_WORDS & set(words(name)))

    def all_within(low: float, high: float) -> bool:
        # Written with `~` so that NaN passes. Scoring reports it later, with its row.
        return table.all_rows_satisfy(columns, lambda x: ~((x < low) | (x > high)))

    if all_within(-np.inf, RANGE_TOLERANCE):
        if base := re.search(r"log_?(2|10)(?!\d)", name.lower()):
            raise _other_base(table, base[1])
        if is_named_logarithm:
            return "log-probability"
        raise _which_kind(
            table, columns, "is at most 0, as a log-probability is", "log-probability"
        )
    if is_named_logarithm:
        problem = f"{table.name}: {name!r} is above 0 in some rows"
        raise QuestionError(problem, choice("if it holds log-odds", kind="logit"))
    if all_within(-RANGE_TOLERANCE, 1 + RANGE_TOLERANCE):
        raise _which_kind(table, columns, "is from 0 to 1, as a probability is", "probability")
    # Log-odds above 20 are rare, as they claim a chance of error below one in 400 million.
    if first_rows(columns).max() > 20 and all_within(0, 100):
        raise _which_kind(table, columns, "is from 0 to 100, as a percentage is", "percent")
    return "logit"


def _which_kind(
    table: Table, columns: list[Column], finding: str, likely: ScoreKind, noun: str = "log-odds"
) -> QuestionError:
    """Return the question for scores that look `likely`. `noun` is what they were said to be."""
    return QuestionError(
        f"{table.name}: in every row, {quoted_list(names_of(columns))} {finding}",
        choice("if that is what they are", kind=likely),
        choice(f"if they are {noun} after all", kind="logit"),
    )


def _are_logarithms(rows: Floats, base: int) -> bool:
    return rows_sum_to(float(base) ** rows, 1, 1e-4)


def _other_base(table: Table, base: object) -> ValueError:
    return ValueError(f"{table.name} holds logarithms to base {base}; save natural ones")


def rows_sum_to(rows: Floats, total: float, tolerance: float = 0.02) -> bool:
    """Whether no value is negative, and each row sums to `total` within a relative tolerance."""
    return not ((rows < 0).any() or (abs(rows.sum(axis=1) / total - 1) > tolerance).any())
