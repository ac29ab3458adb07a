"""The one place where tables and options become a reading."""

from dataclasses import dataclass

from crossent.evaluate.predictions.decide.kinds import choose_kind
from crossent.evaluate.predictions.decide.labels import Labels
from crossent.evaluate.predictions.decide.layout import Layout
from crossent.evaluate.predictions.decide.matching import choose_layout
from crossent.evaluate.predictions.decide.multi_label import multi_label_layout
from crossent.evaluate.predictions.decide.pairing import Pairing, pair_rows
from crossent.evaluate.predictions.decide.single_column import single_column_layout
from crossent.evaluate.predictions.request import Request, ScoreKind
from crossent.evaluate.tables.names import is_id, is_row_number
from crossent.evaluate.tables.table import Column, Table

_MOST_CLASSES = 10**6


@dataclass(frozen=True)
class Reading:
    """What the columns of one model's predictions mean."""

    table: Table
    labels: Labels
    pairing: Pairing
    layout: Layout
    kind: ScoreKind
    predicted: Column | None
    """Names in each row the class whose score the layout's one column holds."""
    correct: Column | None
    """Or says whether that class is the label."""
    weight: Column | None
    group: Column | None
    id: Column | None
    unused: list[Column]
    copy: Column | None = None
    """The labels again, in a second model's file, where they must be the same."""


def decide(table: Table, labels: Labels, request: Request) -> Reading:
    """Read `table` as predictions of `labels`. `doubts.py` checks the result against the rest."""

    def in_either(name: str | None) -> Column | None:
        if name is None:
            return None
        return table.find(name) or labels.table.find(name) or table.column(name)

    weight, group = in_either(request.weight), in_either(request.by)
    predicted, correct = in_either(request.predicted), in_either(request.correct)
    left_out = [t.find(name) for name in request.leave_out for t in (table, labels.table)]
    taken = [
        column for column in (*labels.columns, weight, predicted, correct, *left_out) if column
    ]

    scores = [c for c in table.columns if c.numbers is not None and c not in taken]
    room = sum(c.width for c in scores if c.has_fractions or not is_id(c.name))
    values = labels.values(request, _MOST_CLASSES if request.kind == "true-class" else max(room, 2))
    pairing = Pairing()
    if labels.table is not table:
        pairing = pair_rows(table, labels.table, taken, values, request)

    # A second model's file may repeat the labels; a Kaggle submission has predictions there.
    copies = [
        copy
        for label in labels.columns
        if (copy := table.find(label.name)) and copy.name not in request.prob
        if label.has_fractions == copy.has_fractions and not labels.are_distributions
        if table.has_header and len(scores) > 1
    ]
    free = [c for c in table.columns if c not in (*taken, group, pairing.key)]
    if request.multi_label:
        layout = multi_label_layout(table, labels, request)
    else:
        layout = choose_layout(table, [c for c in free if c not in copies], values, request)
    if sum(column.width for column in layout.columns) == 1:
        layout = single_column_layout(table, layout.columns[0], labels, values, request)
    elif predicted or correct or request.kind == "true-class":
        raise ValueError(f"{table.name} has every class's score, but the options are for one a row")
    unused = [column for column in free if column not in layout.columns]
    ids = [c for c in unused if is_id(c.name) and any(c.texts)]
    id_column = pairing.key or min(ids, key=lambda column: is_row_number(column.name), default=None)
    kind = choose_kind(table, layout, request)
    return Reading(
        table, labels, pairing, layout, kind, predicted, correct, weight, group, id_column, unused
    )
