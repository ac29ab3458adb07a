"""The `Reading`, which records what a table's columns mean, and the function that builds it."""

from dataclasses import dataclass, replace

from crossent.evaluate.predictions.decide.kinds import choose_kind
from crossent.evaluate.predictions.decide.labels import Labels
from crossent.evaluate.predictions.decide.layout import Layout
from crossent.evaluate.predictions.decide.matching import choose_layout
from crossent.evaluate.predictions.decide.multi_label import multi_label_layout
from crossent.evaluate.predictions.decide.pairing import Pairing, pair_rows
from crossent.evaluate.predictions.decide.single_column import single_column_layout
from crossent.evaluate.predictions.request import Request, ScoreKind
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import is_id, is_row_number, quoted_list
from crossent.evaluate.tables.table import Table

_MOST_CLASSES = 10**6


@dataclass(frozen=True)
class Reading:
    """One interpretation of one model's table. It is all that `scoring/` needs to know."""

    table: Table
    labels: Labels
    pairing: Pairing
    """Which row of the labels belongs to each row of `table`."""
    layout: Layout
    kind: ScoreKind
    predicted: Column | None
    """For a single column of scores: a column that names, in each row, the class that is scored."""
    correct: Column | None
    """In place of `predicted`: a column that says whether the scored class is the label."""
    weight: Column | None
    group: Column | None
    id: Column | None
    unused: list[Column]
    """The columns of `table` that play no part. They may still hint at another reading."""
    label_copy: Column | None = None
    """In another model's file, a column that repeats the labels, and so must agree with them."""


def decide(table: Table, labels: Labels, request: Request) -> Reading:
    """Return the likeliest reading of `table` as predictions of `labels`.

    The caller should then pass it to `ambiguity.ask_if_ambiguous`.

    Raises:
        QuestionError: If no reading fits, or several fit equally well.
    """

    def in_either_table(name: str | None) -> Column | None:
        if name is None:
            return None
        return table.find(name) or labels.table.find(name) or table.column(name)

    weight, group = in_either_table(request.weight), in_either_table(request.by)
    predicted, correct = in_either_table(request.predicted), in_either_table(request.correct)
    left_out = [t.find(name) for name in request.leave_out for t in (table, labels.table)]
    # These columns have a role already, so they can be neither scores nor ids.
    taken = [c for c in (*labels.columns, weight, predicted, correct, *left_out) if c]

    numeric = [c for c in table.columns if c.numbers is not None and c not in taken]
    if request.kind == "true-class":
        most_classes = _MOST_CLASSES
    else:
        most_classes = max(sum(c.width for c in numeric if c.has_fractions or not is_id(c.name)), 2)
    classes = labels.occurring_classes(request, most_classes)

    pairing = Pairing()
    if labels.table is not table:
        pairing = pair_rows(table, labels.table, taken, classes, request)

    free = [c for c in table.columns if c not in (*taken, group, pairing.key)]
    if request.multi_label:
        layout = multi_label_layout(table, labels, request)
    else:
        copies = _label_copies(table, labels, request) if len(numeric) > 1 else []
        layout = choose_layout(table, [c for c in free if c not in copies], classes, request)
    if sum(column.width for column in layout.columns) == 1:
        layout = single_column_layout(table, layout.columns[0], labels, classes, request)
    elif predicted or correct or request.kind == "true-class":
        raise ValueError(f"{table.name} has every class's score, but the options are for one a row")

    if labels.classes is None and layout.positive is None:
        # Scores may have been matched by name, but labels such as `[0, 1]` follow the user's list.
        if request.classes:
            labels = replace(labels, classes=request.classes)
        elif labels.are_distributions:
            _check_numbered_classes(table, layout.classes)

    unused = [column for column in free if column not in layout.columns]
    ids = [c for c in unused if is_id(c.name) and any(c.texts)]
    # A real id tells the user more about a row than its number does.
    id_column = pairing.key or min(ids, key=lambda column: is_row_number(column.name), default=None)
    kind = choose_kind(table, layout, request)
    return Reading(
        table, labels, pairing, layout, kind, predicted, correct, weight, group, id_column, unused
    )


def _check_numbered_classes(table: Table, classes: list[str]) -> None:
    """Ask in which order one-hot labels are, if the scores have numbers in another order."""
    by_number = list(map(str, range(len(classes))))
    if classes != by_number and set(classes) == set(by_number):
        raise QuestionError(
            f"{table.name}: the scores are for {quoted_list(classes)}, and the labels are a list",
            choice("if those are in the same order", classes=classes),
            choice("if they are in the order of the numbers", classes=by_number),
        )


def _label_copies(table: Table, labels: Labels, request: Request) -> list[Column]:
    """Return the columns of `table` that only repeat the labels, as another model's file may.

    The name is not enough to tell, because a Kaggle submission gives its scores the name of the
    solution's labels. A copy also has the same kind of values.
    """
    if labels.are_distributions or not table.has_header:
        return []
    return [
        copy
        for label in labels.columns
        if (copy := table.find(label.name)) and copy.name not in request.prob
        if label.has_fractions == copy.has_fractions
    ]
