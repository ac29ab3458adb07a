"""`score`: reads, decides and scores."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from numpy.typing import ArrayLike

from crossent.evaluate.predictions.decide.ambiguity import ask_if_ambiguous
from crossent.evaluate.predictions.decide.labels import find_labels
from crossent.evaluate.predictions.decide.layout import LARGEST_ROUNDING, names_of
from crossent.evaluate.predictions.decide.long_tables import one_row_per_id
from crossent.evaluate.predictions.decide.multi_label import MULTI_LABEL, find_label_sets
from crossent.evaluate.predictions.decide.reading import Reading, decide
from crossent.evaluate.predictions.other_models import (
    other_model_columns,
    read_other_file,
    read_same_file,
    score_other_model,
)
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.request import Request, ScoreKind
from crossent.evaluate.predictions.scoring.comparison import PairedComparison
from crossent.evaluate.predictions.scoring.losses import LossArray, LossFile
from crossent.evaluate.predictions.scoring.metrics import Metrics
from crossent.evaluate.predictions.scoring.rows import RowReader
from crossent.evaluate.progress import Progress, no_progress
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.arrays import column_for
from crossent.evaluate.tables.files import Data, opened_files, paths_in
from crossent.evaluate.tables.headers import settle_headers
from crossent.evaluate.tables.names import quoted_list
from crossent.evaluate.tables.table import Table

Name = str | int


def score(
    predictions: Data,
    *,
    label: Name | Sequence[Name] | None = None,
    labels: Data | None = None,
    on: str | None = None,
    in_order: bool = False,
    subset: bool = False,
    repeats: bool = False,
    prob: Name | Sequence[Name] = (),
    logits: bool = False,
    kind: ScoreKind | None = None,
    classes: Sequence[Name] = (),
    positive: Name | None = None,
    predicted: Name | None = None,
    correct: Name | None = None,
    class_column: Name | None = None,
    multi_label: bool = False,
    class_axis: int | None = None,
    ignore: Name | Sequence[Name] = (),
    leave_out: Name | Sequence[Name] = (),
    weight: Name | ArrayLike | None = None,
    by: Name | ArrayLike | None = None,
    against: Data | None = None,
    against_each: Sequence[Data] = (),
    losses: str | os.PathLike[str] | bool | None = None,
    worst: int = 5,
    calibration: bool = False,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    base: float = math.e,
    progress: Progress = no_progress,
) -> Score:
    """Score predictions against their labels. Each option is the flag of the same name.

    Args:
        predictions: A file, a folder or a list of them; named columns such as a data frame; or
            an array or tensor.
        label: The column of true classes, or a column for each class's share.
        labels: A second file or array that holds the labels.
        on: The id on which a second file is joined; `"A=B"` if it has two names. Also the id
            beside `class_column`.
        in_order: Pair the rows of two files as they stand, whatever ids they have.
        subset: Some labels have no prediction.
        repeats: Some labels have several, as in repeated cross-validation.
        prob: The columns of predictions, if they cannot be told from the labels.
        logits: The predictions are logits or log-probabilities.
        kind: What the predictions are, whatever they look like.
        classes: The classes in the order of the predictions, where these do not name them.
        positive: The class that a single column predicts.
        predicted: Or the column that names that class row by row.
        correct: Or the column that says whether that class, the winner, is the label.
        class_column: The column of classes in a table with a row for each id and class.
        multi_label: Each score answers a yes-or-no question of its own.
        class_axis: The axis of an array that holds the classes.
        ignore: Labels whose rows are left out, such as -100.
        leave_out: Columns that have nothing to do with the predictions.
        weight: A column of row weights, or an array in the order of the predictions.
        by: A column by which to group the rows, or such an array.
        against: Another model's predictions for the same rows, or the name of their column.
        against_each: Several such models, as repeated `--against` gives them.
        losses: A .csv or .parquet file to which each row's loss is written, or `True` to have
            them in the result.
        worst: How many of the costliest rows to report.
        calibration: Also report the bins behind the calibration error.
        header: Whether a first row that could be either is a header, and not data.
        sheet: The sheet of a workbook.
        encoding: The encoding of text files.
        base: The base of the logarithm.
        progress: Called with the rows read and the rows expected.

    Returns:
        The mean loss with its interval, the other figures, and how the input was read.

    Raises:
        ValueError: If a row cannot be scored, or the input can be read in more than one way.

    >>> round(score([0.9, 0.2], labels=[1, 0], weight=[1, 3]).cross_entropy, 6)
    0.193698
    """
    arrays = {
        name: values
        for name, values in (("(weight)", weight), ("(group)", by))
        if hasattr(values, "__len__") and not isinstance(values, str)
    }
    request = Request(
        label=",".join(_names(label)) or None,
        on=on,
        in_order=in_order,
        subset=subset,
        repeats=repeats,
        prob=_names(prob),
        logits=logits,
        kind=kind,
        classes=[name.strip() for name in _names(classes)],
        positive=_name(positive),
        predicted=_name(predicted),
        correct=_name(correct),
        class_column=_name(class_column),
        multi_label=multi_label,
        ignore=_names(ignore),
        leave_out=_names(leave_out),
        weight="(weight)" if "(weight)" in arrays else _name(weight),
        by="(group)" if "(group)" in arrays else _name(by),
    )
    others = [*([] if against is None else [against]), *against_each]
    _check_options(request, has_second_file=labels is not None or bool(others))
    with ExitStack() as stack:
        loss_file, loss_array = None, LossArray() if losses is True else None
        if isinstance(losses, str | os.PathLike):
            inputs = [path for data in (predictions, labels, *others) for path in paths_in(data)]
            loss_file = stack.enter_context(LossFile(Path(losses), inputs, base))
        files = stack.enter_context(opened_files(encoding, sheet))
        given = files.tables(predictions, "predictions", labels, class_axis)
        table, label_table = settle_headers(*given, header)
        for name, values in arrays.items():
            table.attach(name, column_for(predictions, values))
        table = one_row_per_id(table, request)
        label_table = table if labels is None else label_table

        their_columns = [other_model_columns(table, other) for other in others]
        left_out = [name for names in their_columns for name in names]
        own = replace(request, leave_out=request.leave_out + left_out)
        first = _read(table, label_table, own)
        rivals, notes = [], [*table.notes, *label_table.notes]
        for other, names in zip(others, their_columns, strict=True):
            if names:
                second = read_same_file(first, request, names)
            else:
                other_table = files.tables(other, "against", None, class_axis)[0]
                other_table = settle_headers(other_table, label_table, header)[0]
                second = read_other_file(other_table, first, request)
            scored = score_other_model(second, request, calibration, base, progress)
            rivals.append(
                PairedComparison(",".join(names) or second.table.name, first, second, *scored)
            )
            notes += second.table.notes

        reader, metrics = RowReader(first, request.ignore), Metrics(first, worst, base)
        for rows in reader:
            ours = metrics.add(rows)
            theirs = [rival.add(rows, ours) for rival in rivals]
            if loss_file:
                loss_file.add(rows, ours, theirs, first.layout, reader.group_names)
            if loss_array:
                loss_array.add(rows, ours)
            progress(int(rows.places[-1]) + 1, table.expected_rows)
        result = metrics.report(reader, calibration)
        notes += reader.group_notes()
        if repeats:
            notes.append("the intervals take repeated rows as independent, and are too narrow")
        comparisons = [rival.report(result, reader.group_names, base) for rival in rivals]
        return replace(
            result,
            class_column=request.class_column,
            notes=list(dict.fromkeys(notes)),
            against=comparisons[0] if comparisons else None,
            comparisons=comparisons,
            losses=loss_array.whole(result) / math.log(base) if loss_array else None,
        )


def _read(table: Table, label_table: Table, request: Request) -> Reading:
    """The first model's reading. Where only that of several labels a row works, it is offered."""
    if request.multi_label:
        return decide(table, find_label_sets(label_table, table, request), request)
    try:
        reading = decide(table, find_labels(label_table, table, request), request)
    except ValueError as error:
        if (labels := _several_labels_a_row(table, label_table, request)) is None:
            raise
        problem = (
            f"{label_table.name}: {quoted_list(labels)} may hold several labels a row, or none"
        )
        raise QuestionError(problem, MULTI_LABEL, *getattr(error, "choices", ())) from None
    ask_if_ambiguous(reading, request)
    return reading


def _several_labels_a_row(table: Table, label_table: Table, request: Request) -> list[str] | None:
    """The columns of labels, if the first rows can be read as multi-label and are not one-hot."""
    with suppress(ValueError):
        reading = _read(table, label_table, replace(request, multi_label=True))
        for rows in itertools.islice(RowReader(reading, request.ignore), 1):
            if abs(rows.targets.sum(axis=1) - 1).max() > LARGEST_ROUNDING:
                return names_of(reading.labels.columns)
    return None


def _name(name: object) -> str | None:
    return None if name is None else str(name)


def _names(names: object) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(map(str, names))
    return [] if names is None else [str(names)]


def _check_options(request: Request, has_second_file: bool) -> None:
    if len(set(request.classes)) < len(request.classes):
        raise ValueError("a class is listed twice")
    if request.kind not in (None, *get_args(ScoreKind)):
        raise ValueError(f"kind must be one of {get_args(ScoreKind)}, not {request.kind!r}")
    readings = request.positive, request.predicted, request.correct, request.multi_label
    if sum(map(bool, (*readings, request.kind == "true-class"))) > 1:
        raise ValueError("more than one option says whose score the column holds")
    is_joined = request.subset or (request.on is not None and request.class_column is None)
    if request.in_order and (is_joined or request.repeats):
        raise ValueError("rows cannot be both joined on an id and paired in order")
    if is_joined and not has_second_file:
        raise QuestionError(
            "there is no second file to join", choice(labels=...), choice(against=...)
        )
