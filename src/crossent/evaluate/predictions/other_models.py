"""Reads and scores the models of `against`, from the first model's table or from their own."""

import os
from dataclasses import replace

from crossent.evaluate.predictions.decide.ambiguity import ask_if_ambiguous
from crossent.evaluate.predictions.decide.labels import Labels
from crossent.evaluate.predictions.decide.layout import names_of
from crossent.evaluate.predictions.decide.long_tables import one_row_per_id
from crossent.evaluate.predictions.decide.reading import Reading, decide
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.scoring.comparison import rows_in
from crossent.evaluate.predictions.scoring.losses import LossArray
from crossent.evaluate.predictions.scoring.metrics import Metrics
from crossent.evaluate.predictions.scoring.rows import RowReader
from crossent.evaluate.progress import Progress
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.files import Data
from crossent.evaluate.tables.names import are_numbered, is_row_number, normalized
from crossent.evaluate.tables.table import Table


def other_model_columns(table: Table, against: Data) -> list[str]:
    """Return the columns of `table` that `against` names, or none if it is a file or an array."""
    if isinstance(against, list | tuple):
        names = [name for name in against if isinstance(name, str) and not os.path.isfile(name)]
        return names_of(table.columns_named(names)) if len(names) == len(against) else []
    if not isinstance(against, str) or against == "-":
        return []
    is_column = table.find(against) or table.find(against.split(",")[0])
    # A column wins over a folder, since a model's folder often has the name of its column.
    if os.path.exists(against) and not (is_column and os.path.isdir(against)):
        return []
    if not is_column:
        raise ValueError(f"{against!r} is neither a file nor a column of {table.name}")
    return names_of(table.columns_named([against]))


def read_same_file(first: Reading, request: Request, columns: list[str]) -> Reading:
    """Return the reading of another model whose scores are `columns` of the first one's table."""
    # Any predicted classes in the table are the first model's, so they say nothing of this one.
    request = replace(request, prob=columns, predicted=None, correct=None)
    second = replace(decide(first.table, _labels_of(first), request), pairing=first.pairing)
    second = _in_classes_of(first, second)
    label = ",".join(names_of(first.labels.columns))
    ask_if_ambiguous(replace(second, unused=[]), replace(request, label=label))
    return second


def read_other_file(table: Table, first: Reading, request: Request) -> Reading:
    """Return the reading of another model's own `table`, against the first model's labels."""
    table = one_row_per_id(table, request)
    # The rows are grouped as the first model's are, so this table's own groups are not needed.
    leave_out = [*request.leave_out, request.by] if request.by else request.leave_out
    weight, tables = first.weight, (table, first.labels.table)
    has_weight = weight is not None and any(each.find(weight.name) for each in tables)
    own_request = replace(
        request,
        on=_ids_for(table, first, request.on),
        by=None,
        leave_out=leave_out,
        weight=request.weight if has_weight else None,
        follows_numbers=are_numbered(names_of(first.layout.columns)),
    )
    second = _in_classes_of(first, decide(table, _labels_of(first), own_request))
    if weight is not None and not has_weight:
        weights, rows = first.table.all_cells(weight).combine_chunks(), rows_in(first, second)
        table.attach(weight.name, weights if rows is None else weights.take(rows))
        second = replace(second, weight=table.columns[-1])
    ask_if_ambiguous(second, request)

    if first.labels.are_distributions or request.multi_label or not first.labels.columns:
        return second
    copy = table.find(first.labels.columns[0].name)
    return replace(second, label_copy=copy) if copy in second.unused else second


def _ids_for(table: Table, first: Reading, on: str | None) -> str | None:
    """Return the option `on` as it applies to another model's `table`."""
    if on is None or table.find(on):
        return on
    if is_row_number(on) and not first.labels.table.find(on):
        return None  # It is the index of the first model's table alone.
    if first.labels.table is first.table:
        # In `A=B`, A is the first model's id, and that table now plays the part of the labels.
        return "=".join(reversed(on.split("=", 1)))
    return on


def _labels_of(first: Reading) -> Labels:
    """Return the labels. Any lists of them are in the order of the first model's scores."""
    are_lists = first.layout.is_multi_label or first.labels.are_distributions
    if are_lists and first.labels.classes is None:
        return replace(first.labels, classes=first.layout.classes)
    return first.labels


def _in_classes_of(first: Reading, second: Reading) -> Reading:
    """Give a score the class of the first model's score of that name, if both go by position.

    A label of 0 then means the same for `dog, cat` as for `cat, dog`.
    """
    ours, theirs = (
        [normalized(name) for c in each.layout.columns for name in c.classes or [c.name]]
        for each in (first, second)
    )
    are_by_position = not (first.layout.is_named or second.layout.is_named)
    have_same_names = len(ours) == len(first.layout.classes) and sorted(ours) == sorted(theirs)
    if not (are_by_position and have_same_names) or ours == theirs:
        return second
    class_of = dict(zip(ours, first.layout.classes, strict=True))
    layout = replace(second.layout, classes=[class_of[name] for name in theirs], is_named=True)
    return replace(second, layout=layout)


def score_other_model(
    second: Reading, request: Request, with_bins: bool, base: float, progress: Progress
) -> tuple[Score, Floats]:
    """Return another model's own result, and the loss in nats of each row of its table."""
    reader, losses = RowReader(second, request.ignore), LossArray()
    metrics = Metrics(second, worst=0, base=base)
    for rows in reader:
        losses.add(rows, metrics.add(rows))
        progress(int(rows.indices[-1]) + 1, second.table.expected_rows)
    result = metrics.report(reader, with_bins)
    return result, losses.whole(result)
