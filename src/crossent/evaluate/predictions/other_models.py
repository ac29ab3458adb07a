"""The models that the first is compared with: in its own file, or in another."""

import os
from dataclasses import replace

from crossent.evaluate.predictions.decide.ambiguity import ask_if_ambiguous
from crossent.evaluate.predictions.decide.layout import names_of
from crossent.evaluate.predictions.decide.long_tables import one_row_per_id
from crossent.evaluate.predictions.decide.reading import Reading, decide
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.scoring.losses import LossArray
from crossent.evaluate.predictions.scoring.metrics import Metrics
from crossent.evaluate.predictions.scoring.rows import RowReader
from crossent.evaluate.progress import Progress
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.files import Data
from crossent.evaluate.tables.table import Table


def other_model_columns(table: Table, against: Data) -> list[str]:
    """The other model's columns, if `against` names some and no file."""
    if isinstance(against, list | tuple):
        names = [name for name in against if isinstance(name, str) and not os.path.isfile(name)]
        return names_of(table.columns_named(names)) if len(names) == len(against) else []
    if not isinstance(against, str) or against == "-":
        return []
    is_column = table.find(against) or table.find(against.split(",")[0])
    # A model's folder is often named as its column is.
    if os.path.exists(against) and not (is_column and os.path.isdir(against)):
        return []
    if not is_column:
        raise ValueError(f"{against!r} is neither a file nor a column of {table.name}")
    return names_of(table.columns_named([against]))


def read_same_file(first: Reading, request: Request, columns: list[str]) -> Reading:
    # The file's predicted classes are the first model's.
    request = replace(request, prob=columns, predicted=None, correct=None)
    second = replace(decide(first.table, first.labels, request), pairing=first.pairing)
    label = ",".join(names_of(first.labels.columns))
    ask_if_ambiguous(replace(second, unused=[]), replace(request, label=label))
    return second


def read_other_file(table: Table, first: Reading, request: Request) -> Reading:
    table, on = one_row_per_id(table, request), request.on
    if on is not None and first.labels.table is first.table and not table.find(on):
        on = "=".join(reversed(on.split("=", 1)))  # the first name is the first file's
    left_out = [*request.leave_out, *filter(None, [request.by])]
    second = decide(table, first.labels, replace(request, on=on, by=None, leave_out=left_out))
    ask_if_ambiguous(second, request)
    is_one_class = not (first.labels.are_distributions or request.multi_label)
    copies = [table.find(column.name) for column in first.labels.columns if is_one_class]
    return replace(second, copy=copies[0]) if copies and copies[0] in second.unused else second


def score_other_model(
    second: Reading, request: Request, bins: bool, base: float, progress: Progress
) -> tuple[Score, Floats]:
    """Its result, and each row's loss in nats."""
    reader, metrics, losses = (
        RowReader(second, request.ignore),
        Metrics(second, 0, base),
        LossArray(),
    )
    for rows in reader:
        losses.add(rows, metrics.add(rows))
        progress(int(rows.places[-1]) + 1, second.table.expected_rows)
    result = metrics.report(reader, bins)
    return result, losses.whole(result)
