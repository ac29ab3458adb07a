"""The kind of score: probabilities, percentages, logits or log-probabilities."""

import re
from functools import partial

import numpy as np

from crossent.evaluate.predictions.decide.layout import Layout, names_of
from crossent.evaluate.predictions.request import Request, ScoreKind
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.names import quoted_list, words
from crossent.evaluate.tables.table import Table, first_rows

RANGE_TOLERANCE = 1e-3
"""How far rounding may take a probability below 0 or above 1."""


def choose_kind(table: Table, layout: Layout, request: Request) -> ScoreKind:
    """`logits` covers two kinds, and is a mistake for two others."""
    if layout.is_true_class:
        return "log-probability" if request.logits else "probability"
    if request.kind or not request.logits:
        return request.kind or "probability"
    columns, said = layout.columns, set(words(layout.columns[0].name))
    says_logit = bool(said & {"logit", "logits", "odds", "logodds", "margin"})
    says_log = bool(said & {"log", "ln", "logp", "logprob", "logprobs", "logproba"})
    is_single, head = layout.positive is not None or layout.is_multi_label, first_rows(columns)

    def ask(finding: str, other: ScoreKind) -> QuestionError:
        return QuestionError(
            f"{table.name}: in every row, {quoted_list(names_of(columns))} {finding}",
            choice("if that is what they are", kind=other),
            choice(f"if they are {'log-odds' if is_single else 'logits'} after all", kind="logit"),
        )

    if not is_single:
        wholes: dict[ScoreKind, int] = {"probability": 1, "percent": 100}
        finite = head[np.isfinite(head)]
        for kind, whole in wholes.items():
            if (finite % whole > 0).any() and table.all_rows_satisfy(
                columns, partial(rows_sum_to, whole=whole)
            ):
                raise ask(f"sum to {whole}, as logits would not", kind)
        for base in (2, 10) if head.max() < 0 else ():
            if table.all_rows_satisfy(columns, partial(_are_logarithms, base=base)):
                raise _other_base(table, base)
    elif not says_logit:
        if table.all_rows_satisfy(columns, lambda x: ~(x > RANGE_TOLERANCE)):
            if said_base := re.search(r"log_?(2|10)(?!\d)", columns[0].name.lower()):
                raise _other_base(table, said_base[1])
            if says_log:
                return "log-probability"
            raise ask("is at most 0, as a log-probability is", "log-probability")
        if says_log:
            problem = f"{table.name}: {columns[0].name!r} is above 0 in some rows"
            raise QuestionError(problem, choice("if it holds log-odds", kind="logit"))
        if table.all_rows_satisfy(columns, lambda x: ~(abs(x - 0.5) > 0.5 + RANGE_TOLERANCE)):
            raise ask("is from 0 to 1, as a probability is", "probability")
        if head.max() > 20 and table.all_rows_satisfy(columns, lambda x: ~(abs(x - 50) > 50)):
            raise ask("is from 0 to 100, as a percentage is", "percent")
    return "logit"


def _are_logarithms(rows: Floats, base: int) -> bool:
    return rows_sum_to(float(base) ** rows, 1, 1e-4)


def _other_base(table: Table, base: object) -> ValueError:
    return ValueError(f"{table.name} holds logarithms to base {base}; save natural ones")


def rows_sum_to(rows: Floats, whole: float, tolerance: float = 0.02) -> bool:
    return not ((rows < 0).any() or (abs(rows.sum(axis=1) / whole - 1) > tolerance).any())
