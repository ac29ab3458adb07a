"""The kind of score: probabilities, percentages, logits or log-probabilities."""

import re
from functools import partial

import numpy as np

from crossent.evaluate.predictions.decide.layout import Layout, names_of
from crossent.evaluate.predictions.request import Kind, Request
from crossent.evaluate.questions import Question, choice
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.names import listing, words
from crossent.evaluate.tables.table import Table, first_rows

SLACK = 1e-3
"""How far rounding may take a probability below 0 or above 1."""


def choose_kind(table: Table, layout: Layout, request: Request) -> Kind:
    """`logits` covers two kinds, and is a mistake for two others."""
    if request.kind or not request.logits:
        return request.kind or "probability"
    columns, said = layout.columns, set(words(layout.columns[0].name))
    says_logit = bool(said & {"logit", "logits", "odds", "logodds", "margin"})
    says_log = bool(said & {"log", "ln", "logp", "logprob", "logprobs", "logproba"})
    is_single, head = layout.positive is not None, first_rows(columns)

    def ask(finding: str, other: Kind) -> Question:
        return Question(
            f"{table.name}: in every row, {listing(names_of(columns))} {finding}",
            choice("if that is what they are", kind=other),
            choice(f"if they are {'log-odds' if is_single else 'logits'} after all", kind="logit"),
        )

    if not is_single:
        wholes: dict[Kind, int] = {"probability": 1, "percent": 100}
        finite = head[np.isfinite(head)]
        for kind, whole in wholes.items():
            if (finite % whole > 0).any() and table.always(columns, partial(_sums, whole=whole)):
                raise ask(f"sum to {whole}, as logits would not", kind)
        for base in (2, 10) if head.max() < 0 else ():
            if table.always(columns, partial(_are_logarithms, base=base)):
                raise _other_base(table, base)
    elif not says_logit:
        if table.always(columns, lambda x: ~(x > SLACK)):
            if said_base := re.search(r"log_?(2|10)(?!\d)", columns[0].name.lower()):
                raise _other_base(table, said_base[1])
            if says_log:
                return "log-probability"
            raise ask("is at most 0, as a log-probability is", "log-probability")
        if says_log:
            problem = f"{table.name}: {columns[0].name!r} is above 0 in some rows"
            raise Question(problem, choice("if it holds log-odds", kind="logit"))
        if table.always(columns, lambda x: ~(abs(x - 0.5) > 0.5 + SLACK)):
            raise ask("is from 0 to 1, as a probability is", "probability")
        if head.max() > 20 and table.always(columns, lambda x: ~(abs(x - 50) > 50)):
            raise ask("is from 0 to 100, as a percentage is", "percent")
    return "logit"


def _are_logarithms(rows: Floats, base: int) -> bool:
    return _sums(float(base) ** rows, 1, 1e-4)


def _other_base(table: Table, base: object) -> ValueError:
    return ValueError(f"{table.name} holds logarithms to base {base}; save natural ones")


def _sums(rows: Floats, whole: float, tolerance: float = 0.02) -> bool:
    return not ((rows < 0).any() or (abs(rows.sum(axis=1) / whole - 1) > tolerance).any())


def not_probabilities(where: str, layout: Layout, row: Floats, kind: Kind) -> Question:
    """Say what is wrong with a row, and offer only a kind that the first rows bear out."""
    names, head = listing(names_of(layout.columns)), first_rows(layout.columns)
    head = head[~np.isnan(head).any(axis=1)]
    whole = 100 if kind == "percent" else 1
    if kind == "log-probability":
        return Question(f"{where}: {row[0]:g} in {names} is above 0, so it is no log-probability")
    if (outside := row[abs(row / whole - 0.5) > 0.5 + SLACK]).size:
        problem = f"{where}: {outside[0]:g} in {names} is not a {kind.replace('cent', 'centage')}"
    else:
        problem = f"{where}: {names} sum to {row.sum():.6g}, which rounding does not explain"
    is_single = layout.positive is not None
    # A few values out of range, or many just beyond it, are damage and no other kind of score.
    is_usual = len(head) and np.mean(((head < -SLACK) | (head > 1.1)).any(axis=1)) > 0.1
    total = head[:1].sum()
    if total > 1.5 and abs(total - 100) > 2 and len(head) > 2 and _sums(head, total, 1e-6):
        return Question(f"{problem}. The first rows all sum to {total:g}: divide them by that")
    if kind == "percent" or not is_usual:
        fix = choice("to name one model's columns, with every class's", prob=...)
        return Question(problem, fix if layout.columns[1:] and not outside.size else None)
    could_be_percent = abs(head - 50).max() <= 50 if is_single else _sums(head, 100)
    percent = [choice("for percentages", kind="percent")] if could_be_percent else []
    if percent and (not is_single or head.max() > 10):
        return Question(problem, *percent)
    return Question(problem, choice("for logits or log-probabilities", logits=True), *percent)
