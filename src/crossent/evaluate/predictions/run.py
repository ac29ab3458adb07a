"""`score`: reads, decides and scores."""

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from crossent.evaluate.predictions.decide.evidence import Evidence
from crossent.evaluate.predictions.decide.headers import settle_headers
from crossent.evaluate.predictions.decide.labels import find_labels
from crossent.evaluate.predictions.decide.layout import names_of
from crossent.evaluate.predictions.decide.reading import Reading, decide
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.request import Kind, Request
from crossent.evaluate.predictions.scoring.comparison import Rival
from crossent.evaluate.predictions.scoring.rows import RowReader
from crossent.evaluate.predictions.scoring.tally import Tally
from crossent.evaluate.progress import Progress, no_progress
from crossent.evaluate.questions import Question, choice
from crossent.evaluate.tables.cells import Floats
from crossent.evaluate.tables.files import Data, Files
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
    kind: Kind | None = None,
    classes: Sequence[Name] = (),
    positive: Name | None = None,
    predicted: Name | None = None,
    class_axis: int | None = None,
    ignore: Name | Sequence[Name] = (),
    leave_out: Name | Sequence[Name] = (),
    weight: Name | None = None,
    by: Name | None = None,
    against: Data | None = None,
    losses: str | os.PathLike[str] | None = None,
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
        predictions: A file, named columns such as a data frame, or an array or tensor.
        label: The column of true classes, or a column for each class's share.
        labels: A second file or array that holds the labels.
        on: The id on which a second file is joined; `"A=B"` if it has two names.
        in_order: Pair the rows of two files as they stand, whatever ids they have.
        subset: Some labels have no prediction.
        repeats: Some labels have several, as in repeated cross-validation.
        prob: The columns of predictions, if they cannot be told from the labels.
        logits: The predictions are logits or log-probabilities.
        kind: What the predictions are, whatever they look like.
        classes: The classes in the order of the predictions, where these do not name them.
        positive: The class that a single column predicts.
        predicted: Or the column that names that class row by row.
        class_axis: The axis of an array that holds the classes.
        ignore: Labels whose rows are left out, such as -100.
        leave_out: Columns that have nothing to do with the predictions.
        weight: A column of row weights.
        by: A column by which to group the rows.
        against: Another model's predictions for the same rows, or the name of their column.
        losses: A .csv or .parquet file to which each row's loss is written.
        worst: How many of the costliest rows to report.
        calibration: Also report the bins behind the calibration error.
        header: Whether a first row that could be either is a header, and not data.
        sheet: The sheet of a workbook.
        encoding: The encoding of text files.
        base: The base of the logarithm.
        progress: Called with the rows read and the rows expected.

    Raises:
        ValueError: If a row cannot be scored, or the input can be read in more than one way.
    """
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
        ignore=_names(ignore),
        leave_out=_names(leave_out),
        weight=_name(weight),
        by=_name(by),
    )
    _check_options(request, has_second_file=labels is not None or against is not None)
    with ExitStack() as stack:
        loss_file = None
        if losses is not None:
            from crossent.evaluate.predictions.scoring.losses import LossFile

            inputs = predictions, labels, against
            loss_file = stack.enter_context(LossFile(Path(losses), inputs, base))
        files = Files(stack.enter_context(tempfile.TemporaryDirectory()), encoding, sheet)
        table, label_table = files.tables(predictions, "predictions", labels, class_axis)
        table, label_table = settle_headers(table, label_table, header)

        rival_names = _rival_columns(table, against)
        own = replace(request, leave_out=request.leave_out + rival_names)
        first = decide(table, find_labels(label_table, table, own), own)
        Evidence(first, own).check()
        second, rival, other = None, None, None
        if rival_names:
            second = _same_file_rival(first, replace(request, prob=rival_names, predicted=None))
        elif against is not None:
            other_table = files.tables(against, "against", None, class_axis)[0]
            second = _rival(settle_headers(other_table, label_table, header)[0], first, request)
        if second is not None:
            other, rival = _score_rival(first, second, request, calibration, base, progress)

        reader, tally = RowReader(first, request.ignore), Tally(first, worst, base)
        for rows in reader:
            ours = tally.add(rows)
            their_losses = rival.add(rows, ours) if rival else None
            if loss_file:
                loss_file.add(rows, ours, their_losses, first.layout.classes, reader.group_names)
            progress(int(rows.places[-1]) + 1, table.expected_rows)
        result = tally.report(reader, calibration)
        notes = [*table.notes, *label_table.notes, *(second.table.notes if second else [])]
        notes += reader.group_notes()
        if repeats:
            notes.append("the intervals take repeated rows as independent, and are too narrow")
        if rival and second and other:
            name = ",".join(rival_names) or second.table.name
            result = replace(
                result, against=rival.report(name, result, other, reader.group_names, base)
            )
        return replace(result, notes=list(dict.fromkeys(notes)))


def _name(name: object) -> str | None:
    if isinstance(name, Iterable) and not isinstance(name, str):
        raise ValueError(
            'weights and groups are named columns, as in labels={"y": y, "w": w}, weight="w"'
        )
    return None if name is None else str(name)


def _names(names: object) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(map(str, names))
    return [] if names is None else [str(names)]


def _check_options(request: Request, has_second_file: bool) -> None:
    if len(set(request.classes)) < len(request.classes):
        raise ValueError("a class is listed twice")
    if request.kind not in (None, *get_args(Kind)):
        raise ValueError(f"kind must be one of {get_args(Kind)}, not {request.kind!r}")
    if request.on is not None or request.subset or request.repeats:
        if request.in_order:
            raise ValueError("rows cannot be both joined on an id and paired in order")
        if not has_second_file:
            raise Question(
                "there is no second file to join", choice(labels=...), choice(against=...)
            )


def _rival_columns(table: Table, against: Data | None) -> list[str]:
    """The second model's columns, if `against` names some and no file."""
    if isinstance(against, list | tuple) and all(isinstance(name, str) for name in against):
        return names_of(table.several([str(name) for name in against]))
    if not isinstance(against, str) or against == "-" or os.path.exists(against):
        return []
    if not (table.find(against) or table.find(against.split(",")[0])):
        raise ValueError(f"{against!r} is neither a file nor a column of {table.name}")
    return names_of(table.several([against]))


def _same_file_rival(first: Reading, request: Request) -> Reading:
    second = replace(decide(first.table, first.labels, request), pairing=first.pairing)
    # The file's predicted classes are the first model's.
    Evidence(
        replace(second, unused=[]), replace(request, label=first.labels.columns[0].name)
    ).check()
    return second


def _rival(table: Table, first: Reading, request: Request) -> Reading:
    left_out = request.leave_out + _names(request.by)
    on = request.on
    if on is not None and first.labels.table is first.table and not table.find(on):
        on = "=".join(reversed(on.split("=", 1)))  # the first name is the first file's
    second = decide(table, first.labels, replace(request, on=on, by=None, leave_out=left_out))
    Evidence(second, request).check()
    copy = None if first.labels.are_shares else table.find(first.labels.columns[0].name)
    return replace(second, copy=copy) if copy in second.unused else second


def _score_rival(
    first: Reading, second: Reading, request: Request, bins: bool, base: float, progress: Progress
) -> tuple[Score, Rival]:
    reader, tally = RowReader(second, request.ignore), Tally(second, 0, base)
    parts: list[Floats] = []
    end = 0
    for rows in reader:
        parts.append(np.full(rows.places[-1] + 1 - end, np.nan))
        parts[-1][rows.places - end] = tally.add(rows)
        progress(end := int(rows.places[-1]) + 1, second.table.expected_rows)
    return tally.report(reader, bins), Rival(first, second, np.concatenate(parts))
